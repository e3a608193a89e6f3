"""The suite's model in other architectures: `write_checkpoint(folder, **FAMILIES[name])`."""

import numpy as np

#: Neither divides a common block size.
SLIDING_WINDOW, SHORT_CONTEXT = 11, 45


def _family(model_type, architecture, **changes):
    return {"model_type": model_type, "architectures": [architecture], **changes}


def _sighted(text, model_type="idefics3", architecture="Idefics3ForConditionalGeneration"):
    """`in_family` makes `outer` the config, and the rest its `text_config`."""
    return text | {"outer": _family(model_type, architecture)}


_LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_PHI3 = _family("phi3", "Phi3ForCausalLM", sliding_window=SLIDING_WINDOW, pad_token_id=None)
_PHI4 = _PHI3 | {
    "sliding_window": 3 * SLIDING_WINDOW,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": SHORT_CONTEXT,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.2, 2.0, 3.5, 6.0, 9.0, 14.0],
    },
}
_GEMMA3 = _family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    head_dim=32,
    num_key_value_heads=1,
    query_pre_attn_scalar=24,
    sliding_window=SLIDING_WINDOW,
    sliding_window_pattern=2,
    rope_local_base_freq=300.0,
    rope_scaling={"rope_type": "linear", "factor": 2.0},
    tie_word_embeddings=True,
)
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
_MINISTRAL3 = _family(
    "ministral3",
    "Ministral3ForCausalLM",
    head_dim=32,
    rope_parameters=_YARN
    | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
)
FAMILIES = {
    "llama3": {"rope_scaling": _LLAMA3_ROPE | {"original_max_position_embeddings": 64}},
    "mistral": _family("mistral", "MistralForCausalLM", sliding_window=SLIDING_WINDOW),
    "qwen2": _family(
        "qwen2",
        "Qwen2ForCausalLM",
        use_sliding_window=True,
        sliding_window=SLIDING_WINDOW,
        max_window_layers=1,
    ),
    "qwen3": _family("qwen3", "Qwen3ForCausalLM", head_dim=32),
    "phi3": _PHI3,
    "phi4": _PHI4,
    "gemma3": _GEMMA3,
    "gemma3-multimodal": _sighted(_GEMMA3, "gemma3", "Gemma3ForConditionalGeneration"),
    "smollm3": _family("smollm3", "SmolLM3ForCausalLM", no_rope_layer_interval=2, pad_token_id=None),
    "smolvlm": _sighted({}),
    "smolvlm-phi4": _sighted(_PHI4),
    "qwen3-yarn": _family("qwen3", "Qwen3ForCausalLM", head_dim=32, rope_scaling=_YARN),
    "granite3": _family("granite", "GraniteForCausalLM", attention_bias=True, mlp_bias=True, **_MULTIPLIERS),
    "granite4": _family(
        "granitemoehybrid",
        "GraniteMoeHybridForCausalLM",
        layer_types=["attention"] * 2,
        num_local_experts=0,
        shared_intermediate_size=128,
        position_embedding_type="rope",
        tie_word_embeddings=True,
        **_MULTIPLIERS,
    ),
    "ministral3": _MINISTRAL3,
    "ministral3-multimodal": _sighted(_MINISTRAL3, "mistral3", "Mistral3ForConditionalGeneration"),
}
#: Between them, these set every field of the basic operations.
COVERING = ("gemma3", "smolvlm-phi4")


def in_family(config, tensors, rng):
    """A Llama's config and tensors, as the checkpoints of `config`'s own family hold them."""
    config, kind = dict(config), config["model_type"]
    for index in range(config["num_hidden_layers"]):
        attention, mlp = f"model.layers.{index}.self_attn.", f"model.layers.{index}.mlp."
        if kind == "qwen2":
            for name in (f"{attention}{part}_proj" for part in "qkv"):
                tensors[f"{name}.bias"] = rng.normal(0, 0.3, len(tensors[f"{name}.weight"]))
        if kind in ("qwen3", "gemma3_text"):
            for part in "qk":
                tensors[f"{attention}{part}_norm.weight"] = rng.uniform(0.7, 1.7, config["head_dim"])
        if kind == "gemma3_text":
            for part in ("pre", "post"):
                name = f"model.layers.{index}.{part}_feedforward_layernorm.weight"
                tensors[name] = rng.uniform(0.8, 1.2, config["hidden_size"])
        if kind == "phi3":
            for block, name, parts in ((attention, "qkv", "qkv"), (mlp, "gate_up", ("gate", "up"))):
                matrices = [tensors.pop(f"{block}{part}_proj.weight") for part in parts]
                tensors[f"{block}{name}_proj.weight"] = np.concatenate(matrices)
        if kind == "granitemoehybrid":
            gate, up, down = (tensors.pop(f"{mlp}{part}_proj.weight") for part in ("gate", "up", "down"))
            tensors[f"model.layers.{index}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
            tensors[f"model.layers.{index}.shared_mlp.output_linear.weight"] = down
    if kind.startswith("granite"):
        tensors["model.embed_tokens.weight"] /= config["embedding_multiplier"]
    if kind == "gemma3_text":
        del config["hidden_act"]
        tensors |= {name: weight - 1 for name, weight in tensors.items() if name.endswith("norm.weight")}
        tensors["model.embed_tokens.weight"] /= config["hidden_size"] ** 0.5
    if outer := config.pop("outer", None):
        config = outer | {"tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
        if outer["model_type"] in ("gemma3", "mistral3"):
            tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
        else:
            tensors = {name.replace("model.", "model.text_model."): t for name, t in tensors.items()}
    return config, {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
