"""The tiny pipelines that `export_diffusion.py` made paint what diffusers does, from the same noise."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from export_diffusion import CALLS, PROMPT, RECORD, SCHEDULERS, SEED

import infermux

EXPORTS = Path(os.environ["VENDOR_EXPORTS"])


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_diffusers_pictures(name, backend, tmp_path):
    left_out = shutil.ignore_patterns("*_3") if name == "sd3-without-t5" else None
    folder = shutil.copytree(EXPORTS / name.partition("-")[0], tmp_path / "model", ignore=left_out)
    expected, errors = np.load(EXPORTS / name / RECORD), {}
    with infermux.load_painter(folder, backend=backend, weights="float32", threads=1) as painter:
        for label in SCHEDULERS[name]:
            # In place of loading the same networks again for each scheduler.
            config = EXPORTS / name / "schedulers" / label / "scheduler_config.json"
            painter._scheduler = json.loads(config.read_bytes())
            for key, call in CALLS.items():
                wanted = expected[f"{label}/{key}"]
                assert wanted.std() > 0.05
                errors[label, key] = np.abs(painter.paint(PROMPT, seed=SEED, **call).pixels - wanted).max()
    print(f"{name} on {backend}: at most {max(errors.values()):.1e}")
    assert not {case: error for case, error in errors.items() if not error < 0.001}
