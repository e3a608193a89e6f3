"""Compiles a model for the request's device, with its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from infermux.plugin import LoadRequest
from infermux_openvino.devices.discovery import find_devices
from infermux_openvino.devices.precision import precision_properties, require_applied
from infermux_openvino.runtime import ov

_COMPILER_THREADS = "COMPILATION_NUM_THREADS"


def compile_model(
    core: ov.Core,
    model: ov.Model,
    weights: str,
    request: LoadRequest,
    more_properties: Mapping[str, Any] | None = None,
) -> ov.CompiledModel:
    device = find_devices()[request.device]
    properties = {**precision_properties(request, model, weights), **(more_properties or {})}
    if request.device.kind == "cpu":
        compiled = core.compile_model(model, device, properties | _cpu_threads(request.threads))
    else:
        compiled = _compile_once(core, model, device, properties, request, weights)
    require_applied(compiled, properties)
    return compiled


def _cpu_threads(threads: int) -> dict[str, Any]:
    # Pinned, all engines with fewer threads than cores would crowd onto the first cores.
    pinning = {"ENABLE_CPU_PINNING": False} if threads < (psutil.cpu_count(logical=False) or 1) else {}
    return {"INFERENCE_NUM_THREADS": threads, **pinning}


def _compile_once(
    core: ov.Core,
    model: ov.Model,
    device: str,
    properties: dict[str, Any],
    request: LoadRequest,
    weights: str,
) -> ov.CompiledModel:
    """Compiling for a GPU or an NPU is slow, so OpenVINO's own cache gets an entry in the store."""
    results = []
    if request.device.kind == "npu":  # Its pipeline gives some work to the CPU, and all of it when emulated.
        core.set_property("CPU", _cpu_threads(request.threads) | {"INFERENCE_PRECISION_HINT": ov.Type.f32})
    can_limit = _COMPILER_THREADS in core.get_property(device, "SUPPORTED_PROPERTIES")
    threads = {_COMPILER_THREADS: request.threads} if can_limit else {}

    def compile_in(folder: Path) -> None:
        results.append(core.compile_model(model, device, properties | threads | {"CACHE_DIR": str(folder)}))

    key = {
        "model": request.model.name,
        "fingerprint": request.model.fingerprint,
        "backend": request.backend,
        "device": request.device.kind,
        "compiled for": request.device.description,
        "weights": weights,
        "properties": str(properties),
        "runtime": ov.__version__,
    }
    request.progress("compile", 0, 1)
    folder = request.store.get_or_build(key, compile_in)
    if not results:
        compile_in(folder)
    request.progress("compile", 1, 1)
    return results[0]
