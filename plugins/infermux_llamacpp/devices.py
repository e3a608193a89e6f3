"""The devices of the installed build of llama.cpp."""

import functools
import re
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from infermux.plugin import Device
from infermux_llamacpp.runtime import ggml_function

_CPU, _GPU, _INTEGRATED_GPU = range(3)
_SOFTWARE = re.compile("llvmpipe|swiftshader", re.IGNORECASE)


@functools.cache
def find_devices() -> dict[Device, int]:
    """Each with ggml's handle on it. The CPU comes first, so a GPU is used only when it is asked for."""
    count = ggml_function("ggml", "ggml_backend_dev_count", c_size_t)
    handle_of = ggml_function("ggml", "ggml_backend_dev_get", c_void_p, c_size_t)
    type_of = ggml_function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)
    name_of = ggml_function("ggml-base", "ggml_backend_dev_name", c_char_p, c_void_p)
    describe = ggml_function("ggml-base", "ggml_backend_dev_description", c_char_p, c_void_p)
    found = {}
    for handle in sorted(map(handle_of, range(count())), key=type_of):
        description = describe(handle).decode(errors="replace").strip()
        if type_of(handle) == _CPU:
            found[Device(name="cpu", kind="cpu", description=description)] = handle
        elif type_of(handle) in (_GPU, _INTEGRATED_GPU):
            name, emulated = device_name(name_of(handle).decode()), bool(_SOFTWARE.search(description))
            found[Device(name=name, kind="gpu", description=description, emulated=emulated)] = handle
    return found


def device_name(ggml_name: str) -> str:
    """As the `device` setting spells it: `CUDA1` is `cuda:1`."""
    return re.sub(r"(\d+)$", r":\1", ggml_name.lower().replace("mtl", "metal"))
