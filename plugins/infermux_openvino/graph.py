"""Runs any stateless ONNX file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Graph, LoadRequest, Port
from infermux_openvino.devices.compiling import compile_model
from infermux_openvino.devices.precision import weights_of
from infermux_openvino.devices.reading import without_symlinks
from infermux_openvino.runtime import ov, shared_core


class OpenVINOGraph(Graph):
    def __init__(self, request: LoadRequest, path: Path) -> None:
        core = shared_core()
        model = core.read_model(without_symlinks(request, path))
        self.inputs, self.outputs = _ports(model.inputs), _ports(model.outputs)
        compiled = compile_model(core, model, _weights(model), _for_file(request, path))
        self._request = compiled.create_infer_request()

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        # A tensor shares only writable memory, and has no empty or scalar form that does.
        arrays = [inputs[name] for name in self.inputs]
        for index, array in enumerate(arrays):
            shared = array.flags.writeable and array.size > 1
            self._request.set_input_tensor(index, ov.Tensor(array if shared else array.copy(), shared))
        # `infer` would run on this thread, outside OpenVINO's own arena.
        self._request.start_async()
        self._request.wait()
        results = zip(self.outputs, self._request.output_tensors, strict=True)
        return {name: np.array(tensor.data) for name, tensor in results}

    def close(self) -> None:
        del self._request


def _ports(ports: Iterable[ov.Output]) -> dict[str, Port]:
    result = {}
    for port in ports:
        shape = port.get_partial_shape()
        sizes = () if shape.rank.is_dynamic else shape
        # A port also has the names of the tensors that were merged into it; its node keeps the file's.
        result[port.get_node().get_friendly_name().removesuffix("/sink_port_0")] = Port(
            dtype=port.get_element_type().to_dtype(),
            shape=tuple(size.get_length() if size.is_static else None for size in sizes),
        )
    return result


def _weights(model: ov.Model) -> str:
    has_matrices = any(node.get_type_name() == "Constant" and len(node.shape) > 1 for node in model.get_ops())
    weights = weights_of(model) if has_matrices else ""
    return weights if weights in ("float16", "int8", "int4") else "float32"


def _for_file(request: LoadRequest, path: Path) -> LoadRequest:
    """Each file has its own entry in the store, and the settings of types are for the decoder alone."""
    return attrs.evolve(
        request,
        model=attrs.evolve(request.model, fingerprint=f"{request.model.fingerprint}:{path}"),
        settings=attrs.evolve(request.settings, activation_data_type="default", kv_cache_type="default"),
    )
