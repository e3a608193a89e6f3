"""OpenVINO's devices. The CPU comes first, so that another is used only when it is asked for."""

import functools
import platform

from infermux.plugin import Device
from infermux_openvino.runtime import shared_core

_EMULATED_NPU = Device(
    name="npu", kind="npu", description="the NPU's pipeline, since OpenVINO finds no NPU", emulated=True
)
_REMEDIES = {
    "gpu": "It needs an Intel GPU and Intel's OpenCL driver (on Debian and Ubuntu, intel-opencl-icd).",
    "npu": "It needs an Intel Core Ultra on Windows or Linux, and Intel's NPU driver.",
}


@functools.cache
def find_devices() -> dict[Device, str]:
    """Each device, with OpenVINO's name for it."""
    core = shared_core()
    devices = {}
    for kind in ("cpu", "gpu", "npu"):
        try:
            ids = core.get_property(kind.upper(), "AVAILABLE_DEVICES")
        except RuntimeError:  # This platform has no such plugin, or the plugin lacks its driver.
            continue
        for index, own_id in enumerate(ids):
            own_name = f"{kind.upper()}.{own_id}" if len(ids) > 1 else kind.upper()
            description = core.get_property(own_name, "FULL_DEVICE_NAME").strip()
            name = f"{kind}:{index}" if index else kind
            devices[Device(name=name, kind=kind, description=description)] = own_name
        if kind == "npu" and not ids:
            devices[_EMULATED_NPU] = "NPU"
    return devices


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")


def why_missing(device: str) -> str:
    return _REMEDIES.get(device, "")
