"""What the registry sees. The runtime is imported only when it is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infermux.plugin import (
    ALL_OPERATIONS,
    Backend,
    Device,
    Encoder,
    Engine,
    Graph,
    LoadRequest,
    export_advice,
    require_convertible,
)
from infermux_onnxruntime.devices.distributions import describe_clash
from infermux_onnxruntime.options import OnnxRuntimeOptions


class OnnxRuntimeBackend(Backend):
    name = "onnxruntime"
    api_version = (1, 1)
    operations = ALL_OPERATIONS
    formats = ("onnx", "safetensors", "gguf")
    options = OnnxRuntimeOptions
    install_hint = "pip install onnxruntime"
    priority = 20

    def devices(self) -> list[Device]:
        from infermux_onnxruntime.devices.discovery import find_providers

        return [provider.device for provider in find_providers()]

    def why_missing(self, device: str) -> str:
        from infermux_onnxruntime.devices.discovery import why_missing

        return why_missing(device)

    def notes(self) -> list[str]:
        return [clash] if (clash := describe_clash()) else []

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:
        require_convertible(name, config, export_advice(name, config, "onnx"))

    def convert(self, request: LoadRequest) -> Path:
        from infermux_onnxruntime.convert.converter import convert

        return convert(request)

    def measured_speed(self, device: Device) -> float | None:
        return 1.0 if device.kind == "cpu" else None

    def create_engine(self, request: LoadRequest) -> Engine:
        from infermux_onnxruntime.engine import OnnxRuntimeEngine

        return OnnxRuntimeEngine(request)

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        from infermux_onnxruntime.graph import OnnxRuntimeGraph

        return OnnxRuntimeGraph(request, path)

    def load_encoder(self, request: LoadRequest) -> Encoder:
        from infermux_onnxruntime.encode.encoder import OnnxRuntimeEncoder

        return OnnxRuntimeEncoder(request)
