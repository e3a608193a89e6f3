"""Loads a library of the CPU's kernels."""

import ctypes
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from infermux.plugin import Device, ModelError
from infermux_mlc.cpu.steps import Plan
from infermux_mlc.devices.loading import REMEDY, require_cpu_features
from infermux_mlc.format.call import INTERFACE_VERSION, Kernel


@attrs.frozen(kw_only=True)
class CpuLibrary:
    path: Path
    #: Its functions are only valid while this lives.
    module: Any
    run: Callable[..., None]
    #: Their numbers.
    kernels: Mapping[Kernel, int]
    activations: str
    cache_type: str

    def require_kernels(self, plan: Plan, model: str) -> None:
        if lacking := [kernel for kernel in plan.kernels if kernel not in self.kernels]:
            raise ModelError(
                f"{self.path} is for another model than mlc found in {model}: it lacks the kernel "
                f"{' '.join(map(str, lacking[0]))}. {REMEDY}"
            )


def is_cpu_library(module: Any) -> bool:
    """The others have MLC's model-library interface."""
    return hasattr(module, "description")  # LLVM's text does not list its functions, so ask for one.


def read_cpu_library(path: Path, module: Any, device: Device) -> CpuLibrary:
    description = json.loads(ctypes.string_at(module["description"]()))
    if description["version"] != INTERFACE_VERSION:
        raise ModelError(f"{path} is from a later infermux, whose mlc backend has other kernels. {REMEDY}")
    require_cpu_features(path, description["cpu_features"], device)
    return CpuLibrary(
        path=path,
        module=module,
        run=module["run"],
        kernels={tuple(kernel): number for number, kernel in enumerate(description["kernels"])},
        activations=description["activations"],
        cache_type=description["cache_type"],
    )
