"""Runs an ONNX file whose shapes are all fixed, compiled by TVM for the CPU."""

import copy
import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import onnx
import tvm
from numpy.typing import NDArray

from infermux.plugin import Graph, LoadRequest, Port, UnsupportedFeatureError
from infermux_mlc.devices.building import LIBRARY_FILE, digest_of, run_compiler
from infermux_mlc.devices.discovery import target_of, use_threads
from infermux_mlc.format.job import STAGE_DONE

# Raise this whenever `graph_compiler` would build another library.
_COMPILER_VERSION = "1"
_STAGES = 3


class MLCGraph(Graph):
    def __init__(self, request: LoadRequest, path: Path) -> None:
        graph = onnx.load(path, load_external_data=False).graph
        self.inputs, self.outputs = Port.of_onnx(graph)
        if varying := [name for name, port in self.inputs.items() if None in port.shape]:
            raise UnsupportedFeatureError(
                f"mlc compiles only graphs of fixed shapes, and {path} takes {varying[0]} in any size. "
                "Use the backend onnxruntime or openvino."
            )
        library = tvm.runtime.load_module(str(_library_for(request, path)))
        self._main = tvm.runtime.vm.VirtualMachine(library, tvm.cpu())["main"]
        self._weights = [_read(tensor, path.parent) for tensor in outside_weights(graph)]
        # TVM gives each calling thread a pool of its own.
        self._thread = ThreadPoolExecutor(1, "infermux-graph", use_threads, (request.threads,))

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        tensors = [tvm.runtime.tensor(inputs[name]) for name in self.inputs]
        results = self._thread.submit(self._main, *tensors, *self._weights).result()
        results = [results] if len(self.outputs) == 1 else results
        return {name: result.numpy() for name, result in zip(self.outputs, results, strict=True)}

    def close(self) -> None:
        self._thread.shutdown()
        del self._main, self._weights


def outside_weights(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """Those in a file of their own stay out of the library, which takes them after the inputs."""
    inputs = {value.name for value in graph.input}
    return [
        tensor
        for tensor in graph.initializer
        if tensor.external_data and tensor.data_type == onnx.TensorProto.FLOAT and tensor.name not in inputs
    ]


def _read(tensor: onnx.TensorProto, folder: Path) -> Any:
    # `to_array` keeps the bytes in the record that it is given.
    return tvm.runtime.tensor(onnx.numpy_helper.to_array(copy.deepcopy(tensor), str(folder)))


def _library_for(request: LoadRequest, path: Path) -> Path:
    def build(folder: Path) -> None:
        output = folder / LIBRARY_FILE
        run_compiler(
            request, ["infermux_mlc.compiler.onnx_graph", path, output], output, [STAGE_DONE], _STAGES
        )

    key = {
        "model": "compiled graph",
        "backend": request.backend,
        "device": request.device.kind,
        "weights": "float32",
        "graph": hashlib.sha256(path.read_bytes()).hexdigest(),
        "fingerprint": request.model.fingerprint,
        "compiler": _COMPILER_VERSION,
        "runtime": tvm.__version__,
        "target": digest_of(attrs.asdict(target_of(request.device))),
    }
    return request.store.get_or_build(key, build) / LIBRARY_FILE
