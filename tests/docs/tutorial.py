"""Follows the tutorial word for word. It installs a package, so pytest runs it only when it is named."""

import json
import os
import shutil
from pathlib import Path

from pages import TUTORIAL, blocks, run_shell


def test_the_tutorial_gives_a_conforming_backend(tmp_path):
    printed = ""
    for name, _, code in blocks(TUTORIAL):
        if name:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(code, encoding="utf-8")
        else:
            printed += run_shell(code, tmp_path)
    assert "torch: ready" in printed
    assert "Picks torch on cpu" in printed
    assert "The capital of France is Paris." in printed
    assert json.loads((tmp_path / "report.json").read_bytes())["passed"]
    reports = Path(os.environ["REPORTS"])
    reports.mkdir(exist_ok=True)
    shutil.copyfile(tmp_path / "report.json", reports / "torch.json")
