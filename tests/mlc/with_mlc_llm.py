"""Needs mlc-llm, and the PyTorch that its converter reads weights with, so it runs only when it is named."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import infermux

REFERENCE = json.loads((Path(__file__).parents[1] / "data/smollm2-135m-instruct.json").read_bytes())


def export(quantization, folder):
    source = snapshot_download(REFERENCE["model"], allow_patterns=["*.json", "model.safetensors"])
    for command in (["convert_weight", "--device", "cpu"], ["gen_config", "--conv-template", "chatml"]):
        arguments = [source, "--quantization", quantization, "--output", folder]
        subprocess.run([sys.executable, "-m", "mlc_llm", *command, *arguments], check=True)
    return folder


def chat(engine, messages):
    session = engine.create_session(temperature=0)
    for message in messages:
        session.add_message(message["role"], message["content"])
    return session


def test_q0f32_gives_the_tokens_of_transformers(load, tmp_path):
    with load(export("q0f32", tmp_path)) as engine:
        assert engine.info.weights == "float32"
        for case in REFERENCE["cases"]:
            session = chat(engine, case["messages"])
            assert list(session.predict(max_new_tokens=32).token_ids) == case["output_ids"]
        case = REFERENCE["cases"][0]
        batch = chat(engine, case["messages"]).predict(max_new_tokens=32, num_responses=3)
        assert [list(candidate.token_ids) for candidate in batch.candidates] == [case["output_ids"]] * 3
        rows = engine.create_session().next_logprobs(case["prompt_ids"] + case["output_ids"][:-1])
        assert rows.argmax(axis=-1)[len(case["prompt_ids"]) - 1 :].tolist() == case["output_ids"]


def test_q4f32_1_answers_rightly_through_its_own_conversation_template(load, edit_json, tmp_path):
    folder = export("q4f32_1", tmp_path)
    edit_json(folder / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    with load(folder) as engine:
        assert engine.info.weights == "int4"
        response = chat(engine, REFERENCE["cases"][0]["messages"]).predict(max_new_tokens=16)
        assert "Paris" in response.text
    with pytest.raises(infermux.UnsupportedFeatureError, match="holds int4 weights"):
        load(folder, weights="int8")
