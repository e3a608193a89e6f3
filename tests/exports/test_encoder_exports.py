"""Exports of an embedder and of a reranker give what their checkpoints give."""

import os
from pathlib import Path

import numpy as np
import pytest
from export import EMBEDDER, RERANKER

import infermux

EXPORTS = Path(os.environ["VENDOR_EXPORTS"])
TEXTS = ["The ferry leaves at nine.", "", "Rye bread keeps.", "The keeper lit the lamp. " * 99]


def test_an_openvino_embedder():
    with (
        infermux.load_embedder(EXPORTS / "intel-embedder") as exported,
        infermux.load_embedder(EMBEDDER, backend="reference") as original,
    ):
        assert (exported.backend, exported.max_tokens) == ("openvino", 256)
        vectors, expected = (model.embed(TEXTS, truncate=True).vectors for model in (exported, original))
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_onnx_reranker(backend):
    with (
        infermux.load_reranker(EXPORTS / "optimum-reranker", backend=backend) as exported,
        infermux.load_reranker(RERANKER, backend="reference") as original,
    ):
        scores, expected = (
            model.rank("When?", TEXTS, truncate=True).scores for model in (exported, original)
        )
    np.testing.assert_allclose(scores, expected, atol=1e-3)
