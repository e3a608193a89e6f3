"""The suite's model with recurrent layers, experts or shared keys: changes for `write_checkpoint`."""

from infermux.contract.backend import Catalog
from infermux_conformance.seeded_tensors import seeded_tensors

_WINDOW = 11
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": _WINDOW,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 512,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_GEMMA4_LARGE = _GEMMA4 | {
    "layer_types": [_SLIDING, _FULL],
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_LFM2 = {
    "model_type": "lfm2",
    "layer_types": ["conv", _FULL],
    "block_multiple_of": 32,
    "conv_bias": True,
    "tie_word_embeddings": True,
}
_LFM3 = {
    "model_type": "lfm3",
    "layer_types": ["conv", _SLIDING, _FULL],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "sliding_window": _WINDOW,
    "pad_token_id": None,
}


def _multimodal(text, model_type):
    return text | {"outer": {"model_type": model_type}}


NEWER_FAMILIES = {
    "qwen3.5": _QWEN3_5,
    "qwen3.5-multimodal": _multimodal(_QWEN3_5, "qwen3_5"),
    "qwen3-moe": _EXPERTS | {"model_type": "qwen3_moe", "head_dim": 32},
    "qwen3.5-moe": _QWEN3_5_MOE,
    "qwen3.5-moe-multimodal": _multimodal(_QWEN3_5_MOE, "qwen3_5_moe"),
    "gemma4": _GEMMA4,
    "gemma4-multimodal": _multimodal(_GEMMA4, "gemma4"),
    "gemma4-moe": _GEMMA4_LARGE | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
    "gemma4-unified": _GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
    "lfm2": _LFM2,
    "lfm2-multimodal": _multimodal(_LFM2, "lfm2_vl"),
    "lfm3": _LFM3,
    "granite4-hybrid": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.7,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 64,
        "sliding_window": _WINDOW,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 2.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32},
    },
}
_WRITERS = ("o_proj", "out_proj", "down_proj", "w2", "output_linear", "per_layer_projection")


def with_every_expert(changes):
    """Rounding tips the choice among random experts, and then no two runs agree. This leaves no choice."""
    count = changes.get("num_experts") or changes.get("num_local_experts")
    return changes | {key: count for key in ("num_experts_per_tok", "top_k_experts") if count}


def is_newer(config):
    kinds = {family["model_type"] for family in NEWER_FAMILIES.values()} - {"granitemoehybrid"}
    return config["model_type"] in kinds or "mamba_n_heads" in config


def in_newer_family(config, llama, rng, scripted):
    """Seeded layers between the embeddings and the head of `llama`. They write no `scripted` column."""
    config = {key: value for key, value in config.items() if key != "architectures"}
    outer = config.pop("outer", None)
    seeded = seeded_tensors(config, Catalog(), rng)
    tensors = {name.replace("model.language_model.", "model."): values for name, values in seeded.items()}
    for name, values in tensors.items():
        if name.removesuffix(".weight").removesuffix(".bias").removesuffix("_bias").endswith(_WRITERS):
            is_transposed = config["model_type"] == "gpt_oss" and "experts" in name
            values[
                (..., scripted) if is_transposed or name.endswith("bias") else (..., scripted, slice(None))
            ] = 0
    tensors |= {
        name: llama[name] for name in ("model.embed_tokens.weight", "lm_head.weight") if name in llama
    }
    if config["model_type"].startswith("gemma"):
        tensors["model.embed_tokens.weight"] /= config["hidden_size"] ** 0.5
    if outer:
        config = outer | {"tie_word_embeddings": config["tie_word_embeddings"], "text_config": config}
        tensors = {name.replace("model.", "model.language_model.", 1): t for name, t in tensors.items()}
    return config, tensors
