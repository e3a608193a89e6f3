"""Fuzzes the parsers of text with atheris: `python tests/fuzz_text.py TARGET -max_total_time=600`.

The targets are in `tests/replies/fuzz_targets.py`, where a short seeded run of each is an ordinary test.
"""

import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent / "replies"))

with atheris.instrument_imports(include=["infermux.text", "infermux.contract.fields", "infermux.sampling"]):
    from fuzz_targets import TARGETS, Choices

    import infermux.text.templates.jinja  # noqa: F401 - It is otherwise imported on first use.

target = TARGETS[sys.argv.pop(1)]
atheris.Setup([*sys.argv, "-max_len=200", "-len_control=0"], lambda data: target(Choices(data)))
atheris.Fuzz()
