"""Trained models against sentence-transformers. `--all-embedders` adds three larger ones."""

import functools

import numpy as np
import pytest
import sentence_transformers as st

import infermux

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LARGER = [
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "Hi",
    "  Die Fähre zur Insel fährt im Winter nur zweimal täglich.\n",
    "柏林有多少人口？ Сколько людей живёт в Берлине? كم عدد سكان برلين 🙂",
    "def area(r):\n\treturn math.pi * r ** 2  # [SEP] <s>",
    "The keeper climbed the stairs, lit the lamp and wrote the weather in the log. " * 40,
]
BACKENDS = ["onnxruntime", "openvino", "mlc"]
RUNS = [("reference", "float32")] + [(name, weights) for name in BACKENDS for weights in ("float32", "auto")]


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        metafunc.parametrize("model", [MINILM, *LARGER * metafunc.config.getoption("all_embedders")])


@functools.cache
def their_vectors(model):
    return st.SentenceTransformer(model, device="cpu").encode(TEXTS, batch_size=1)


@functools.cache
def their_scores():
    return st.CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in TEXTS], batch_size=1)


def lowest_cosine(ours, theirs):
    return ((ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


@pytest.mark.parametrize(("backend", "weights"), RUNS)
def test_vectors(model, backend, weights):
    with infermux.load_embedder(model, backend=backend, weights=weights, device="cpu") as embedder:
        ours, theirs = embedder.embed(TEXTS, truncate=True).vectors, their_vectors(model)
    print(f"{model} on {backend} in {embedder.weights}: {lowest_cosine(ours, theirs):.6f}")
    assert lowest_cosine(ours, theirs) >= (0.9999 if weights == "float32" else 0.995)
    np.testing.assert_allclose(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1), rtol=0.02)


@pytest.mark.parametrize(("backend", "weights"), RUNS)
def test_scores(backend, weights):
    with infermux.load_reranker(RERANKER, backend=backend, weights=weights, device="cpu") as reranker:
        ranking = reranker.rank(QUERY, TEXTS, truncate=True)
    print(f"{backend} in {reranker.weights}: {np.abs(ranking.scores - their_scores()).max():.6f}")
    # Its scores run from about -12 to 12.
    np.testing.assert_allclose(ranking.scores, their_scores(), atol=0.001 if weights == "float32" else 0.1)
    assert ranking.order[0] == 0


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_onnx_export_on_the_hub(backend):
    """It has no list of modules, so it is neither normalised nor cut at 256 tokens."""
    with infermux.load_embedder("Xenova/all-MiniLM-L6-v2", backend=backend) as embedder:
        assert lowest_cosine(embedder.embed(TEXTS[:-1]).vectors, their_vectors(MINILM)[:-1]) >= 0.9999
