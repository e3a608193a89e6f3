"""Runs any stateless ONNX file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Graph, LoadRequest, Port
from infermux_onnxruntime.devices import provider_for
from infermux_onnxruntime.engine import session_options
from infermux_onnxruntime.placement import RECORD_PLACEMENT, count_strays, require_on_device
from infermux_onnxruntime.runtime import ort

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class OnnxRuntimeGraph(Graph):
    def __init__(self, request: LoadRequest, path: Path) -> None:
        self._provider = provider_for(request)
        self._provider.confirm(request.settings.allow_emulation)
        options = session_options(request)
        # A pipeline's graphs take turns, and each has threads of its own that would spin against the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        on_cpu = request.device.kind == "cpu"
        options.add_session_config_entry(RECORD_PLACEMENT, str(int(not on_cpu)))
        with self._provider.lock:
            self._session = self._provider.open(path, options)
            try:
                if not on_cpu:
                    require_on_device(count_strays(self._session), request)
                self.inputs = _ports(self._session.get_inputs())
                self.outputs = _ports(self._session.get_outputs())
            except BaseException:
                del self._session  # Or the traceback would keep the weights on the device.
                raise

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
