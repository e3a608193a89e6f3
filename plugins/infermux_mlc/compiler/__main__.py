"""`python -m infermux_mlc.compiler JOB.json LIBRARY`"""

import json
import sys
from pathlib import Path

import cattrs

from infermux_mlc.compiler.build import build
from infermux_mlc.format.job import STAGE_DONE, Job


def main(job: str, library: str) -> None:
    def stage_done() -> None:
        print(STAGE_DONE, flush=True)

    executable = build(cattrs.structure(json.loads(Path(job).read_bytes()), Job), stage_done)
    stage_done()
    executable.export_library(library)
    stage_done()


if __name__ == "__main__":
    main(*sys.argv[1:])
