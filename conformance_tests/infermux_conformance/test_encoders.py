"""Embedders and rerankers

These apply to a backend that has `load_encoder`.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import infermux
from infermux.loading.registry import Registry, states_more
from infermux_conformance.clauses import clause, not_applicable
from infermux_conformance.encoder_checkpoint import MAX_TOKENS, write_embedder, write_reranker

_QUERY = "the north light"
# A letter is a token. Their lengths lie around the sizes of common tiles.
_LETTERS = "".join(np.random.default_rng(0).choice(list("bcdfgjkmpqruvxyz"), 2 * MAX_TOKENS))
_TEXTS = [
    "Hello world, the ferry to the island",
    "",
    "很好 สวัสดี 🙂",
    *(_LETTERS[length : 2 * length] for length in (1, 13, 14, 15, 63, 129, MAX_TOKENS - 10)),
]
# The largest distance between two vectors of unit length.
_LIMITS = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05, "int8": 0.1, "int4": 0.4}


@pytest.fixture(scope="module")
def load(subject, tmp_path_factory):
    """The backend's pipeline for a family, and the `reference` backend's."""
    backend, settings = subject.backend, {k: v for k, v in subject.settings.items() if k != "model"}
    device = next(device for device in backend.devices() if device.name == subject.engine.info.device)
    if not states_more(backend) or "safetensors" not in backend.encoder_formats(device):
        not_applicable("the backend runs no encoders on this device")
    catalog = Registry.installed().catalog

    @functools.cache
    def load(family, *, reranks=False, **changes):
        folder, loader = tmp_path_factory.mktemp("encoder"), infermux.load_embedder
        if reranks:
            loader, _ = infermux.load_reranker, write_reranker(folder, family)
        else:
            write_embedder(folder, family, catalog=catalog)
        ours = stack.enter_context(loader(folder, **settings | changes))
        return ours, stack.enter_context(loader(folder, backend="reference", device="cpu"))

    with ExitStack() as stack:
        yield load


def _assert_near(vectors, expected, weights):
    assert (vectors.dtype, vectors.shape) == (np.float32, expected.shape)
    distances = np.linalg.norm(vectors - expected, axis=1)
    assert distances.max() < _LIMITS[weights], f"in {weights}, the vectors are off by {distances}"


def _assert_reference(ours, oracle):
    _assert_near(ours.embed(_TEXTS).vectors, oracle.embed(_TEXTS).vectors, ours.weights)


@clause("Q1")
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "qwen3", "embeddinggemma"])
def test_vectors(load, family):
    """BERT, MPNet, ModernBERT, Qwen3 and EmbeddingGemma give the `reference` backend's vectors in the order
    given: within 0.0001 in float32, for texts from empty to the whole window."""
    _assert_reference(*load(family))


@clause("Q2")
def test_scores(load):
    """A reranker gives the `reference` backend's scores, and `order` sorts them."""
    ours, oracle = load("bert", reranks=True)
    ranking = ours.rank(_QUERY, _TEXTS)
    np.testing.assert_allclose(ranking.scores, oracle.rank(_QUERY, _TEXTS).scores, atol=_LIMITS[ours.weights])
    assert list(ranking.scores[ranking.order]) == sorted(ranking.scores, reverse=True)


@clause("Q3")
@pytest.mark.parametrize("changes", [{}, {"weights": "auto"}])
def test_batches_change_nothing(load, changes):
    """A text's vector is the same alone, among others and from several threads, beyond rounding."""
    ours, _ = load("bert", **changes)
    alone = np.concatenate([ours.embed(text).vectors for text in _TEXTS])
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda copies: ours.embed(_TEXTS[::-1] * copies).vectors, (1, 2, 9)))
    for vectors in results:
        # With rounded weights, another order of sums may round an activation the other way.
        weights = "float32" if ours.weights == "float32" else "bfloat16"
        _assert_near(vectors, np.tile(alone[::-1], (len(vectors) // len(alone), 1)), weights)


@clause("Q4")
@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_weights(load, weights):
    """The default weights, and int4 unless it is refused, are reported, really used and near float32."""
    try:
        ours, oracle = load("bert", weights=weights)
    except infermux.UnsupportedFeatureError:
        assert weights != "auto"
        return
    assert weights in ("auto", ours.weights)
    _assert_reference(ours, oracle)
    error = np.abs(ours.embed(_TEXTS).vectors - oracle.embed(_TEXTS).vectors).max()
    assert ours.weights == "float32" or error > 1e-5, f"{ours.weights} gives float32's vectors"


@clause("Q5")
def test_overflow(load):
    """A text past the window raises `ContextOverflowError` with its index, or with `truncate` gets the
    vector of its start."""
    ours, _ = load("bert")
    with pytest.raises(infermux.ContextOverflowError) as caught:
        ours.embed(["Hello", _LETTERS])
    assert (caught.value.index, caught.value.limit) == (1, MAX_TOKENS)
    cut = ours.embed(["Hello", _LETTERS], truncate=True)
    _assert_near(cut.vectors, ours.embed(["Hello", _LETTERS[: MAX_TOKENS - 2]]).vectors, ours.weights)
    assert (cut.metrics.num_texts, cut.metrics.num_truncated_texts) == (2, 1)
    assert cut.metrics.num_input_tokens == 3 + MAX_TOKENS


@clause("Q6")
def test_cancelling(load):
    """`on_progress` counts texts, and cancels by returning `True`. The next call is not affected."""
    ours, oracle = load("bert")
    seen = []
    ours.embed(_TEXTS * 9, on_progress=lambda done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert seen[-1] == (9 * len(_TEXTS),) * 2
    with pytest.raises(infermux.CancelledError):
        ours.embed(_TEXTS * 99, on_progress=lambda done, _: done > 0)
    _assert_reference(ours, oracle)


@clause("Q7")
def test_encoders_of_plugins(load):
    """A tiny seeded checkpoint of each family of encoders that a plugin adds is as right as BERT."""
    for model_type in Registry.installed().catalog.encoders:
        _assert_reference(*load(model_type))
