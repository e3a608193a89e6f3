"""Which folders load, and what the others are told."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import infermux
from infermux.loading.config import read_config
from infermux.loading.pipelines import load_pipeline
from infermux.loading.registry import Registry
from infermux.plugin import EncoderFamily, EncoderModel, hookimpl
from infermux_conformance.encoder_checkpoint import write_embedder, write_reranker

TEXTS = ["Hello world", "the winter stone"]
POOLING = ("Pooling", {})


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def vectors_of(folder):
    with infermux.load_embedder(folder, backend="reference") as loaded:
        return loaded.embed(TEXTS).vectors


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ([POOLING, ("WordWeights", {})], "module WordWeights, which is not supported"),
        ([("Normalize", None)], "A Pooling must follow"),
        ([("Pooling", {"pooling_mode": "median"})], "pooling mode 'median'"),
        ([POOLING, ("Dense", {"in_features": 32, "out_features": 8})], "linear.weight"),
        (
            [POOLING, ("Dense", {"in_features": 64, "out_features": 8, "activation_function": "my.Own"})],
            "activation function my.Own",
        ),
    ],
)
def test_a_module_that_is_not_handled_is_refused_by_name(tmp_path, modules, words):
    with pytest.raises(infermux.ModelError, match=words):
        vectors_of(write_embedder(tmp_path, modules=modules))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("config.json", {"model_type": "albert"}, "'albert'.*bert, camembert.*ONNX"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "maximum length"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "absent"),
    ],
)
def test_a_config_that_cannot_be_followed(tmp_path, name, changes, words):
    amend(write_embedder(tmp_path) / name, **changes)
    with pytest.raises(infermux.ModelError, match=words):
        vectors_of(tmp_path)


def test_modules_stay_within_the_folder(tmp_path):
    path = write_embedder(tmp_path) / "modules.json"
    path.write_text(path.read_text().replace("1_Pooling", "../other"))
    with pytest.raises(infermux.ModelError, match="outside"):
        vectors_of(tmp_path)


def test_each_loader_names_the_right_one(embedder_folder, reranker_folder, checkpoint, tmp_path):
    for load, folder, words in (
        (infermux.load, embedder_folder, "load_embedder"),
        (infermux.load_reranker, embedder_folder, "load_embedder"),
        (infermux.load_embedder, reranker_folder, "load_reranker"),
        (infermux.load_embedder, checkpoint, "infermux run"),
        (infermux.load_reranker, write_reranker(tmp_path, id2label={"0": "a", "1": "b"}), "2 labels"),
    ):
        with pytest.raises(infermux.ModelError, match=words):
            load(folder, backend="reference")


def test_the_layout_and_the_names_of_early_releases(tmp_path, embedder):
    """The network is in a folder of its own, and came from TensorFlow. Windows has saved the lists."""
    network = write_embedder(tmp_path / "0_Transformer")
    tensors = safetensors.numpy.load_file(network / "model.safetensors")
    renamed = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in tensors.items()
    }
    safetensors.numpy.save_file(renamed, network / "model.safetensors")
    for name in ("modules.json", "1_Pooling"):
        shutil.move(network / name, tmp_path)
    listing = (tmp_path / "modules.json").read_text().replace('"path": ""', '"path": "0_Transformer"')
    (tmp_path / "modules.json").write_text(listing, encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(vectors_of(tmp_path), embedder.embed(TEXTS).vectors)


def test_a_config_file_has_a_table_for_each(tmp_path, embedder_folder):
    config = tmp_path / "own.toml"
    config.write_text(f"[embedder]\nmodel = '{embedder_folder}'\nbackend = 'reference'\n")
    with infermux.load_embedder(config=config) as loaded:
        assert (loaded.model, loaded.backend, loaded.size) == (str(embedder_folder), "reference", 64)


class BagOfWords:
    @staticmethod
    def build(config, net):
        x = net.embedding("words", config.count("vocab_size"), config.count("hidden_size"))
        return EncoderModel(states=x, max_positions=512)

    @hookimpl
    def infermux_families(self):
        return [EncoderFamily(model_types=("bag",), build=self.build)]


def test_a_plugin_adds_a_family(tmp_path):
    registry = Registry.installed(bag=BagOfWords)
    folder = write_embedder(
        tmp_path, "bag", modules=[("Pooling", {"pooling_mode": "cls"})], catalog=registry.catalog
    )
    config = read_config(None, {"embedder": {"model": folder, "backend": "reference"}}).for_pipeline(
        "embedder"
    )
    first = json.loads((folder / "config.json").read_text())["cls_token_id"]
    with load_pipeline(config, registry, infermux.Embedder) as loaded:
        expected = safetensors.numpy.load_file(folder / "model.safetensors")["words.weight"][first]
        np.testing.assert_array_equal(loaded.embed("Hello").vectors[0], expected)
