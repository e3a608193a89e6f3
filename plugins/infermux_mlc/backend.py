"""What the registry sees. The runtime is imported only when it is needed."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

from infermux.plugin import (
    ALL_OPERATIONS,
    Backend,
    Device,
    Encoder,
    Engine,
    Graph,
    LoadRequest,
    require_convertible,
)
from infermux_mlc.devices import cuda, install
from infermux_mlc.options import MLCOptions


class MLCBackend(Backend):
    name = "mlc"
    api_version = (1, 1)
    operations = ALL_OPERATIONS
    formats = ("mlc", "safetensors", "gguf")
    options = MLCOptions
    install_hint = install.APACHE_TVM
    # Last, because its Arm and GPU kernels have not run on hardware. On x86, `measured_speed` puts it first.
    priority = 5

    def devices(self) -> list[Device]:
        cuda.load_runtime()
        from infermux_mlc.devices.discovery import find_devices

        return find_devices()

    def measured_speed(self, device: Device) -> float | None:
        cuda.load_runtime()
        from infermux_mlc.devices.discovery import target_of

        return 2.0 if device.kind == "cpu" and "avx2" in target_of(device).cpu_features else None

    def why_missing(self, device: str) -> str:
        from infermux_mlc.devices.discovery import why_missing

        return why_missing(device)

    def notes(self) -> list[str]:
        if find_spec("mlc_llm"):
            return ["mlc-llm was found: it compiles the libraries of MLC's own model folders."]
        return [f"mlc-llm was not found, so MLC's own model folders need model_lib: {install.MLC_WHEELS}"]

    def select_files(self, main: str, available: Sequence[str]) -> list[str]:
        siblings = (
            path for path in map(PurePosixPath, available) if path.parent == PurePosixPath(main).parent
        )
        patterns = ("params_shard_*.bin", "tensor-cache.json", "ndarray-cache.json")
        is_folder = main.endswith("mlc-chat-config.json")
        return [str(path) for path in siblings if is_folder and any(map(path.match, patterns))]

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:
        export = "mlc_llm convert_weight DIR --quantization q4f16_1 -o OUT, then mlc_llm gen_config"
        require_convertible(name, config, f"Export it, and load the folder OUT: {export}")

    def convert(self, request: LoadRequest) -> Path:
        from infermux_mlc.convert.converter import convert

        return convert(request)

    def compile_library(self, request: LoadRequest, machine: str) -> Path:
        from infermux_mlc.devices.shipping import library_to_ship

        return library_to_ship(request, machine)

    def create_engine(self, request: LoadRequest) -> Engine:
        from infermux_mlc.engine import MLCEngine

        return MLCEngine(request)

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        from infermux_mlc.graph import MLCGraph

        return MLCGraph(request, path)

    def runs_graphs(self, device: Device) -> bool:
        return device.kind == "cpu"

    def load_encoder(self, request: LoadRequest) -> Encoder:
        from infermux_mlc.encode.encoder import MLCEncoder

        return MLCEncoder(request)

    def encoder_formats(self, device: Device) -> list[str]:
        return ["safetensors"] if device.kind == "cpu" else []
