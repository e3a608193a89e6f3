"""Gets a model's library from the cache, or else from a compiler in another process.

There a compiler cannot crash the application, hold its GIL, or outlive a Ctrl-C.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import attrs
import tvm

from infermux.plugin import (
    BackendUnavailableError,
    LoadRequest,
    ModelError,
    UnsupportedFeatureError,
    choose_kv_cache_type,
    require_activations,
    source_digest,
)
from infermux_mlc.cpu.planner import make_plan
from infermux_mlc.devices import cuda, install
from infermux_mlc.devices.discovery import kind_of, target_of
from infermux_mlc.format.folder import CONFIG_FILE, Folder
from infermux_mlc.format.job import STAGE_DONE, STAGES, CpuJob, GpuJob, Target
from infermux_mlc.format.program import Heads, Program

LIBRARY_FILE = "model" + {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
# LLVM's own text, which TVM turns into machine code at each load. That takes longer, and needs no linker.
_UNLINKED_FILE = "model.ll"
# What mlc-llm logs between its longer stages, and at the end.
_MLC_LLM_STAGES = (
    "Exporting the model",
    "Lowering to TVM TIR",
    "Lowering to VM bytecode",
    "Compilation complete",
    "Generated: ",
)


def activation_types(weights: str, target: Target) -> tuple[str, ...]:
    """What our CPU kernels' matrix products can take, best first."""
    if not weights.startswith("int"):
        return ("float32",)
    if "avx2" in target.cpu_features:
        return ("int8", "int16", "float32")
    return ("int8", "float32") if "dotprod" in target.cpu_features else ("float32",)


def library_for(request: LoadRequest, folder: Folder, target: Target | None = None) -> Path:
    target, program = target or target_of(request.device), folder.program
    if program and program.layout == "cpu":
        return cpu_library_for(request, program, folder.weights, target)
    require_activations(request, folder.weights, (folder.dtype,))
    choose_kv_cache_type(request, (folder.dtype,))
    if program is None:
        return _with_mlc_llm(request, folder, target)
    _require_gpu_kernels(request, folder, program.heads, target)
    if kind_of(request.device) == "cuda":
        cuda.require_compiler()
    return _with_our_compiler(request, folder.weights, GpuJob(program=program, target=target), LIBRARY_FILE)


def cpu_library_for(request: LoadRequest, program: Program, weights: str, target: Target) -> Path:
    available, wanted = activation_types(weights, target), request.settings.activation_data_type
    require_activations(request, weights, available)
    usual = "float16" if weights.startswith("int") else "float32"
    cache_type = choose_kv_cache_type(request, (usual, "float32", "float16", "int8"))
    job = CpuJob(
        kernels=make_plan(program, cache_type).kernels,
        target=target,
        activations=available[0] if wanted == "default" else wanted,
        cache_type=cache_type,
    )
    # On Windows, a library would need tvm-ffi's import library, and a path in ASCII.
    can_link = sys.platform != "win32" and _find_linker()
    return _with_our_compiler(request, weights, job, LIBRARY_FILE if can_link else _UNLINKED_FILE)


def _with_our_compiler(request: LoadRequest, weights: str, job: CpuJob | GpuJob, name: str) -> Path:
    def build(output: Path) -> None:
        if tvm.__version__.split(".")[:2] != install.TVM_VERSION.split(".")[:2]:
            raise BackendUnavailableError(
                f"mlc compiles checkpoints with TVM {install.TVM_VERSION}, and this is {tvm.__version__}. "
                f"Run: {install.APACHE_TVM}"
            )
        file = output.with_name("job.json")
        file.write_text(json.dumps(attrs.asdict(job)), encoding="utf-8")
        run_compiler(request, ["infermux_mlc.compiler", file, output], output, [STAGE_DONE], STAGES)

    key = {
        "compiler": source_digest("infermux_mlc.compiler", "infermux_mlc.format"),
        "job": digest_of([attrs.asdict(job), name]),
    }
    return _cached(request, weights, job.target, key, build, name)


def _require_gpu_kernels(request: LoadRequest, folder: Folder, heads: Heads, target: Target) -> None:
    if folder.weights == "float16" and not target.device.get("supports_float16", True):
        raise UnsupportedFeatureError(
            f"weights='float16' cannot run on mlc ({request.device.name}): its driver has no float16. "
            "Use weights='int8' or 'float32'."
        )
    # TVM's kernels halve a group of heads until it fits their threads, and drop any remainder unannounced.
    group = together = heads.queries // heads.keys
    while together > 1 and together * heads.size // 4 > min(target.device["max_threads_per_block"], 512):
        together //= 2
    if heads.size % 16 or group % together:
        raise UnsupportedFeatureError(
            f"On {request.device.name}, mlc has no attention for heads of size {heads.size} in groups of "
            f"{group}. Use device='cpu', or another backend."
        )


def _with_mlc_llm(request: LoadRequest, folder: Folder, target: Target) -> Path:
    def build(output: Path) -> None:
        if not find_spec("mlc_llm"):
            raise BackendUnavailableError(
                f"{request.model.name} is an MLC folder, which holds no compiled library. Give one as "
                f"model_lib under [backends.mlc], and to get one: {install.MLC_WHEELS}"
            )
        # A target rather than a device's name, so that it keeps to the limits that we found.
        options = ["--opt", "O2", "--device", json.dumps(target.device), "--output", str(output)]
        command = ["mlc_llm", "compile", str(folder.path / CONFIG_FILE), *options]
        run_compiler(request, command, output, _MLC_LLM_STAGES, len(_MLC_LLM_STAGES))

    key = {"compiler": "mlc-llm", "config": digest_of(folder.config)}
    return _cached(request, folder.weights, target, key, build, LIBRARY_FILE)


def _cached(
    request: LoadRequest,
    weights: str,
    target: Target,
    key: Mapping[str, str],
    build: Callable[[Path], None],
    name: str,
) -> Path:
    common = {
        "model": "compiled library",
        "backend": request.backend,
        "device": kind_of(request.device),
        "weights": weights,
        "runtime": tvm.__version__,
        "target": digest_of(attrs.asdict(target)),
    }
    return request.store.get_or_build(common | dict(key), lambda entry: build(entry / name)) / name


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def run_compiler(
    request: LoadRequest, command: Sequence[str | Path], output: Path, marks: Sequence[str], stages: int
) -> None:
    if output.name != _UNLINKED_FILE and not _find_linker():
        raise BackendUnavailableError(
            "mlc needs a C linker to compile this model, and found none. Install one: `apt install g++` on "
            "Debian, `xcode-select --install` on macOS, or clang on Windows. Or give a library from "
            "`infermux convert --library-for` as model_lib."
        )
    request.progress("compile", done := 0, stages)
    last_lines: deque[str] = deque(maxlen=12)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", *command],  # -P: import nothing from the working folder.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                if not any(mark in line for mark in marks):
                    last_lines.append(line)
                elif done < stages:
                    request.progress("compile", done := done + 1, stages)
        except BaseException:
            process.kill()
            raise
    # A crash on the way out, after the last stage, leaves a good library.
    if not output.is_file() or (process.returncode and done < stages):
        raise ModelError(
            f"mlc could not compile {request.model.name} for {request.device.name} ({command[0]} ended with "
            f"status {process.returncode}). Choose another device or backend. It said:\n{''.join(last_lines)}"
        )
    if done < stages:
        request.progress("compile", stages, stages)


def _find_linker() -> str | None:
    """Of the programs that TVM links with, in its order."""
    named = os.environ.get("CXX") or os.environ.get("CC")
    usual = [named] if named else ["g++", "gcc", "clang++", "clang", "c++", "cc"]
    return next(filter(shutil.which, ["clang"] if sys.platform == "win32" else usual), None)
