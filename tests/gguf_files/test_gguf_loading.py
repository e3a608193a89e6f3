"""A GGUF file is found, and all of its model comes from it."""

import json
import shutil

import numpy as np
import pytest

import infermux
from infermux_conformance.adapters import write_adapter
from infermux_llamacpp.writing import write_gguf


def reply(model, **settings):
    with infermux.load(model, **{"backend": "reference"} | settings) as engine:
        session = engine.create_session()
        session.add_query_chunk("[other end]")
        return session.predict().text


def edited(file, folder, old, new):
    assert len(old) == len(new)
    (path := folder / "edited.gguf").write_bytes(file.read_bytes().replace(old, new))
    return path


def test_it_is_its_checkpoint(checkpoint, gguf_file):
    responses = []
    for model in (checkpoint, gguf_file):
        with infermux.load(model, backend="reference") as engine:
            session = engine.create_session()
            session.add_message("user", "Hello world, สวัสดี")
            responses.append(session.predict(max_new_tokens=12, logprobs=2))
    assert responses[0].logprobs == responses[1].logprobs


def test_a_blob_is_known_by_its_first_bytes(gguf_file, tmp_path):
    assert reply(shutil.copy(gguf_file, tmp_path / f"sha256-{'a' * 64}")) == "bye"


def test_files_beside_it_are_not_read(gguf_file, tmp_path):
    for name in ("config.json", "tokenizer.json", "chat_template.jinja", "mmproj-F16.gguf"):
        (tmp_path / name).write_text("of another model")
    assert reply(shutil.copy(gguf_file, tmp_path)) == reply(tmp_path) == "bye"


def test_a_folder_of_several_lists_them(gguf_file, tmp_path):
    shutil.copy(gguf_file, tmp_path / "tiny-F16.gguf")
    (tmp_path / "tiny-BF16.gguf").touch()
    with pytest.raises(infermux.ModelError, match=r"tiny-BF16\.gguf, tiny-F16\.gguf"):
        reply(tmp_path)
    assert reply(tmp_path, variant="f16") == reply(tmp_path, variant="tiny-F16.gguf") == "bye"


def test_split_files(checkpoint, tmp_path):
    write_gguf(checkpoint, tmp_path / "tiny.gguf", tensors_a_part=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert reply(first) == reply(third) == reply(tmp_path) == "bye"
    second.unlink()
    with pytest.raises(infermux.ModelError, match=f"{second.name} is missing"):
        reply(first)
    with pytest.raises(infermux.ModelError, match="must keep their names"):
        reply(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(infermux.ModelError, match=f"{first.name} is missing"):
        reply(third)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"llama", b"alien", "its architecture is 'alien'"),
        (b"gpt-2", b"novel", "its pre-tokenizer is 'novel'"),
        (b"blk.1.ffn_up.", b"blk.1.ffn_xx.", "blk.1.ffn_xx.weight"),
    ],
)
def test_what_is_not_converted_is_left_to_llama_cpp(gguf_file, old, new, cause, tmp_path):
    with pytest.raises(infermux.ModelError, match=rf"{cause}.*infermux\[llamacpp\]"):
        reply(edited(gguf_file, tmp_path, old, new))


def test_a_pre_tokenizer_is_never_guessed(gguf_file, tmp_path):
    with pytest.raises(infermux.ModelError, match="does not name its pre-tokenizer"):
        reply(edited(gguf_file, tmp_path, b"tokenizer.ggml.pre", b"tokenizer.ggml.xxx"), backend="auto")


def test_it_takes_an_adapter(checkpoint, gguf_file, tmp_path):
    adapter, found = write_adapter(tmp_path / "adapter", checkpoint), []
    for model, path in ((checkpoint, adapter), (gguf_file, adapter), (gguf_file, None)):
        with infermux.load(model, backend="reference", supported_lora_ranks=[4]) as engine:
            found.append(engine.create_session(lora_path=path).next_logprobs([70, 80, 90]))
    assert np.array_equal(found[0], found[1])
    assert not np.allclose(found[1], found[2])


def test_it_is_converted_listed_and_removed(gguf_file, cli, tmp_path):
    cache = {"INFERMUX_CACHE_DIR": tmp_path / "cache", "HF_HUB_CACHE": tmp_path / "hub"}
    cli("convert", "-m", gguf_file, "-b", "onnxruntime", "--output", "out", env=cache)
    assert reply(tmp_path / "out", backend="onnxruntime") == "bye"
    listed = json.loads(cli("list", "--json", env=cache).stdout)["models"]
    assert [model["model"] for model in listed] == [str(gguf_file)]
    cli("rm", gguf_file, env=cache)
    assert (list(tmp_path.glob("cache/converted/*/")), gguf_file.exists()) == ([], True)
