"""Any maker's GPU, through the WebGPU provider, which is a library beside the plain runtime."""

import importlib.util
import os
import sys
import threading
from pathlib import Path

import attrs

from infermux.plugin import Device, DeviceUnavailableError
from infermux_onnxruntime.devices.provider import Provider, hardware_name
from infermux_onnxruntime.devices.vulkan import vulkan_devices
from infermux_onnxruntime.runtime import get_hardware_devices, ort

_DRIVER_REMEDY = "Install the GPU's driver; on Linux its Vulkan driver, and libvulkan1."
_WARNING, _ERROR = 2, 3  # Log levels. The first is the runtime's default.


class WebGpuProvider(Provider):
    name = "WebGpuExecutionProvider"
    memory = ("webgpu", 0)
    lock = threading.RLock()  # All the sessions of a process share one command encoder.

    @classmethod
    def find(cls) -> list[Provider]:
        """Loads neither the provider nor a driver. There is one device, since WebGPU picks the GPU itself."""
        if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
            return []
        gpus = [hardware_name(h) for h in get_hardware_devices() if h.type == ort.OrtHardwareDeviceType.GPU]
        description = " or ".join(gpus) or "a software driver, since ONNX Runtime finds no GPU"
        return [cls(Device(name="webgpu", kind="gpu", description=description, emulated=not gpus))]

    @classmethod
    def why_missing(cls) -> str:
        return "" if cls.find() else "WebGPU needs the webgpu extra. Run: pip install onnxruntime-ep-webgpu"

    def confirm(self, allow_emulation: bool) -> None:
        # onnx is slow to import.
        from infermux_onnxruntime.devices.probe import SHORT_STEP_TOKENS, long_steps_are_right

        if sys.platform == "linux":
            self._confirm_vulkan(allow_emulation)
        with self.lock:
            if not long_steps_are_right(lambda model: self.open(model, ort.SessionOptions())):
                self.max_step_tokens = SHORT_STEP_TOKENS

    def activations(self, weights: str) -> tuple[str, ...]:
        return ("float32",) if weights == "float32" else ("float16", "float32")

    def open(self, path: Path | bytes, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_provider_for_devices((self._registered() or self._register())[:1], {})
        try:
            return ort.InferenceSession(path, options, enable_fallback=False)
        except Exception as error:
            if "Failed to get a WebGPU" not in str(error):
                raise
            raise DeviceUnavailableError(
                f"onnxruntime cannot start on webgpu, which accepts no driver here. {_DRIVER_REMEDY}"
            ) from error

    def _confirm_vulkan(self, allow_emulation: bool) -> None:
        if not (drivers := vulkan_devices()):
            raise DeviceUnavailableError(
                f"onnxruntime cannot start on webgpu: Vulkan has no device. {_DRIVER_REMEDY}"
            )
        if all(drivers.values()):
            if not allow_emulation:
                raise DeviceUnavailableError(
                    f"webgpu on onnxruntime would be emulated on the CPU here: Vulkan has only "
                    f"{', '.join(drivers)}. {_DRIVER_REMEDY} For tests, set allow_emulation."
                )
            self.device = attrs.evolve(self.device, emulated=True)

    def _registered(self) -> list[ort.OrtEpDevice]:
        return [found for found in ort.get_ep_devices() if found.ep_name == self.name]

    def _register(self) -> list[ort.OrtEpDevice]:
        from onnxruntime_ep_webgpu import get_library_path

        if self.device.emulated:
            os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        ort.set_default_logger_severity(_ERROR)  # It warns of that variable.
        try:
            ort.register_execution_provider_library("infermux-webgpu", get_library_path())
        finally:
            ort.set_default_logger_severity(_WARNING)
        return self._registered()
