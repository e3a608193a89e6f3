"""Reads a folder's tensors into memory, once they are known to fit its program. Kernels check nothing."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Adapter, ModelError
from infermux_mlc.convert.panels import pack_floats
from infermux_mlc.convert.parts import to_panels
from infermux_mlc.cpu.memory import allocate
from infermux_mlc.format.program import LONG, Packing, Program
from infermux_mlc.format.shards import Record

Tensors = Mapping[str, NDArray[np.uint8]]
#: A tensor's name, its bytes, and what reads it.
_Source = tuple[str, int, Callable[[], NDArray[Any]]]


def load_weights(program: Program, records: Mapping[str, Record]) -> Tensors:
    sources = {name: (size, read) for name, size, read in _sources(program, records)}
    tensors = dict(zip(sources, allocate([size for size, _ in sources.values()]), strict=True))
    for name, (_, read) in sources.items():
        tensors[name][:] = np.ascontiguousarray(read()).reshape(-1).view(np.uint8)
    return tensors


def adapter_weights(program: Program, adapter: Adapter | None) -> Tensors:
    """Without an adapter they are zeros."""
    tensors = {}
    for node in program.nodes:
        if node.from_adapter and node.weights and (packing := node.packing):
            (tensor,) = allocate([math.prod(packing.panels.shape(packing.outputs, packing.inputs))])
            if adapter:
                name, _, half = node.weights.rpartition(".")
                tensor[:] = pack_floats(adapter.matrices[name][half == "up"], packing.panels).reshape(-1)
            tensors[f"{node.weights}.panels"] = tensor
    return tensors


def long_context_weights(tensors: Tensors) -> Tensors:
    return {name.removesuffix(LONG): tensor for name, tensor in tensors.items() if name.endswith(LONG)}


def _sources(program: Program, records: Mapping[str, Record]) -> Iterator[_Source]:
    for node in program.nodes:
        if node.from_adapter or not node.weights:
            continue
        if node.packing is None:
            for name in {node.weights, *records.keys() & {node.weights + LONG}}:
                yield _as_stored(records, name, (node.vector_length,), "float32")
        elif node.operation == "expert_linear":
            for expert in range(program.nodes[node.inputs[1]].sizes[0]):
                yield from _matrix(records, f"{node.weights}.{expert}", node.packing)
        else:
            yield from _matrix(records, node.weights, node.packing)


def _matrix(records: Mapping[str, Record], name: str, packing: Packing) -> Iterator[_Source]:
    panels = packing.panels
    shape = panels.shape(packing.outputs, packing.inputs)
    if packing.kind is None:
        parts = [_as_stored(records, f"{name}.{x.name}", x.shape, x.dtype)[2] for x in packing.parts("cpu")]
        yield f"{name}.panels", math.prod(shape), partial(_repacked, parts, packing)
        return
    yield _as_stored(records, f"{name}.panels", shape, "uint8")
    if panels.is_spread:
        yield _as_stored(records, f"{name}.factors", (shape[1] * panels.stretch,), "float32")


def _repacked(parts: list[Callable[[], NDArray[Any]]], packing: Packing) -> NDArray[np.uint8]:
    return to_panels([read() for read in parts], packing)


def _as_stored(records: Mapping[str, Record], name: str, shape: tuple[int, ...], dtype: str) -> _Source:
    record = records.get(name)
    if record is None or (record.shape, record.stored_as) != (shape, np.dtype(dtype)):
        raise ModelError(
            f"The mlc folder lacks {name} as {dtype} {list(shape)}, which its program needs. "
            "Convert the model again."
        )
    return name, record.stored_bytes, record.read
