"""Each family on each runtime against transformers, in float32, however its tokens are split into steps."""

import functools

import numpy as np
import pytest
import test_against_transformers as dense
import test_newer_families as newer
import torch

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES, SHORT_CONTEXT
from infermux_conformance.probes import Driver

BACKENDS = ("onnxruntime", "openvino", "mlc")
# A multimodal checkpoint has the graph of its text model, and the tests of `reference` read its tensors.
CHANGES = {name: changes for name, changes in (FAMILIES | newer.CHANGES).items() if "outer" not in changes}
TEXTS = np.random.default_rng(0).integers(70, 90, (3, SHORT_CONTEXT)).tolist()
#: For each forward, how many tokens each text takes.
SCHEDULES = {
    "one prefill": [(SHORT_CONTEXT,)],
    "chunks": [(2,), (17,), (3,), (1,), (22,)],
    "token by token": [(1,)] * SHORT_CONTEXT,
    "a mixed batch": [(14, 1, 0), (1, 1, 20), (1, 1, 1), (1, 9, 1), (0, 1, 1), (1, 1, 1), (1, 1, 1)],
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """A family's checkpoint, and transformers' log-probabilities for each text."""

    @functools.cache
    def prepare(name):
        folder = write_checkpoint(tmp_path_factory.mktemp("checkpoint"), **CHANGES[name])
        model = (dense if name in FAMILIES else newer).in_transformers(folder)
        return folder, [dense.logprobs(model, input_ids=torch.tensor([text])) for text in TEXTS]

    return prepare


def logprobs_by_text(driver, schedule):
    caches = [driver.new_cache() for _ in schedule[0]]
    rows = [[] for _ in caches]
    for counts in schedule:
        steps = {
            index: (caches[index], TEXTS[index][len(rows[index]) :][:count], count)
            for index, count in enumerate(counts)
            if count
        }
        for index, logits in zip(steps, driver.forward(*steps.values()), strict=True):
            rows[index] += list(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    driver.close_all()
    return rows


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHANGES)
def test_log_probabilities(model_of, backend, name):
    folder, expected = model_of(name)
    with infermux.load(folder, backend=backend, device="cpu", weights="float32", threads=1) as engine:
        for how, schedule in SCHEDULES.items():
            for actual, wanted in zip(logprobs_by_text(Driver(engine), schedule), expected, strict=False):
                np.testing.assert_allclose(actual, wanted[: len(actual)], atol=1e-3, rtol=0, err_msg=how)
