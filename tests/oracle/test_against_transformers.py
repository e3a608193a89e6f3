"""transformers is the oracle of the `reference` backend, which is the oracle of the rest."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import infermux
from infermux.plugin import CacheSpec, Embeddings, Step
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES, SHORT_CONTEXT, SLIDING_WINDOW
from infermux_conformance.probes import Driver

IDS = np.random.default_rng(0).integers(70, 90, 100).tolist()
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 32, "patch_size": 8}
WINDOWED = {"use_sliding_window": True, "sliding_window": SLIDING_WINDOW}
CHANGES = FAMILIES | {
    "llama": {},
    "small tied heads": {"head_dim": 8, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "rope_parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral without a window": FAMILIES["mistral"] | {"sliding_window": None},
    "qwen2 with its window off": FAMILIES["qwen2"] | {"use_sliding_window": False},
    "qwen3 with layer_types": FAMILIES["qwen3"]
    | WINDOWED
    | {"attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3 with a window": FAMILIES["smollm3"] | WINDOWED | {"no_rope_layers": [0, 1]},
    "phi3 with su": FAMILIES["phi4"] | {"rope_scaling": FAMILIES["phi4"]["rope_scaling"] | {"type": "su"}},
    "gemma3 with a large epsilon": FAMILIES["gemma3"] | {"rms_norm_eps": 0.3},
    "smolvlm2": FAMILIES["smolvlm"] | {"outer": {"model_type": "smolvlm"}},
}


def in_transformers(folder):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" not in config:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = transformers.AutoConfig.for_model(**config, vision_config=dict(TOWER), pad_token_id=0)
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, config=config, dtype=torch.float32
    )


def logprobs(model, **inputs):
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_same(folder, model, settings=None, **options):
    """On both sides of the length where LongRoPE changes its frequencies."""
    with infermux.load(folder, backend="reference", **settings or {}) as engine:
        for ids in (IDS[:SHORT_CONTEXT], IDS[: SHORT_CONTEXT + 1], IDS):
            actual = engine.create_session(**options).next_logprobs(ids)
            np.testing.assert_allclose(
                actual, logprobs(model, input_ids=torch.tensor([ids])), atol=1e-3, rtol=0
            )


@pytest.mark.parametrize("name", CHANGES)
def test_logits(tmp_path, name):
    folder = write_checkpoint(tmp_path, **CHANGES[name])
    assert_same(folder, in_transformers(folder))


@pytest.mark.parametrize("name", [name for name in FAMILIES if "outer" not in FAMILIES[name]])
def test_shards_in_bfloat16_as_transformers_saves_them(tmp_path, name):
    folder = write_checkpoint(tmp_path, **FAMILIES[name])
    model = in_transformers(folder).to(torch.bfloat16)
    model.save_pretrained(folder / "saved", max_shard_size="50KB")
    (folder / "tokenizer.json").rename(folder / "saved/tokenizer.json")
    assert (folder / "saved/model.safetensors.index.json").exists()
    assert_same(folder / "saved", in_transformers(folder / "saved"))


def test_replaced_rows(tmp_path):
    folder = write_checkpoint(tmp_path, **FAMILIES["smolvlm"])
    model, positions = in_transformers(folder), [0, 5, 6, 99]
    rows = np.random.default_rng(0).normal(0, 1, (len(positions), 64)).astype(np.float32)
    inputs = model.get_input_embeddings()(torch.tensor([IDS])).detach()
    inputs[0, positions] = torch.from_numpy(rows)
    with infermux.load(folder, backend="reference") as engine:
        decoder, embeddings = Driver(engine).decoder, Embeddings(positions=positions, rows=rows)
        cache = decoder.new_cache(CacheSpec(max_tokens=len(IDS)))
        (logits,) = decoder.forward(
            [Step(cache=cache, tokens=IDS, logit_rows=len(IDS), embeddings=embeddings)]
        )
    actual = torch.from_numpy(logits).log_softmax(-1)
    np.testing.assert_allclose(actual, logprobs(model, inputs_embeds=inputs), atol=1e-3, rtol=0)


def with_adapter(tmp_path, family, **options):
    folder = write_checkpoint(tmp_path / "model", **CHANGES[family])
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    peft.get_peft_model(in_transformers(folder), config).save_pretrained(tmp_path / "adapter")
    return folder, peft.PeftModel.from_pretrained(in_transformers(folder), tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((name, {}) for name in FAMILIES if "outer" not in FAMILIES[name]),
        ("smolvlm", {"target_modules": r".*text_model.*\.(k|up)_proj"}),
        ("gemma3-multimodal", {"target_modules": r".*language_model.*\.(q|v)_proj"}),
        ("llama", {"target_modules": None}),
        ("llama", {"use_rslora": True, "lora_alpha": 3, "lora_dropout": 0.5}),
        ("llama", {"rank_pattern": {"k_proj": 2, r"1\.mlp\.up_proj": 8}, "use_rslora": True}),
        ("llama", {"alpha_pattern": {"^model.layers.0.self_attn.v_proj": 1, "down_proj": 20}}),
        ("llama", {"target_modules": ["v_proj", "mlp.up_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["v_proj", "q_proj"], "exclude_modules": ["0.self_attn.q_proj"]}),
    ],
)
def test_lora(tmp_path, family, options):
    folder, model = with_adapter(tmp_path, family, **options)
    assert_same(folder, model, {"supported_lora_ranks": [2, 4, 8]}, lora_path=tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True, "init_lora_weights": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"trainable_token_indices": [70]},
        {"layer_replication": [(0, 2), (1, 2)]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_what_else_peft_can_write_is_refused_by_its_key(tmp_path, options):
    folder, _ = with_adapter(tmp_path, "biases", **options)
    with (
        infermux.load(folder, backend="reference", supported_lora_ranks=[4]) as engine,
        pytest.raises(infermux.UnsupportedFeatureError, match=rf"\b{next(iter(options))} (=|may)"),
    ):
        engine.create_session(lora_path=tmp_path / "adapter")


def test_text_streamer_under_generate(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    pieces, inputs = [], tokenizer("Hello world", return_tensors="pt")
    streamer = infermux.TextStreamer(tokenizer, callback_function=pieces.append)
    output = model.generate(**inputs, max_new_tokens=20, streamer=streamer)
    assert pieces[0] == "Hello world"
    assert "".join(pieces) == tokenizer.decode(output[0], skip_special_tokens=True)
