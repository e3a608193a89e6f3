"""The hybrids that `export_intel_hybrids.py` made load as they are, and keep snapshots of their state."""

import os
from pathlib import Path

import numpy as np
import pytest
from export_intel_hybrids import HYBRIDS, IDS, RECORD

import infermux
from infermux_conformance.probes import Driver


@pytest.mark.parametrize("attention", ["auto", "stateful"])
@pytest.mark.parametrize("model_type", HYBRIDS)
def test_transformers_log_probabilities(model_type, attention):
    folder = Path(os.environ["VENDOR_EXPORTS"], f"intel-{model_type}")
    expected = np.load(folder / RECORD)
    with infermux.load(folder, threads=1, backends={"openvino": {"attention": attention}}) as engine:
        driver = Driver(engine)

        def check(cache, start, stop):
            (logits,) = driver.forward((cache, IDS[start:stop], stop - start))
            actual = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            np.testing.assert_allclose(actual, expected[start:stop], atol=1e-3, rtol=0)

        assert driver.info.state_bytes
        # That export counts positions in a way that OpenVINO pages wrongly.
        is_paged = attention == "auto" and model_type != "qwen3_5_text"
        assert (infermux.Feature.BATCH in engine.info.features) == is_paged
        cache = driver.new_cache()
        check(cache, 0, 20)
        snapshot = driver.call(cache.snapshot)
        for start, stop in ((20, 21), (21, 22), (22, len(IDS))):
            check(cache, start, stop)
        driver.call(lambda: cache.restore(snapshot, 20))
        check(cache, 20, 30)
        driver.close_all()
