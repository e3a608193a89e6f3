"""The providers that can run here."""

from collections import Counter

from infermux.plugin import Device, LoadRequest
from infermux_onnxruntime.devices.cuda import CudaProvider
from infermux_onnxruntime.devices.distributions import describe_clash
from infermux_onnxruntime.devices.provider import CPU, CpuProvider, OtherProvider, Provider, hardware_name
from infermux_onnxruntime.devices.webgpu import WebGpuProvider
from infermux_onnxruntime.runtime import ort

_COREML = "CoreMLExecutionProvider"


def find_providers() -> list[Provider]:
    """The CPU comes first, so that a GPU is used only when it is asked for."""
    cpu = CpuProvider(Device(name="cpu", kind="cpu", description=f"{CPU} {ort.__version__}"))
    return [cpu, *CudaProvider.find(), *WebGpuProvider.find(), *_other_providers()]


def provider_for(request: LoadRequest) -> Provider:
    return next(provider for provider in find_providers() if provider.device.name == request.device.name)


def why_missing(device: str) -> str:
    match device:
        case "cuda":
            return describe_clash() or CudaProvider.why_missing()
        case "webgpu":
            return WebGpuProvider.why_missing()
        case "gpu":
            return f"{why_missing('webgpu')} {why_missing('cuda')}".strip()
        case "coreml":
            return "CoreML has no kernels for a decoder's attention and quantised matrices. Use webgpu."
        case "vulkan" | "metal":
            return f"It reaches {device} through the device webgpu."
        case _:
            return "Another provider is listed once it is registered with ONNX Runtime and finds its device."


def _other_providers() -> list[Provider]:
    providers: list[Provider] = []
    seen: Counter[str] = Counter()
    for found in ort.get_ep_devices():
        kind = found.device.type.name.lower()
        if kind != "cpu" and found.ep_name not in (CudaProvider.name, WebGpuProvider.name, _COREML):
            family = found.ep_name.removesuffix("ExecutionProvider").lower()
            name = f"{family}:{seen[family]}".removesuffix(":0")
            seen[family] += 1
            device = Device(name=name, kind=kind, description=hardware_name(found.device))
            providers.append(OtherProvider(device, found))
    return providers
