"""Folders that the first release's `convert --output` wrote."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES

IDS = np.random.default_rng(0).integers(65, 90, 60).tolist()
# Run by the release: what it makes of the folder is what today's code must make of it.
_CONVERT_AND_RUN = """
import json, sys, numpy, infermux, runpy
checkpoint, folder, backend, weights, ids, release = sys.argv[1:]
assert infermux.__file__.startswith(release)
sys.argv[1:] = ["convert", "-m", checkpoint, "--backend", backend, "--weights", weights, "--output", folder]
try:
    runpy.run_module("infermux", run_name="__main__")
except SystemExit as exit:
    assert not exit.code
with infermux.load(folder, threads=1, cache_dir=folder + ".cache") as engine:
    numpy.save(folder + ".npy", engine.create_session().next_logprobs(json.loads(ids)))
"""


@pytest.mark.parametrize(
    ("backend", "family", "weights"),
    [
        ("onnxruntime", "gemma3", "float32"),
        ("onnxruntime", "phi4", "int8"),
        ("openvino", "gemma3", "float32"),
        ("openvino", "phi4", "int4"),
        ("mlc", "phi4", "int4"),  # It holds int8 matrices too.
    ],
)
def test_a_converted_folder_still_loads(release, tmp_path, backend, family, weights):
    checkpoint, folder = write_checkpoint(tmp_path / "checkpoint", **FAMILIES[family]), tmp_path / "shipped"
    source = os.pathsep.join(str(release / part) for part in ("core", "plugins"))
    arguments = [checkpoint, folder, backend, weights, json.dumps(IDS), release]
    subprocess.run(
        [sys.executable, "-c", _CONVERT_AND_RUN, *arguments],
        env=os.environ | {"PYTHONPATH": source},
        check=True,
    )
    with infermux.load(folder, threads=1) as engine:
        assert (engine.info.backend, engine.info.weights) == (backend, weights)
        actual, expected = engine.create_session().next_logprobs(IDS), np.load(f"{folder}.npy")
    if weights == "float32":
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    else:  # Activations and the cache may be rounded in another way by now.
        assert (np.exp(expected) * (expected - actual)).sum(axis=-1).mean() < 0.01
    if backend == "mlc":  # The release's way to a machine without a linker: the library from a cache.
        (library,) = (tmp_path / "shipped.cache").rglob("model.*")
        for model in (folder, checkpoint):
            with infermux.load(
                model, backend="mlc", weights=weights, backends={"mlc": {"model_lib": library}}
            ) as engine:
                np.testing.assert_allclose(engine.create_session().next_logprobs(IDS), expected, atol=1e-3)
