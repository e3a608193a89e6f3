"""The tensors that a library is called with. Adapters and long contexts swap a few, and share the rest."""

from typing import Any
from weakref import WeakValueDictionary

import attrs
import numpy as np
import tvm
import tvm_ffi

from infermux.plugin import Adapter, CacheSpec
from infermux_mlc.convert.parts import pack
from infermux_mlc.decode.library import Library
from infermux_mlc.devices.discovery import turn_on
from infermux_mlc.format.program import LONG, Program


@attrs.frozen(eq=False)
class Parameters:
    """Caches that have the same one can share a call."""

    #: In the library's order.
    tensors: Any


class ParameterSets:
    """Makes each set once, and keeps it while a cache has it."""

    def __init__(self, library: Library, program: Program | None) -> None:
        self._library, self._program = library, program
        self._in_use: WeakValueDictionary[tuple[str | None, bool], Parameters] = WeakValueDictionary()
        shapes = {p["name"]: tuple(p["shape"]) for p in library.metadata["params"] if p.get("from_adapter")}
        zeros = {shape: self._on_device(np.zeros(shape, np.float32)) for shape in set(shapes.values())}
        self._no_adapter = {name: zeros[shape] for name, shape in shapes.items()}
        self.takes_adapters = bool(shapes)
        self.plain = self._in_use[None, False] = self._make(None, long_context=False)

    def for_cache(self, spec: CacheSpec) -> Parameters:
        key = (spec.adapter.digest if spec.adapter else None, spec.long_context)
        if (found := self._in_use.get(key)) is None:
            found = self._in_use[key] = self._make(spec.adapter, long_context=spec.long_context)
        return found

    def _make(self, adapter: Adapter | None, *, long_context: bool) -> Parameters:
        tensors = {**self._library.tensors, **(self._packed(adapter) if adapter else self._no_adapter)}
        if long_context:
            tensors |= {name.removesuffix(LONG): tensors[name] for name in tensors if name.endswith(LONG)}
        return Parameters(tvm_ffi.Array([tensors[p["name"]] for p in self._library.metadata["params"]]))

    def _packed(self, adapter: Adapter) -> dict[str, Any]:
        assert self._program is not None
        layout, tensors = self._program.layout, {}
        for node in self._program.nodes:
            if node.from_adapter and node.weights and node.packing:
                name, _, half = node.weights.rpartition(".")
                down, up = adapter.matrices[name]
                (array,) = pack(down if half == "down" else up, node.packing, layout)
                tensors[node.parameters(layout)[0].name] = self._on_device(array)
        return tensors

    def _on_device(self, array: Any) -> Any:
        with turn_on(self._library.device):
            return tvm.runtime.tensor(np.ascontiguousarray(array), self._library.device)
