"""Embedders and rerankers on tiny seeded checkpoints. The conformance suite ties other backends to these."""

import json

import numpy as np
import pytest
import safetensors.numpy
import sentence_transformers as st
from sentence_transformers.base import modules as base_modules
from sentence_transformers.sentence_transformer import modules

import infermux
from infermux.pipelines.embedding.templates import QWEN3_RERANKER
from infermux_conformance.checkpoint import TEMPLATE, write_checkpoint
from infermux_conformance.encoder_checkpoint import ENCODERS, write_embedder, write_reranker
from infermux_conformance.families import FAMILIES

QUERY = "the north light"
TEXTS = ["Hello world, the ferry", "", "  Stone\tAND 很好 🙂\n", "bcd fgh, " * 20, "the winter xyz " * 99]


def assert_same_vectors(folder, **options):
    theirs = st.SentenceTransformer(str(folder), device="cpu")
    expected = theirs.encode(TEXTS, prompt_name=options.get("prompt"), batch_size=1)
    with infermux.load_embedder(folder, backend="reference") as ours:
        assert (ours.size, ours.max_tokens) == (expected.shape[1], theirs.max_seq_length)
        np.testing.assert_allclose(
            ours.embed(TEXTS, truncate=True, **options).vectors, expected, rtol=2e-6, atol=2e-5
        )


def assert_same_scores(folder, query=QUERY):
    expected = st.CrossEncoder(str(folder), device="cpu").predict([(query, x) for x in TEXTS], batch_size=1)
    assert np.ptp(expected) > 0.001
    with infermux.load_reranker(folder, backend="reference") as ours:
        np.testing.assert_allclose(ours.rank(query, TEXTS, truncate=True).scores, expected, atol=2e-5)


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pooling(mode, **more):
    return "Pooling", {"embedding_dimension": 64, "pooling_mode": mode, **more}


def dense(inputs, outputs, function, **more):
    config = {"in_features": inputs, "out_features": outputs, "activation_function": f"torch.nn.{function}"}
    return "Dense", config | more


@pytest.mark.parametrize("family", ENCODERS)
def test_vectors(tmp_path, family):
    assert_same_vectors(write_embedder(tmp_path, family))


@pytest.mark.parametrize("family", [name for name in ENCODERS if name != "embeddinggemma"])
def test_scores(tmp_path, family):
    assert_same_scores(write_reranker(tmp_path, family))


def test_a_long_query_shares_the_window(tmp_path):
    assert_same_scores(write_reranker(tmp_path), "fgh bcd, " * 25)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ["max", "cls"]]
)
def test_pooling(tmp_path, mode, include_prompt):
    folder = write_embedder(tmp_path, modules=[pooling(mode, include_prompt=include_prompt)])
    assert_same_vectors(folder, prompt="query")


def test_later_modules_as_old_and_current_releases_save_them(tmp_path):
    later = [dense(64, 96, "Tanh"), ("LayerNorm", {"dimension": 96}), dense(96, 24, "Identity", bias=False)]
    folder = write_embedder(tmp_path / "old", modules=[pooling("mean"), *later, ("Normalize", None)])
    amend(folder / "sentence_bert_config.json", max_seq_length=40, do_lower_case=True)
    amend(folder / "config_sentence_transformers.json", default_prompt_name="query")
    assert_same_vectors(folder)
    st.SentenceTransformer(str(folder), device="cpu", truncate_dim=None).save(str(tmp_path / "new"))
    assert_same_vectors(tmp_path / "new")


def test_a_bare_checkpoint_is_pooled_by_its_mean(tmp_path):
    (write_embedder(tmp_path) / "modules.json").unlink()
    (tmp_path / "sentence_bert_config.json").unlink()
    assert_same_vectors(tmp_path)


def test_qwen3_embedding_as_it_is_published(tmp_path):
    """With a chat template that it does not use, and tensors that have no prefix."""
    folder = write_embedder(tmp_path, "qwen3", modules=[pooling("lasttoken"), ("Normalize", None)])
    (folder / "sentence_bert_config.json").unlink()
    amend(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    renamed = {name.removeprefix("model."): values for name, values in tensors.items()}
    safetensors.numpy.save_file(renamed, path, {"format": "pt"})
    assert_same_vectors(folder, prompt="query")


def test_a_cross_encoder_as_it_is_saved_today(tmp_path):
    st.CrossEncoder(str(write_reranker(tmp_path / "old")), device="cpu").save(str(tmp_path / "new"))
    assert_same_scores(tmp_path / "new")


def test_a_cross_encoder_of_modules(tmp_path):
    transformer = base_modules.Transformer(str(write_embedder(tmp_path / "old")))
    scorer = modules.Dense(64, 1, module_output_name="scores")
    st.CrossEncoder(modules=[transformer, modules.Pooling(64, "cls"), scorer]).save(str(tmp_path / "new"))
    assert_same_scores(tmp_path / "new")


def test_a_language_model_that_answers_yes_or_no(tmp_path):
    """Qwen3-Reranker, as sentence-transformers saves it, and as it was first published."""
    first = write_checkpoint(tmp_path / "first", **FAMILIES["qwen3"], max_position_embeddings=700)
    tokenizer = json.loads((first / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for answer, letter in (("yes", "q"), ("no", "j")):  # These have rows in the suite's head.
        vocabulary[answer] = vocabulary.pop(letter)
    (first / "tokenizer.json").write_text(json.dumps(tokenizer))
    chat = "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | join }}"
    amend(first / "tokenizer_config.json", chat_template=chat)
    with infermux.load_reranker(first, backend="reference") as ours:
        scores = ours.rank(QUERY, TEXTS, truncate=True).scores
    amend(first / "tokenizer_config.json", chat_template=QWEN3_RERANKER, pad_token="<|endoftext|>")
    st.CrossEncoder(str(first), device="cpu").save(str(tmp_path / "saved"))
    assert_same_scores(tmp_path / "saved")
    with infermux.load_reranker(tmp_path / "saved", backend="reference") as ours:
        np.testing.assert_array_equal(ours.rank(QUERY, TEXTS, truncate=True).scores, scores)
