"""Models with recurrent layers, experts or shared keys, against transformers."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from test_against_transformers import IDS, assert_same, logprobs
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES

TOWERS = {
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 64,
    },
    "lfm2_vl": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
}
CHANGES = NEWER_FAMILIES | {
    "qwen3-moe, normalised and partly dense": NEWER_FAMILIES["qwen3-moe"]
    | {"norm_topk_prob": True, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 11},
    "lfm2 as published": NEWER_FAMILIES["lfm2"]
    | {"layer_types": None, "full_attn_idxs": [0], "block_ff_dim": 96},
    "granite4 with nothing but mamba": NEWER_FAMILIES["granite4-hybrid"]
    | {"layer_types": ["mamba"] * 2, "num_local_experts": 0, "mamba_n_groups": 1, "mamba_proj_bias": True},
}


def in_transformers(folder):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" not in config:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tower = TOWERS.get(config["model_type"].removesuffix("_moe"))
    config = transformers.AutoConfig.for_model(**config | {"vision_config": tower and dict(tower)})
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=torch.float32
    )


@pytest.mark.parametrize("name", CHANGES)
def test_logits(tmp_path, name):
    folder = write_checkpoint(tmp_path, **CHANGES[name])
    assert_same(folder, in_transformers(folder))


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_as_transformers_saves_them(tmp_path, name, original):
    folder = write_checkpoint(tmp_path, **NEWER_FAMILIES[name])
    model = in_transformers(folder)
    model.save_pretrained(folder / "saved", save_original_format=original)
    (folder / "tokenizer.json").rename(folder / "saved/tokenizer.json")
    assert_same(folder / "saved", model)


def test_experts_in_mxfp4(tmp_path):
    plain, packed = (write_checkpoint(tmp_path / name, **NEWER_FAMILIES["gpt-oss"]) for name in "ab")
    floats, rng = safetensors.numpy.load_file(plain / "model.safetensors"), np.random.default_rng(0)
    stored = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        stored[f"{name}_blocks"] = blocks = rng.integers(
            0, 256, (experts, outputs, inputs // 32, 16), np.uint8
        )
        stored[f"{name}_scales"] = scales = rng.integers(121, 125, blocks.shape[:-1], np.uint8)
        floats[name] = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales))).float().numpy()
    for folder, tensors in ((plain, floats), (packed, stored)):
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (packed / "config.json").write_text(json.dumps(config))
    assert_same(packed, in_transformers(plain))


def test_gemma4_may_hold_the_keys_of_layers_that_share(tmp_path):
    folder = write_checkpoint(tmp_path, **NEWER_FAMILIES["gemma4"])
    expected = logprobs(in_transformers(folder), input_ids=torch.tensor([IDS]))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.3.self_attn.k_proj.weight"] = tensors["model.layers.1.self_attn.k_proj.weight"] * 2
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with infermux.load(folder, backend="reference") as engine:
        np.testing.assert_allclose(engine.create_session().next_logprobs(IDS), expected, atol=1e-3)
