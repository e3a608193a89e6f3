"""Lets TVM use the CUDA libraries and headers of the `mlc-cuda` extra, which it would not find by itself."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from infermux.plugin import BackendUnavailableError

INSTALL = 'pip install "infermux[mlc-cuda]"'


def has_packages() -> bool:
    return bool(find_spec("cuda") and find_spec("cuda.pathfinder") and find_spec("cuda.bindings"))


def load_runtime() -> bool:
    """Before TVM is imported, whose CUDA part links with it."""
    if has_packages():
        from cuda import pathfinder

        with suppress(pathfinder.DynamicLibNotFoundError):
            return bool(pathfinder.load_nvidia_dynamic_lib("cudart"))
    return False


def require_compiler() -> None:
    if not has_packages() or _headers() is None:
        raise BackendUnavailableError(f"mlc compiles for CUDA with NVRTC and CUDA's headers. Run: {INSTALL}")


def compile_source(source: str, arch: str | None = None) -> bytearray:
    """For the current target, unless `arch` names another."""
    from tvm.support import nvcc

    headers = _headers()
    assert headers is not None
    os.environ["CUDA_PATH"] = str(headers.parent)
    options = [f"-I{headers / 'cccl'}"]
    binary: bytearray = nvcc.compile_cuda(source, "cubin", arch, options, compiler="nvrtc")
    return binary


def _headers() -> Path | None:
    from cuda import pathfinder

    found = pathfinder.find_nvidia_header_directory("cudart")
    return Path(found) if found else None
