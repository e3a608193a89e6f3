"""Runs any stateless ONNX file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Graph, LoadRequest, Port
from infermux_onnxruntime.devices.discovery import provider_for
from infermux_onnxruntime.devices.opening import open_session
from infermux_onnxruntime.runtime import ort

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxRuntimeGraph(Graph):
    def __init__(self, request: LoadRequest, path: Path) -> None:
        self._provider = provider_for(request)
        self._provider.confirm(request.settings.allow_emulation)
        self._session = open_session(path, self._provider, request, takes_turns=True)
        self.inputs, self.outputs = _ports(self._session.get_inputs()), _ports(self._session.get_outputs())

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        with self._provider.lock:
            return dict(zip(self.outputs, self._session.run(None, dict(inputs)), strict=True))

    def close(self) -> None:
        with self._provider.lock:
            del self._session


def _ports(arguments: Iterable[ort.NodeArg]) -> dict[str, Port]:
    ports = {}
    for argument in arguments:
        element = argument.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(size if isinstance(size, int) else None for size in argument.shape)
        ports[argument.name] = Port(dtype=np.dtype(_NUMPY_NAMES.get(element, element)), shape=shape)
    return ports
