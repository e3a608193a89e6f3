"""What the registry sees. The runtime is imported only when it is needed."""

from pathlib import Path

from infermux.plugin import Backend, Device, Engine, LoadRequest

_BUILD_FLAGS = {"cuda": "CUDA", "rocm": "HIP", "sycl": "SYCL", "vulkan": "VULKAN", "gpu": "VULKAN"}


class LlamaCppBackend(Backend):
    name = "llamacpp"
    api_version = (1, 1)
    operations = ()  # It builds no graphs: llama.cpp has its own for each architecture.
    formats = ("gguf",)
    install_hint = 'pip install "infermux[llamacpp]"'
    # Last, so that it gets the files that no other backend converts.
    priority = 1

    def devices(self) -> list[Device]:
        from infermux_llamacpp.devices import find_devices

        return list(find_devices())

    def why_missing(self, device: str) -> str:
        if device not in _BUILD_FLAGS:
            return ""
        return (
            "llama.cpp has only the devices that it was built for. With the driver and its SDK installed: "
            f'CMAKE_ARGS="-DGGML_{_BUILD_FLAGS[device]}=ON" pip install --force-reinstall --no-deps '
            "--no-cache-dir llama-cpp-python"
        )

    def create_engine(self, request: LoadRequest) -> Engine:
        from infermux_llamacpp.engine import LlamaCppEngine

        return LlamaCppEngine(request)

    def prepare_test_model(self, checkpoint: Path, folder: Path) -> Path:
        from infermux_llamacpp.writing import write_gguf

        return write_gguf(checkpoint, folder / "model.gguf")
