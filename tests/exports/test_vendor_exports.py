"""The folders that `export.py` made load as they are."""

import json
import os
from pathlib import Path

import pytest
from export import NEW_TOKENS, RECORD

import infermux

EXPORTS = Path(os.environ["VENDOR_EXPORTS"])
STATEFUL = {"backends": {"openvino": {"attention": "stateful"}}}


@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        ("genai-fp32", "onnxruntime", {}),
        ("optimum-fp32", "onnxruntime", {}),
        ("optimum-gpt2", "onnxruntime", {}),
        ("intel-fp32", "openvino", {}),
        ("intel-fp32", "openvino", STATEFUL),
        ("intel-gpt2", "openvino", {}),
    ],
)
def test_the_vendors_own_tokens(name, backend, settings):
    folder = EXPORTS / name
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    with infermux.load(folder, sequence_batch_size=16, **settings) as engine:
        assert (engine.info.backend, engine.info.weights) == (backend, "float32")
        for prompt, expected in json.loads((folder / RECORD).read_bytes()):
            session = engine.create_session(temperature=0)
            session.add_tokens(prompt)
            assert session.predict(max_new_tokens=NEW_TOKENS).token_ids == expected
        clone = session.clone()
        clone.rewind(len(prompt) + 3)
        assert clone.predict(max_new_tokens=4).token_ids == expected[3:7]
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@pytest.mark.parametrize("name", ["genai-int8", "intel-int8"])
def test_int8_chats_and_refuses_other_weights(name):
    with infermux.load(EXPORTS / name) as engine:
        session = engine.create_session()
        session.add_message("user", "What is the capital of France?")
        response = session.predict(max_new_tokens=NEW_TOKENS)
        (_, expected), *_ = json.loads((EXPORTS / name / RECORD).read_bytes())
        assert (engine.info.weights, engine.info.max_num_tokens) == ("int8", 8192)
        assert "Paris" in response.text
        assert (
            response.token_ids[:7] == expected[:7]
        )  # That sentence. A near-tie follows, which int8 may swap.
    with pytest.raises(infermux.UnsupportedFeatureError, match="holds int8"):
        infermux.load(EXPORTS / name, weights="float32")


def test_a_model_without_a_template_says_how_to_use_it():
    with infermux.load(EXPORTS / "optimum-gpt2") as engine:
        assert engine.info.max_num_tokens == 1024
        with pytest.raises(infermux.UnsupportedFeatureError, match="add_query_chunk"):
            engine.create_session().add_message("user", "Hello")
