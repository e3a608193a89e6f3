"""`python -m infermux_mlc.compiler JOB.json LIBRARY`"""

import json
import sys
from pathlib import Path

import cattrs

from infermux_mlc.devices import cuda
from infermux_mlc.format.job import STAGE_DONE, CpuJob, GpuJob


def main(job_file: str, library: str) -> None:
    def stage_done() -> None:
        print(STAGE_DONE, flush=True)

    job = json.loads(Path(job_file).read_bytes())
    if "kernels" in job:  # Each side's imports take seconds.
        from infermux_mlc.compiler.cpu import library as for_cpu

        built = for_cpu.build(cattrs.structure(job, CpuJob), stage_done)
    else:
        cuda.load_runtime()
        from infermux_mlc.compiler.gpu import library as for_gpu

        built = for_gpu.build(cattrs.structure(job, GpuJob), stage_done)
    stage_done()
    if library.endswith(".ll"):
        built.write_to_file(library, "ll")
    else:
        built.export_library(library)
    stage_done()


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Or TVM spends seconds importing it.
    main(*sys.argv[1:])
