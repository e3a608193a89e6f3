"""Gemma 4: wider heads in its full layers, late layers that share earlier ones' keys and values, an input of
its own for each layer, and in some sizes experts. Only its text model is run."""

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_layer_rope

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
}
_ROPES = {
    blocks.SLIDING: {"rope_theta": 1e4},
    blocks.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KEY_TENSORS = ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight")


def _gemma4(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS)
    config = config.replace(
        hidden_act=config["hidden_activation"], rope_parameters=config.get("rope_parameters") or _ROPES
    )
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise ModelError("use_bidirectional_attention in config.json is supported only for images")
    kinds = config.layer_types(
        (blocks.SLIDING, blocks.FULL), lambda i: blocks.SLIDING if (i + 1) % 6 else blocks.FULL
    )
    kinds[-1] = blocks.FULL
    first_shared, last_of_kind = config.layers - config["num_kv_shared_layers"], dict[str, Value]()

    x = blocks.embed(config, net) * config.count("hidden_size") ** 0.5
    own_inputs = _layer_inputs(config, net, x) if config["hidden_size_per_layer_input"] else None
    for index, kind in enumerate(kinds):
        layer, is_shared = net.at(f"model.layers.{index}"), index >= first_shared
        attention, y = layer.at("self_attn"), _norm(config, layer, x, "input_layernorm")
        earlier = last_of_kind[kind] if is_shared else None
        y = _attention(_layer_config(config, index, kind), attention, y, kind, earlier)
        last_of_kind[kind] = earlier or y
        y = attention.linear(y, "o_proj", x.width, bias=config.flag("attention_bias"))
        x += _norm(config, layer, y, "post_attention_layernorm")
        x += _feed_forward(config, layer, x, is_wide=is_shared and config.flag("use_double_wide_mlp"))
        if own_inputs:
            gate = layer.linear(x, "per_layer_input_gate", own_inputs[index].width)
            y = layer.apply(config.function("hidden_act"), gate) * own_inputs[index]
            x += _norm(
                config, layer, layer.linear(y, "per_layer_projection", x.width), "post_per_layer_input_norm"
            )
        x = layer.weigh(x, "layer_scalar", size=1)
    logits = net.head(_norm(config, net, x, "model.norm"), "lm_head", tied=config.flag("tie_word_embeddings"))
    if config.get("final_logit_softcapping") is not None:
        cap = config.positive("final_logit_softcapping")
        logits = net.apply("tanh", logits * (1 / cap)) * cap
    shared = range(first_shared, config.layers)
    return LanguageModel(
        logits=logits,
        max_positions=config.count("max_position_embeddings"),
        leftovers=[f"model.layers.{index}.self_attn.{name}" for index in shared for name in _KEY_TENSORS],
    )


def _unified(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024)
    return _gemma4(config.replace(hidden_size_per_layer_input=0, enable_moe_block=False), net)


def _layer_config(config: ModelConfig, index: int, kind: str) -> ModelConfig:
    """With that layer's heads. Older files have keys for all the full layers instead."""
    if "per_layer_config" in config:
        own = {int(key): values for key, values in (config["per_layer_config"] or {}).items()}.get(index, {})
        if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise ModelError(f"{min(unknown)} in the per_layer_config of config.json is not supported")
        return config.replace(**own)
    if kind == blocks.SLIDING:
        return config
    heads = config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return config.replace(
        head_dim=config["global_head_dim"], num_key_value_heads=heads or config["num_key_value_heads"]
    )


def _layer_inputs(config: ModelConfig, net: Network, x: Value) -> list[Value]:
    size = config.count("hidden_size_per_layer_input")
    if (rows := config.count("vocab_size_per_layer_input")) < config.count("vocab_size"):
        raise ModelError("a vocab_size_per_layer_input below vocab_size in config.json is not supported")
    projected = net.linear(x, "model.per_layer_model_projection", config.layers * size) * x.width**-0.5
    projected = _norm(config, net, projected, "model.per_layer_projection_norm", size)
    embedded = net.embedding("model.embed_tokens_per_layer", rows, projected.width) * size**0.5
    return net.split((projected + embedded) * 0.5**0.5, [size] * config.layers)


def _attention(config: ModelConfig, net: Network, x: Value, kind: str, earlier: Value | None) -> Value:
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    q = _norm(config, net, net.linear(x, "q_proj", widths.queries, bias=bias), "q_norm", widths.head)
    if earlier:
        return net.shared_attention(q, earlier)
    k = v = net.linear(x, "k_proj", widths.keys, bias=bias)
    if kind == blocks.SLIDING or not config.flag("attention_k_eq_v"):
        v = net.linear(x, "v_proj", widths.keys, bias=bias)
    k, v = _norm(config, net, k, "k_norm", widths.head), _norm(config, net, v, None, widths.head)
    window = config.count("sliding_window") if kind == blocks.SLIDING else None
    rope = read_layer_rope(config, kind, widths.head)
    return net.attention(q, k, v, head_size=widths.head, rope=rope, scale=1, window=window)


def _feed_forward(config: ModelConfig, net: Network, x: Value, *, is_wide: bool) -> Value:
    size = config.count("intermediate_size") * (2 if is_wide else 1)
    y = blocks.feed_forward(
        config, net.at("mlp"), _norm(config, net, x, "pre_feedforward_layernorm"), size=size
    )
    if config.flag("enable_moe_block"):
        routed = net.weigh(_norm(config, net, x, None), "router.scale")
        mixed = net.experts(
            _norm(config, net, x, "pre_feedforward_layernorm_2"),
            net.linear(routed, "router.proj", config.count("num_experts")) * x.width**-0.5,
            "experts",
            size=config.count("moe_intermediate_size"),
            chosen=config.count("top_k_experts"),
            function=config.function("hidden_act"),
            gains="router.per_expert_scale",
        )
        y = _norm(config, net, y, "post_feedforward_layernorm_1")
        y += _norm(config, net, mixed, "post_feedforward_layernorm_2")
    return _norm(config, net, y, "post_feedforward_layernorm")


def _norm(config: ModelConfig, net: Network, x: Value, name: str | None, size: int | None = None) -> Value:
    return net.norm(x, name, config.positive("rms_norm_eps"), size=size)


_HANDLES = ("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention")
FAMILIES = [
    Family(model_types=("gemma4_text",), build=_gemma4, handles=_HANDLES),
    Family(model_types=("gemma4_unified_text",), build=_unified, handles=_HANDLES),
    blocks.multimodal("gemma4", "gemma4_text", tied=True),
    blocks.multimodal("gemma4_unified", "gemma4_unified_text", tied=True),
]
