"""What the rest of the plugin must know of an execution provider."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from infermux.plugin import Device, UnsupportedFeatureError
from infermux_onnxruntime.runtime import ort

CPU = "CPUExecutionProvider"


class Provider(ABC):
    """One execution provider on one device."""

    #: The runtime's name for it.
    name: str
    #: The type and index of the device memory that holds the KV cache; `None` is the host's.
    memory: tuple[str, int] | None = None
    #: Whether attention can append to a cache in that memory without copying it.
    appends_in_place = True
    #: The most tokens in one call.
    max_step_tokens: int | None = None
    #: Held around every call that reaches the device.
    lock: AbstractContextManager[object] = nullcontext()

    def __init__(self, device: Device) -> None:
        self.device = device

    def confirm(self, allow_emulation: bool) -> None:  # noqa: B027
        """Make the checks of `device` that are too slow for listing it."""

    @abstractmethod
    def activations(self, weights: str) -> tuple[str, ...]:
        """The types that a graph of ours with such `weights` can compute in, the default first."""

    @abstractmethod
    def open(self, path: Path, options: ort.SessionOptions) -> ort.InferenceSession: ...


class CpuProvider(Provider):
    name = CPU

    def activations(self, weights: str) -> tuple[str, ...]:
        return ("int8", "float32") if weights.startswith("int") else ("float32",)

    def open(self, path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return ort.InferenceSession(path, options, providers=[CPU], enable_fallback=False)


class OtherProvider(Provider):
    """Any other provider for which the runtime reports a GPU or an NPU."""

    appends_in_place = False

    def __init__(self, device: Device, found: ort.OrtEpDevice) -> None:
        super().__init__(device)
        self.name = found.ep_name
        self._found = found

    def activations(self, weights: str) -> tuple[str, ...]:
        raise UnsupportedFeatureError(
            f"onnxruntime converts checkpoints for cpu, cuda and webgpu, not for {self.device.name}. "
            f"Use one of those, or load an ONNX model that was exported for {self.name}."
        )

    def open(self, path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_provider_for_devices([self._found], {})
        return ort.InferenceSession(path, options, enable_fallback=False)


def hardware_name(hardware: ort.OrtHardwareDevice) -> str:
    """The runtime knows the product's name on Windows, and elsewhere its PCI ids."""
    ids = f"{hardware.vendor} {hardware.type.name} {hardware.vendor_id:04x}:{hardware.device_id:04x}"
    return str(hardware.metadata.get("Description", ids)).strip()
