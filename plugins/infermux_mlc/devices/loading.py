"""Opens a compiled library, once it is known to be whole and to suit the device."""

import subprocess
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm

from infermux.plugin import Device, ModelError
from infermux_mlc.devices.discovery import kind_of, target_of

REMEDY = "Give the right library as model_lib, or leave that unset to compile one."
_GPU_KINDS = {"cuda", "metal", "vulkan", "opencl", "rocm", "hip", "webgpu"}


def require_loadable(path: Path) -> None:
    """Try a user's file in another process: the system's loader dies on a truncated one."""
    if not path.is_file():
        raise ModelError(f"model_lib '{path}' is not a file, so mlc cannot load it. {REMEDY}")
    probe = [sys.executable, "-I", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(path)]
    # It may well fail to find TVM's symbols there. Only a signal matters.
    if subprocess.run(probe, capture_output=True, check=False).returncode < 0:
        raise ModelError(f"model_lib '{path}' is truncated or damaged, so mlc cannot load it. {REMEDY}")


def open_module(path: Path, device: Device) -> Any:
    with refusing(path, device):
        module = tvm.runtime.load_module(str(path))
    if (built_for := next(_gpu_kinds(module), "cpu")) != kind_of(device):
        raise ModelError(f"{path} was compiled for {built_for}, and mlc is on {device.name}. {REMEDY}")
    return module


@contextmanager
def refusing(path: Path, device: Device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"mlc cannot load {path} on {device.name}. It may be for another device or another version of "
            f"TVM, or no model library at all. {REMEDY} TVM said: {error}"
        ) from error


def require_cpu_features(path: Path, needed: Collection[str], device: Device) -> None:
    if lacking := set(needed) - set(target_of(device).cpu_features):
        raise ModelError(f"{path} needs a CPU with {', '.join(sorted(lacking))}, unlike mlc's here. {REMEDY}")


def _gpu_kinds(module: Any) -> Iterator[str]:
    if module.kind in _GPU_KINDS:
        yield module.kind
    for imported in module.imports:
        yield from _gpu_kinds(imported)
