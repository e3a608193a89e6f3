"""One call into a compiled decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from infermux.plugin import Floats, Step
from infermux_openvino.decode.adapters import AdapterStack
from infermux_openvino.decode.inputs import ROWS, input_features, optional_feeds, wanted_rows
from infermux_openvino.runtime import ov


class Ports:
    """A compiled model's inputs by name. They are looked up once, since a search is slow."""

    def __init__(self, compiled: ov.CompiledModel) -> None:
        self.compiled = compiled
        self.inputs = {name: port for port in compiled.inputs for name in port.get_names()}
        self.logits = compiled.output("logits")
        self.vocab_size: int = self.logits.get_partial_shape()[-1].get_length()
        self.features = input_features(self.inputs)


class Runner:
    """A request, with input buffers that it keeps for as long as their shapes stay the same."""

    def __init__(self, ports: Ports) -> None:
        self.request = ports.compiled.create_infer_request()
        self._ports = ports
        self._adapters = AdapterStack(self.request, ports.inputs)
        self._buffers: dict[str, NDArray[Any]] = {}
        self._cells: dict[str, memoryview] = {}  # The same memory, for single values.

    def run(self, steps: Sequence[Step[Any]], feeds: Mapping[str, ArrayLike]) -> Floats:
        """The logits of the steps' `wanted_rows`. Feeds that the model lacks are left out."""
        ports = self._ports
        rows = wanted_rows(steps)
        optional = optional_feeds(steps, ports.inputs) | self._adapters.feeds(steps)
        for name, values in {**feeds, **optional, ROWS: rows}.items():
            if name in ports.inputs:
                self._feed(name, np.asarray(values))
        logits = self._infer()
        if ROWS not in ports.inputs:  # Counted from the end, since an NPU gives only the last row.
            logits = logits[np.array(rows) - sum(len(step.tokens) for step in steps)]
        return logits

    def run_again(self, changes: Mapping[str, int]) -> Floats:
        """The last run, which was of one token, with other values for these inputs."""
        for name, value in changes.items():
            self._cells[name][0] = value
        return self._infer()

    def _infer(self) -> Floats:
        # `infer` would copy every output, and run on this thread, outside OpenVINO's own arena.
        self.request.start_async()
        self.request.wait()
        logits: Floats = self.request.get_tensor(self._ports.logits).data.reshape(-1, self._ports.vocab_size)
        return logits

    def _feed(self, name: str, values: NDArray[Any]) -> None:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape != values.shape:
            port = self._ports.inputs[name]
            tensor = ov.Tensor(port.get_element_type(), values.shape)
            self.request.set_tensor(port, tensor)
            buffer = self._buffers[name] = tensor.data
            self._cells[name] = buffer.reshape(-1).data
        buffer[...] = values
