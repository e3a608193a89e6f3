"""NVIDIA GPUs, through the `onnxruntime-gpu` distribution."""

import ctypes
import functools
import sys
from contextlib import redirect_stdout
from pathlib import Path

from infermux.plugin import Device, DeviceUnavailableError, UnsupportedFeatureError
from infermux_onnxruntime.devices.distributions import reinstall
from infermux_onnxruntime.devices.provider import Provider
from infermux_onnxruntime.runtime import ort

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_REQUIREMENT = "onnxruntime-gpu[cuda,cudnn]"


class CudaProvider(Provider):
    name = "CUDAExecutionProvider"

    def __init__(self, index: int, description: str) -> None:
        super().__init__(
            Device(name=f"cuda:{index}" if index else "cuda", kind="gpu", description=description)
        )
        self._index = index
        self.memory = ("cuda", index)

    @classmethod
    def find(cls) -> list[Provider]:
        names = _gpu_names() if cls.name in ort.get_available_providers() else ()
        return [cls(index, name) for index, name in enumerate(names)]

    @classmethod
    def why_missing(cls) -> str:
        if cls.name not in ort.get_available_providers():
            return f"This build of ONNX Runtime has no CUDA. Run: {reinstall(_REQUIREMENT)}"
        return (
            f"NVIDIA's driver ({_DRIVER}) reports {len(_gpu_names())} GPUs. "
            "Check it with nvidia-smi, and check CUDA_VISIBLE_DEVICES."
        )

    def activations(self, weights: str) -> tuple[str, ...]:
        if weights == "float32":
            raise UnsupportedFeatureError(
                "weights='float32' is not available on onnxruntime (cuda), whose attention has no float32 "
                "kernel. Use 'float16', 'int8' or 'int4', or the device webgpu."
            )
        return ("float16",)

    def open(self, path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
        with redirect_stdout(sys.stderr):  # It prints what it cannot load.
            ort.preload_dlls()  # The loader does not look in NVIDIA's Python packages.
        # TF32 would round a float32 model's products to 10 bits.
        settings = {"device_id": self._index, "use_tf32": 0}
        session = ort.InferenceSession(
            path, options, providers=[(self.name, settings)], enable_fallback=False
        )
        if self.name not in session.get_providers():  # It falls back to the CPU even so.
            raise DeviceUnavailableError(
                f"onnxruntime cannot start on {self.device.name}, which needs the libraries of CUDA "
                f'{ort.cuda_version} and a driver for them. Run: pip install "{_REQUIREMENT}"'
            )
        return session


@functools.cache
def _gpu_names() -> tuple[str, ...]:
    """The runtime offers CUDA whether or not there is a GPU, so this asks the driver."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return ()
    count, handle, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    names = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceGetName(name, len(name), handle)
        names.append(name.value.decode())
    return tuple(names)
