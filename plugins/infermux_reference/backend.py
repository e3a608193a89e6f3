from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infermux.plugin import (
    Backend,
    DecoderEngine,
    Device,
    Graph,
    LoadRequest,
    UnsupportedFeatureError,
    read_architecture,
    require_activations,
    require_convertible,
)
from infermux_reference.decoder import ReferenceDecoder
from infermux_reference.operations import NumpyOperations


class ReferenceEngine(DecoderEngine):
    def __init__(self, request: LoadRequest) -> None:
        if (weights := request.settings.weights) not in ("auto", "float32"):
            raise UnsupportedFeatureError(f"The reference backend has only float32 weights, not {weights}.")
        require_activations(request, "float32", ("float32",))
        architecture = read_architecture(request)
        program = NumpyOperations()
        architecture.build(program)
        super().__init__(request, lambda: ReferenceDecoder(program, architecture.vocab_size, request.threads))


class ReferenceBackend(Backend):
    name = "reference"
    api_version = (1, 0)
    formats = ("safetensors",)
    priority = None

    def devices(self) -> list[Device]:
        return [Device(name="cpu", kind="cpu", description="NumPy")]

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:
        require_convertible(name, config, "Export it for another backend.")

    def create_engine(self, request: LoadRequest) -> ReferenceEngine:
        return ReferenceEngine(request)

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        from infermux_reference.graph import ReferenceGraph  # onnx is slow to import.

        return ReferenceGraph(path, request.threads)
