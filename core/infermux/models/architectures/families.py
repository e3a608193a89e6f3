"""Each `model_type`, by how it differs from Llama. Missing fields get transformers' defaults."""

from collections.abc import Callable
from typing import Any

import attrs

from infermux.contract.errors import ModelError
from infermux.models.architectures.blueprint import Blueprint
from infermux.models.architectures.common import (
    Config,
    count,
    flag,
    per_layer,
    positive,
    read_blueprint,
    refuse_unhandled,
    sliding_layers,
)


def describe_model(config: Config) -> Blueprint:
    family = _FAMILIES.get(config.get("model_type", ""))
    if family is None:
        raise ModelError(f"the model types that are converted are {', '.join(_FAMILIES)}")
    refuse_unhandled(config)
    blueprint = family(config)
    if family is not _phi3 and "text_config" not in config and any(x.rope.size for x in blueprint.layers):
        raise ModelError("partial_rotary_factor in config.json is supported only for phi3")
    return blueprint


def _llama(config: Config, **traits: Any) -> Blueprint:
    return read_blueprint(config, mlp_bias=flag(config, "mlp_bias"), **_attention_bias(config), **traits)


def _mistral(config: Config) -> Blueprint:
    config = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096, **config}
    return read_blueprint(config, slides=config["sliding_window"] is not None)


def _qwen2(config: Config) -> Blueprint:
    return _qwen(config, qkv_bias=True)


def _qwen3(config: Config) -> Blueprint:
    return _qwen({"head_dim": 128, **config}, query_key_norms=True, **_attention_bias(config))


def _qwen(config: Config, **traits: Any) -> Blueprint:
    config = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28, **config}
    window = config["sliding_window"] if flag(config, "use_sliding_window") else None
    config = {**config, "sliding_window": window}
    return read_blueprint(config, slides=lambda i: window and i >= config["max_window_layers"], **traits)


def _phi3(config: Config) -> Blueprint:
    config = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, **config}
    return read_blueprint(config, slides=config.get("sliding_window") is not None, stacked=True)


def _smollm3(config: Config) -> Blueprint:
    config = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        **config,
    }
    # Despite the name, a 1 in this list marks a layer that has rope.
    rotates = per_layer(config, "no_rope_layers", lambda i: (i + 1) % count(config, "no_rope_layer_interval"))
    sliding = flag(config, "use_sliding_window") and config.get("sliding_window")
    return _llama(
        config, slides=lambda i: sliding and not rotates[i], rope_of=lambda i: {} if rotates[i] else None
    )


def _gemma3_text(config: Config) -> Blueprint:
    config = {
        "vocab_size": 262_208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000,
        **config,
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
    }
    sliding = sliding_layers(config, lambda i: (i + 1) % count(config, "sliding_window_pattern"))
    ropes = config.get("rope_parameters") or {}
    if unknown := ropes.keys() - {"sliding_attention", "full_attention"}:
        raise ModelError(f"{min(unknown)} in the rope_parameters of config.json must be under a layer type")
    near = {"rope_theta": config["rope_local_base_freq"], **(ropes.get("sliding_attention") or {})}
    far = {**(ropes.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
    return read_blueprint(
        config,
        slides=sliding.__getitem__,
        rope_of=lambda i: {"rope_scaling": None, "rope_parameters": near if sliding[i] else far},
        attention_scale=positive(config, "query_pre_attn_scalar") ** -0.5,
        query_key_norms=True,
        output_norms=True,
        norm_offset=1,
        embedding_scale=count(config, "hidden_size") ** 0.5,
        **_attention_bias(config),
    )


def _gemma3(config: Config) -> Blueprint:
    """Only its text model."""
    return attrs.evolve(
        describe_model({"model_type": "gemma3_text", **config["text_config"]}),
        tied_embeddings=flag(config, "tie_word_embeddings", default=True),
        body="language_model.model",
        head="language_model.lm_head",
    )


def _idefics3(config: Config) -> Blueprint:
    return attrs.evolve(
        describe_model({"model_type": "llama", **config["text_config"]}),
        tied_embeddings=flag(config, "tie_word_embeddings"),
        sees_images=True,
        body="model.text_model",
    )


def _attention_bias(config: Config) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "output_bias"), flag(config, "attention_bias"))


_FAMILIES: dict[str, Callable[[Config], Blueprint]] = {
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "idefics3": _idefics3,
    "llama": _llama,
    "mistral": _mistral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "smollm3": _smollm3,
    "smolvlm": _idefics3,
}
