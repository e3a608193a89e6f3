"""What the registry sees. The runtime is imported only when it is needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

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
from infermux_openvino.options import OpenVINOOptions


class OpenVINOBackend(Backend):
    name = "openvino"
    api_version = (1, 1)
    operations = ALL_OPERATIONS
    formats = ("openvino", "safetensors", "gguf")
    options = OpenVINOOptions
    install_hint = 'pip install "openvino>=2026.4"'
    priority = 10

    def devices(self) -> list[Device]:
        from infermux_openvino.devices.discovery import find_devices

        return list(find_devices())

    def default_weights(self, device: Device) -> Literal["int4", "int8"]:
        return "int4" if device.kind == "npu" else "int8"

    def why_missing(self, device: str) -> str:
        from infermux_openvino.devices.discovery import why_missing

        return why_missing(device)

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:
        require_convertible(name, config, export_advice(name, config, "openvino"))

    def convert(self, request: LoadRequest) -> Path:
        from infermux_openvino.convert.converter import convert

        return convert(request)

    def measured_speed(self, device: Device) -> float | None:
        return 0.9 if device.kind == "cpu" else None

    def create_engine(self, request: LoadRequest) -> Engine:
        from infermux_openvino.engine import OpenVINOEngine

        return OpenVINOEngine(request)

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        from infermux_openvino.graph import OpenVINOGraph

        return OpenVINOGraph(request, path)

    def runs_graphs(self, device: Device) -> bool:
        return device.kind != "npu"  # It needs every shape at load.

    def load_encoder(self, request: LoadRequest) -> Encoder:
        from infermux_openvino.encode.encoder import OpenVINOEncoder

        return OpenVINOEncoder(request)

    def encoder_formats(self, device: Device) -> list[str]:
        return ["safetensors", "openvino", "onnx"] if self.runs_graphs(device) else []
