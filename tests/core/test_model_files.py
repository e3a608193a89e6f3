import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux.models.layout import choose_model, find_models, side_files, weight_files


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def reply(model, **settings):
    with infermux.load(model, **{"backend": "reference"} | settings) as engine:
        session = engine.create_session(seed=0)
        session.add_message("user", "Hello world")
        return session.predict(max_new_tokens=12).text


def test_which_model_of_a_repository_is_taken():
    files = {"config.json", "tokenizer.json", "model.safetensors", "onnx/model.onnx", "onnx/model.onnx_data"}
    files |= {"onnx/model_q4.onnx", "ov/openvino_model.xml", "ov/openvino_model.bin", "ov/config.json"}
    files |= {"ov/openvino_tokenizer.xml", "ov/openvino_tokenizer.bin"}

    def chosen(variant):
        model = choose_model(find_models(files, variant), ["onnx", "openvino", "safetensors"], "repo")
        return side_files(model, files) + weight_files(model, files)

    assert chosen(None) == ["config.json", "tokenizer.json", "model.safetensors"]
    assert chosen("onnx/model.onnx") == [
        "config.json",
        "tokenizer.json",
        "onnx/model.onnx_data",
        "onnx/model.onnx",
    ]
    assert chosen("ov") == [
        "ov/config.json",
        "tokenizer.json",
        "ov/openvino_model.bin",
        "ov/openvino_model.xml",
    ]
    with pytest.raises(infermux.ModelError, match=r"onnx/model\.onnx, onnx/model_q4\.onnx"):
        chosen("onnx")


def test_a_file_shards_and_a_byte_order_mark_load_alike(checkpoint, model):
    expected = reply(checkpoint)
    assert reply(checkpoint / "model.safetensors") == expected
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({n: t for n, t in tensors.items() if shards[n] == shard}, model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for path in model.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert reply(model) == expected


def test_an_edited_checkpoint_is_converted_again(model):
    before = reply(model, backend="onnxruntime")
    edit(model / "config.json", rope_theta=10)
    assert reply(model, backend="onnxruntime") != before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel.*optimum-cli export onnx",
        ),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, r"gate_proj.*\[128, 64\].*\[100, 64\]"),
        ({"num_attention_heads": None}, "malformed"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(model, changes, words):
    edit(model / "config.json", **changes)
    with pytest.raises(infermux.ModelError, match=words):
        infermux.load(model, backend="onnxruntime")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty"])
def test_a_missing_or_empty_file_is_named(model, name, damage):
    (model / name).unlink() if damage == "missing" else (model / name).write_text("")
    with pytest.raises(infermux.ModelError, match=name):
        reply(model)


def test_weights_that_are_not_numbers_are_refused(model):
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["lm_head.weight"][3, 3] = np.nan
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    with pytest.raises(infermux.ModelError, match=r"lm_head\.weight.*NaN"):
        infermux.load(model, backend="onnxruntime")


def test_sampling_defaults_come_from_the_generation_config(model):
    greedy = reply(model)
    edit(model / "generation_config.json", temperature=9)
    assert reply(model) == greedy
    edit(model / "generation_config.json", do_sample=True)
    assert reply(model) != greedy
    assert reply(model, session={"temperature": 0}) == greedy


def test_progress_is_reported_and_its_exception_comes_back_unchanged(model):
    with pytest.raises(ZeroDivisionError):
        infermux.load(model, backend="onnxruntime", on_progress=lambda *_: 1 / 0)
    events = []
    infermux.load(model, backend="onnxruntime", on_progress=lambda *event: events.append(event)).close()
    assert events == sorted(events)
    assert events[-1] == ("convert", 21, 21)


def test_oversized_input_is_refused_without_tokenizing(checkpoint):
    with infermux.load(checkpoint, backend="reference") as engine:
        engine.tokenizer.encode = None
        with pytest.raises(infermux.ContextOverflowError):
            engine.create_session().add_message("user", "b" * 50_000_000)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"model_type": "granitemoehybrid", "hidden_act": "mish"}, "Choose another model"),
        ({"model_type": "rwkv7"}, "install a plugin"),
        ({"quantization_config": {"bits": 4}}, "that it was quantised from"),
        ({"model_type": "bert", "architectures": ["BertModel"]}, "load_embedder"),
    ],
)
def test_an_export_is_advised_only_where_it_works(model, backend, changes, advice):
    edit(model / "config.json", **changes)
    with pytest.raises(infermux.ModelError, match=advice) as refusal:
        infermux.load(model, backend=backend)
    assert "optimum-cli" not in str(refusal.value)
