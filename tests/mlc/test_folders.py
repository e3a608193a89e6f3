"""MLC folders. Those that need mlc-llm itself are in `with_mlc_llm.py`."""

import json
import re
import shutil
import subprocess
import sys
from datetime import datetime

import ml_dtypes
import numpy as np
import pytest

import infermux
from infermux.plugin import ModelFiles
from infermux.text.template import ChatTemplate
from infermux_conformance.checkpoint import write_checkpoint
from infermux_mlc import backend
from infermux_mlc.devices import building
from infermux_mlc.format.conversation import read_assets
from infermux_mlc.format.folder import read_folder
from infermux_mlc.format.shards import read_index

INSTRUCT = {
    "system_template": "[INST] <<SYS>>{system_message}<</SYS>>",
    "system_message": "Be kind.",
    "system_prefix_token_ids": None,
    "add_role_after_system_message": False,
    "roles": {"user": "[INST]", "assistant": "[/INST]"},
    "seps": [" ", " </s>"],
    "role_content_sep": "_",
    "role_empty_sep": "=",
    "stop_str": ["<|endoftext|>", "not one token"],
    "stop_token_ids": [7],
}


@pytest.fixture
def foreign(folder, edit_json):
    """With the files and the config that mlc-llm writes."""
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    config = {"model_type": "llama", "quantization": "q4f16_1", "context_window_size": 300}
    config |= {"model_config": {"num_key_value_heads": 2, "head_dim": 16}, "conv_template": INSTRUCT}
    (folder / "mlc-chat-config.json").write_text(json.dumps(config))
    return folder


def assets_of(folder):
    files = ModelFiles(name="model", format="mlc", path=folder, folders=(folder,), fingerprint="")
    return read_assets(files, read_folder(folder))


def test_a_converted_folder_loads_alone_and_holds_no_code(load, checkpoint, settings, reply, tmp_path):
    flags = [
        "-b",
        "mlc",
        "--device",
        "cpu",
        "--cache-dir",
        tmp_path / "elsewhere",
        "--output",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, "-m", "infermux", "convert", "-m", checkpoint, *flags], check=True)
    shutil.rmtree(tmp_path / "elsewhere")
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".json", ".bin"}
    assert reply(load(tmp_path / "out", backend="auto")) == reply(load(checkpoint))


def test_the_older_name_of_the_index(load, checkpoint, folder, reply):
    (folder / "tensor-cache.json").rename(folder / "ndarray-cache.json")
    assert reply(load(folder)) == reply(load(checkpoint))


def test_a_library_in_the_folder_is_not_loaded_unasked(load, foreign, library, monkeypatch):
    shutil.copy(library, foreign)
    monkeypatch.setattr(building, "find_spec", lambda name: None)
    with pytest.raises(
        infermux.BackendUnavailableError, match=r"model_lib.*pip install --pre -f https://mlc"
    ):
        load(foreign)


def test_model_lib_is_refused_in_a_config_that_was_only_found(folder, library, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("INFERMUX_CONFIG", raising=False)
    (folder / "infermux.toml").write_text(f"[backends.mlc]\nmodel_lib = '{library}'")
    with pytest.raises(infermux.ConfigError, match="loads native code"):
        infermux.load(folder)


def test_models_of_one_shape_share_a_library(load, checkpoint, reply, tmp_path):
    first = reply(load(checkpoint))
    stages, tuned = set(), write_checkpoint(tmp_path, seed=1, rope_theta=500.0)
    other = load(tuned, on_progress=lambda stage, *_: stages.add(stage))
    assert reply(other) != first
    assert stages == {"convert"}


def test_compiling_reports_progress_and_can_be_abandoned(load, folder, tmp_path):
    seen = []

    def on_progress(*report):
        seen.append(report)
        if len(seen) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(folder, cache_dir=tmp_path / "cache", on_progress=on_progress)
    assert seen == [("compile", 0, 4), ("compile", 1, 4)]
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_the_hub_is_asked_for_the_index_and_shards_and_no_code():
    wanted = ["a/ndarray-cache.json", "a/params_shard_0.bin", "a/params_shard_1.bin"]
    others = ["a/mlc-chat-config.json", "a/model.so", "a/ndarray-cache-b16.json", "b/params_shard_0.bin"]
    assert backend.MLCBackend().select_files("a/mlc-chat-config.json", wanted + others) == wanted
    assert backend.MLCBackend().select_files("a/model.safetensors", wanted + others) == []


@pytest.mark.parametrize(("found", "note"), [(None, "was not found.*pip install"), (object(), "was found")])
def test_the_notes_say_whether_mlc_llm_is_there(monkeypatch, found, note):
    monkeypatch.setattr(backend, "find_spec", lambda name: found)
    assert re.match(f"mlc-llm {note}", backend.MLCBackend().notes()[0])


def test_only_float32_records_are_narrowed(tmp_path):
    floats, words = np.array([1.5, -2], ml_dtypes.bfloat16), np.array([7, 2**31], np.uint32)
    (tmp_path / "shard").write_bytes(floats.tobytes() + words.tobytes())
    common = {"shape": [2], "format": "f32-to-bf16"}
    records = [
        {"name": "floats", "dtype": "float32", "nbytes": 4, "byteOffset": 0, **common},
        {"name": "words", "dtype": "uint32", "nbytes": 8, "byteOffset": 4, **common},
    ]
    index = {"records": [{"dataPath": "shard", "nbytes": 12, "records": records}]}
    (tmp_path / "tensor-cache.json").write_text(json.dumps(index))
    values = {name: record.read().tolist() for name, record in read_index(tmp_path).items()}
    assert values == {"floats": [1.5, -2], "words": [7, 2**31]}


def test_what_a_foreign_folder_says(foreign):
    folder, assets = read_folder(foreign), assets_of(foreign)
    assert (folder.weights, folder.dtype, folder.layers, folder.layer_bytes_per_token) == (
        "int4",
        "float16",
        2,
        128,
    )
    assert assets.window == 300
    assert set(assets.tokenizer.eos_ids) == {7, *assets.tokenizer.encode("<|endoftext|><|im_end|>")}
    assert "<|im_start|>" in assets.chat_template  # The tokenizer's own comes first.


@pytest.mark.parametrize(
    ("turns", "prompt"),
    [
        ({"user": "Hi"}, "Be kind.<</SYS>>Hi [/INST]="),
        ({"system": "No.", "user": "Hi", "assistant": "Ho"}, "No.<</SYS>>Hi [/INST]_Ho </s>[/INST]="),
        ({"assistant": "Ho", "user": "Hi"}, "Be kind.<</SYS>>Ho </s>[INST]_Hi [/INST]="),
    ],
)
def test_the_conversation_template_stands_in_for_a_chat_template(foreign, edit_json, turns, prompt):
    begin = assets_of(foreign).tokenizer.bos_id
    edit_json(foreign / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    edit_json(
        foreign / "mlc-chat-config.json", lambda c: c["conv_template"].update(system_prefix_token_ids=[begin])
    )
    assets = assets_of(foreign)
    template = ChatTemplate(assets.chat_template, assets.template_variables, datetime.now())
    messages = [infermux.Message(role=role, content=content) for role, content in turns.items()]
    assert template.render(messages, add_generation_prompt=True) == f"<|im_start|>[INST] <<SYS>>{prompt}"
