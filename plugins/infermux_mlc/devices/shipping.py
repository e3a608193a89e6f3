"""Compiles a model's library for other machines, which then need no compiler or linker."""

import platform
from pathlib import Path

import attrs

from infermux.plugin import ConfigError, LoadRequest
from infermux_mlc.convert.converter import convert
from infermux_mlc.devices.building import library_for
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.folder import read_folder

_Kinds = dict[str, tuple[str, tuple[str, ...]]]
_V2 = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
# LLVM's name for each kind, and the instructions that it needs. LLVM's own lists add hints for tuning,
# for the lack of which a CPU that can run the code would be refused.
_X86: _Kinds = {
    "x86-64-v2": ("x86-64-v2", _V2),
    "x86-64-v3": ("x86-64-v3", _V3),
    "x86-64-v4": ("x86-64-v4", _V4),
    "x86-64-v4-vnni": ("cascadelake", (*_V4, "avx512vnni")),
}
_ARM: _Kinds = {"arm64": ("generic", ("neon",)), "arm64-dotprod": ("neoverse-n1", ("neon", "dotprod"))}
_KINDS: dict[str, _Kinds] = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}


def library_to_ship(request: LoadRequest, machine: str) -> Path:
    """For this operating system, and for a GPU like the request's."""
    kinds, target = _KINDS.get(platform.machine().lower(), {}), target_of(request.device)
    if machine in kinds:
        cpu, features = kinds[machine]
        host = target.host | {"mcpu": cpu}
        device = host if request.device.kind == "cpu" else target.device
        target = attrs.evolve(target, host=host, device=device, cpu_features=features)
    elif machine != "native":
        raise ConfigError(
            f"mlc cannot compile for '{machine}' here. Name one of: {', '.join([*kinds, 'native'])}."
        )
    return library_for(request, read_folder(convert(request)), target)
