"""SmolLM2-135M, quantised by llama.cpp. Its Q4_K_M holds four types of blocks."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import infermux
from infermux.cli.measuring.accuracy import mean_divergence
from infermux_llamacpp.writing import quantize, write_gguf


@pytest.fixture(scope="module")
def original():
    patterns = ["*.json", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns))


@pytest.fixture(scope="module")
def file(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    whole = write_gguf(original, folder / "F16.gguf", "F16", pre_tokenizer="smollm")
    return quantize(whole, folder / "Q4_K_M.gguf", "Q4_K_M")


@pytest.fixture(scope="module")
def prose(original, file, pytestconfig):
    """Its first tokens, with their log-probabilities by the file's weights in float32."""
    text = (pytestconfig.rootpath / "tests/data/prose.txt").read_text(encoding="utf-8")
    with infermux.load(file, backend="reference") as engine:
        ids = engine.tokenizer.encode(text)
        assert ids == Tokenizer.from_file(str(original / "tokenizer.json")).encode(text).ids
        return ids[:128], engine.create_session().next_logprobs(ids[:128])


@pytest.mark.parametrize("backend", ["llamacpp", "mlc", "onnxruntime", "openvino"])
def test_it_runs_from_the_lone_file(file, prose, backend):
    ids, exact = prose
    with infermux.load(file, backend=backend, device="cpu") as engine:
        assert mean_divergence(exact, engine.create_session().next_logprobs(ids)) < 0.01
        session = engine.create_session()
        session.add_message("user", "What is the capital of France?")
        assert "Paris" in session.predict(max_new_tokens=12).text
