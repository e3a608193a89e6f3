"""The ways in which checkpoints store their weights, against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from test_against_transformers import assert_same, in_transformers

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES

_FLOAT_QUANTIZED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
#: The settings, the ending of the scales' names, and the weights that share one, where `None` is all.
FP8_FORMS = {
    "blocks that overhang": ({"quant_method": "fp8", "weight_block_size": [48, 48]}, "_scale_inv", (48, 48)),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale_inv", (None, None)),
    "rows": (_FLOAT_QUANTIZED, "_scale", (1, None)),
    "rows of fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, None)),
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path):
    folder = write_checkpoint(tmp_path)
    edit_config(folder, tie_word_embeddings=True)
    model = in_transformers(folder)
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert_same(folder, model)


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", ["gemma3-multimodal", "ministral3-multimodal"])
def test_multimodal_checkpoints_as_transformers_saves_them(tmp_path, name, original):
    folder = write_checkpoint(tmp_path, **FAMILIES[name])
    model = in_transformers(folder)
    model.save_pretrained(folder / "saved", save_original_format=original)
    (folder / "tokenizer.json").rename(folder / "saved/tokenizer.json")
    assert_same(folder / "saved", model)


def write_fp8(tmp_path, settings, ending, block):
    """A checkpoint in FP8, and one in float32 with the very same values."""
    packed, plain = (write_checkpoint(tmp_path / name) for name in ("packed", "plain"))
    floats = safetensors.numpy.load_file(plain / "model.safetensors")
    stored, rng = (
        {name: torch.from_numpy(values) for name, values in floats.items()},
        np.random.default_rng(0),
    )
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        shape = floats[name].shape
        height, width = (size or whole for size, whole in zip(block, shape, strict=True))
        scales = rng.uniform(0.01, 0.04, (-(-shape[0] // height), -(-shape[1] // width))).astype(np.float32)
        each = np.kron(scales, np.ones((height, width), np.float32))[: shape[0], : shape[1]]
        stored[name] = torch.from_numpy(floats[name] / each).to(torch.float8_e4m3fn)
        stored[name + ending] = torch.from_numpy(scales.reshape(()) if block == (None, None) else scales)
        stored[name.removesuffix("weight") + "input_scale"] = torch.ones(())
        floats[name] = stored[name].float().numpy() * each
    safetensors.torch.save_file(stored, packed / "model.safetensors")
    safetensors.numpy.save_file(floats, plain / "model.safetensors", {"format": "pt"})
    edit_config(packed, quantization_config=settings)
    return packed, plain


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_with_its_scales(tmp_path, form):
    packed, plain = write_fp8(tmp_path, *FP8_FORMS[form])
    assert_same(packed, in_transformers(plain))


def test_fp8_as_transformers_reads_it(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32], "dequantize": True}
    packed, _ = write_fp8(tmp_path, settings, "_scale_inv", (16, 32))
    assert_same(packed, in_transformers(packed))


def test_fp8_without_its_scales_is_refused(tmp_path):
    packed, _ = write_fp8(tmp_path, {"quant_method": "fp8"}, "_unknown", (1, None))
    with pytest.raises(infermux.ModelError, match="in FP8, but no scales"):
        infermux.load(packed, backend="reference")
