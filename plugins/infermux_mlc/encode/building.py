"""Gets an encoder's kernels from the cache, or else from the compiler."""

import json
from pathlib import Path

import attrs
import tvm

from infermux.plugin import LoadRequest, source_digest
from infermux_mlc.devices.building import LIBRARY_FILE, digest_of, run_compiler
from infermux_mlc.devices.discovery import target_of
from infermux_mlc.format.job import STAGE_DONE, Job
from infermux_mlc.format.program import Program

_STAGES = 3


def library_for(request: LoadRequest, program: Program) -> Path:
    target = target_of(request.device)
    has_integers = request.weights.startswith("int") and "avx2" in target.cpu_features
    job = attrs.asdict(
        Job(program=program, target=target, activations="int16" if has_integers else "float32")
    )

    def build(folder: Path) -> None:
        file, output = folder / "job.json", folder / LIBRARY_FILE
        file.write_text(json.dumps(job), encoding="utf-8")
        run_compiler(request, ["infermux_mlc.compiler.encoder", file, output], output, [STAGE_DONE], _STAGES)

    key = {
        "model": "compiled encoder",
        "backend": request.backend,
        "device": request.device.kind,
        "weights": request.weights,
        "job": digest_of(job),
        "compiler": source_digest("infermux_mlc.compiler", "infermux_mlc.format"),
        "runtime": tvm.__version__,
    }
    return request.store.get_or_build(key, build) / LIBRARY_FILE
