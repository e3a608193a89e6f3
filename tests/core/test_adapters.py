"""Reading PEFT folders. That the sums are peft's is tested in tests/oracle."""

import json
import shutil
from types import SimpleNamespace

import attrs
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from infermux import ModelError, UnsupportedFeatureError
from infermux.contract.backend import Catalog
from infermux.models.adapter import AdapterReader
from infermux.plugin import EngineSettings, ModelFiles
from infermux_conformance.adapters import write_adapter
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES

QKV = "+".join(f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkv")
V = "base_model.model.model.layers.1.self_attn.v_proj"


def reader(checkpoint, ranks=(2, 4), **changes):
    model = ModelFiles(
        name="base", format="safetensors", path=checkpoint, folders=(checkpoint,), fingerprint=""
    )
    settings = EngineSettings(supported_lora_ranks=ranks)
    return AdapterReader(
        SimpleNamespace(model=attrs.evolve(model, **changes), settings=settings, catalog=Catalog())
    )


@pytest.fixture
def folder(checkpoint, tmp_path):
    return write_adapter(tmp_path / "adapter", checkpoint, r=2, target_modules=["v_proj"])


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "adapter_model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


@pytest.mark.parametrize(
    ("changes", "scale"),
    [({}, 2), ({"use_rslora": True}, 8**0.5), ({"alpha_pattern": {r"1\..*v_proj": 1}}, 0.5)],
)
def test_a_module_is_scaled_and_padded_into_its_fused_matrix(checkpoint, folder, changes, scale):
    edit(folder, **changes)
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    matrices = reader(checkpoint).read(folder).matrices
    down, up = matrices[QKV]
    assert (len(matrices), down.shape, up.shape) == (8, (12, 64), (128, 12))
    expected = np.zeros((128, 64))
    expected[96:] = scale * tensors[f"{V}.lora_B.weight"] @ tensors[f"{V}.lora_A.weight"]
    np.testing.assert_allclose(up @ down, expected, atol=1e-6)


def test_the_same_contents_give_one_object(checkpoint, folder, tmp_path):
    adapters = reader(checkpoint)
    first = adapters.read(folder)
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit(folder, lora_alpha=1)
    assert adapters.read(folder).digest != first.digest
    assert adapters.read(str(copy)) is adapters.read(copy / "adapter_model.safetensors") is first


def test_bfloat16_and_a_config_saved_on_windows(checkpoint, folder):
    expected = reader(checkpoint).read(folder).matrices[QKV]
    edit_weights(folder, lambda tensors: {name: t.astype(ml_dtypes.bfloat16) for name, t in tensors.items()})
    path = folder / "adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    for actual, wanted in zip(reader(checkpoint).read(folder).matrices[QKV], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0.01)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"use_dora": True}, UnsupportedFeatureError, "use_dora = True"),
        ({"peft_type": "IA3"}, UnsupportedFeatureError, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, UnsupportedFeatureError, "init_lora_weights"),
        ({"alora_invocation_tokens": [7]}, UnsupportedFeatureError, "alora_invocation_tokens"),
        ({"use_a_later_method": True}, UnsupportedFeatureError, "use_a_later_method"),
        (
            {"rank_pattern": {"v_proj": 3}},
            UnsupportedFeatureError,
            r"rank 3.*supported_lora_ranks = \[2, 4\]",
        ),
        ({"r": 4}, ModelError, r"lora_A.*\[2, 64\].*adapter_config.json calls for floats \[4, 64\]"),
        ({"layers_to_transform": 0}, ModelError, r"layers\.1.*leave out"),
        ({"target_modules": "("}, ModelError, "adapter_config.json is malformed"),
        ({"lora_alpha": "4"}, ModelError, "lora_alpha"),
        ({"lora_alpha": float("nan")}, ModelError, "lora_alpha"),
        ({"r": 2.5}, ModelError, "2.5"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(checkpoint, folder, changes, error, words):
    edit(folder, **changes)
    with pytest.raises(error, match=words):
        reader(checkpoint).read(folder)


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 128}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, FAMILIES["phi3"]]
)
def test_an_adapter_for_another_model_is_refused(checkpoint, tmp_path, changes):
    folder = write_adapter(tmp_path / "adapter", write_checkpoint(tmp_path / "other", **changes))
    with pytest.raises(ModelError, match="adapter was made for other, and does not fit base"):
        reader(checkpoint).read(folder)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_missing_or_damaged_file_is_named(checkpoint, folder, name, damage):
    path = folder / name
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name):
        reader(checkpoint).read(folder)


def test_pickles_and_weights_that_are_not_numbers_are_refused(checkpoint, folder):
    edit_weights(folder, lambda tensors: {name: tensor * np.nan for name, tensor in tensors.items()})
    with pytest.raises(ModelError, match="NaN"):
        reader(checkpoint).read(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(ModelError, match="could hold code"):
        reader(checkpoint).read(folder)


def test_an_engine_that_takes_no_adapters_says_how_to_get_one(checkpoint, folder):
    with pytest.raises(UnsupportedFeatureError, match=r"supported_lora_ranks = \[2\]"):
        reader(checkpoint, ranks=()).read(folder)
    with pytest.raises(UnsupportedFeatureError, match="ready-made onnx"):
        reader(checkpoint, format="onnx")
