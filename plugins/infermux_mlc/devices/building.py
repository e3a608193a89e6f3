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
    source_digest,
)
from infermux_mlc.devices import install
from infermux_mlc.devices.discovery import kind_of, target_of
from infermux_mlc.format.folder import CONFIG_FILE, Folder
from infermux_mlc.format.job import STAGE_DONE, STAGES, Job, Target
from infermux_mlc.format.program import Heads, Program

LIBRARY_FILE = "model" + {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
# What mlc-llm logs between its longer stages, and at the end.
_MLC_LLM_STAGES = (
    "Exporting the model",
    "Lowering to TVM TIR",
    "Lowering to VM bytecode",
    "Compilation complete",
    "Generated: ",
)


def activation_types(request: LoadRequest, folder: Folder, target: Target | None = None) -> tuple[str, ...]:
    """What the matrix products can take, best first."""
    is_ours_on_cpu = folder.program is not None and request.device.kind == "cpu"
    if (
        is_ours_on_cpu
        and folder.weights.startswith("int")
        and "avx2" in (target or target_of(request.device)).cpu_features
    ):
        return ("int16", "float32")
    return (folder.dtype,)


def library_for(request: LoadRequest, folder: Folder, target: Target | None = None) -> Path:
    target = target or target_of(request.device)
    if folder.program:
        return _with_our_compiler(request, folder, folder.program, target)
    return _with_mlc_llm(request, folder, target)


def _with_our_compiler(request: LoadRequest, folder: Folder, program: Program, target: Target) -> Path:
    wanted = request.settings.activation_data_type
    activations = activation_types(request, folder, target)[0] if wanted == "default" else wanted
    if request.device.kind != "cpu":
        _require_gpu_kernels(request, folder, program.heads, target)

    def build(output: Path) -> None:
        if kind_of(request.device) == "cuda" and not find_spec("cuda"):
            raise BackendUnavailableError(
                "mlc compiles for CUDA through NVRTC. Run: pip install cuda-bindings"
            )
        job = output.with_name("job.json")
        description = attrs.asdict(Job(program=program, target=target, activations=activations))
        job.write_text(json.dumps(description), encoding="utf-8")
        run_compiler(request, ["infermux_mlc.compiler", job, output], output, [STAGE_DONE], STAGES)

    key = {
        "compiler": source_digest("infermux_mlc.compiler", "infermux_mlc.format"),
        "program": program.digest,
        "activations": activations,
    }
    return _cached(request, folder, target, key, build)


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
                f"model_lib under [backends.mlc], or install mlc-llm to compile it: {install.MLC_WHEELS}"
            )
        # A target rather than a device's name, so that it keeps to the limits that we found.
        options = ["--opt", "O2", "--device", json.dumps(target.device), "--output", str(output)]
        command = ["mlc_llm", "compile", str(folder.path / CONFIG_FILE), *options]
        run_compiler(request, command, output, _MLC_LLM_STAGES, len(_MLC_LLM_STAGES))

    return _cached(
        request, folder, target, {"compiler": "mlc-llm", "config": digest_of(folder.config)}, build
    )


def _cached(
    request: LoadRequest,
    folder: Folder,
    target: Target,
    key: Mapping[str, str],
    build: Callable[[Path], None],
) -> Path:
    common = {
        "model": "compiled library",
        "backend": request.backend,
        "device": kind_of(request.device),
        "weights": folder.weights,
        "runtime": tvm.__version__,
        "target": digest_of(attrs.asdict(target)),
    }
    return (
        request.store.get_or_build(common | dict(key), lambda entry: build(entry / LIBRARY_FILE))
        / LIBRARY_FILE
    )


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def run_compiler(
    request: LoadRequest, command: Sequence[str | Path], output: Path, marks: Sequence[str], stages: int
) -> None:
    _require_linker()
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


def _require_linker() -> None:
    """The programs that TVM links with, in its order."""
    named = os.environ.get("CXX") or os.environ.get("CC")
    usual = [named] if named else ["g++", "gcc", "clang++", "clang", "c++", "cc"]
    linkers = ["clang"] if sys.platform == "win32" else usual
    if not any(map(shutil.which, linkers)):
        raise BackendUnavailableError(
            f"mlc needs a C linker to compile this model, and found none (it tried {', '.join(linkers)}). "
            "Install one: `apt install g++` on Debian, `xcode-select --install` on macOS, or clang on "
            "Windows. Or give a library from `infermux convert --library-for` as model_lib."
        )
