"""What the compiler's process is asked for."""

from typing import Any

import attrs

from infermux_mlc.format.program import Program

#: The compiler prints this after each of its stages.
STAGE_DONE = "infermux: stage done"
STAGES = 4


@attrs.frozen(kw_only=True)
class Target:
    #: The arguments of TVM's `Target`, for the device and for the CPU that drives it.
    device: dict[str, Any]
    host: dict[str, Any]
    #: What that CPU can do, in LLVM's names.
    cpu_features: tuple[str, ...]


@attrs.frozen(kw_only=True)
class GpuJob:
    program: Program
    target: Target


@attrs.frozen(kw_only=True)
class CpuJob:
    #: In the order of their numbers.
    kernels: list[Any]
    target: Target
    #: The type of the matrix products' inputs, and of the KV cache.
    activations: str
    cache_type: str
