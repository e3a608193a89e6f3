"""Granite 3: a Llama with four constant multipliers. Granite 4 may also have Mamba 2 layers and experts."""

from collections.abc import Callable

import attrs

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Rope, Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_DEFAULTS = blocks.LLAMA_DEFAULTS | dict.fromkeys(_MULTIPLIERS, 1)
_GRANITE4_DEFAULTS = _DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_conv_bias": True,
}
_MAMBA = ("mamba", blocks.LINEAR)
_PUBLISHED_NAMES = {
    ".block_sparse_moe.router.": (".block_sparse_moe.router.layer.",),
    ".block_sparse_moe.experts.gate_up_proj": (".block_sparse_moe.input_linear.weight",),
    ".block_sparse_moe.experts.down_proj": (".block_sparse_moe.output_linear.weight",),
}


def _granite3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS)
    kinds = config.layer_types((blocks.FULL,), lambda _: blocks.FULL)

    def mlp(layer: Network, x: Value) -> Value:
        return blocks.feed_forward(config, layer.at("mlp"), x, bias=config.flag("mlp_bias"))

    return _decoder(config, net, kinds, read_rope(config, blocks.read_widths(config).head), mlp)


def _granite4(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_GRANITE4_DEFAULTS)
    config = config.replace(moe_intermediate_size=config.get("intermediate_size"))
    kinds = config.layer_types(("attention", blocks.FULL, *_MAMBA), lambda _: blocks.LINEAR)
    inner = config.count("shared_intermediate_size")

    def mlp(layer: Network, x: Value) -> Value:
        gate, up = layer.split(layer.linear(x, "shared_mlp.input_linear", 2 * inner), (inner, inner))
        y = layer.linear(
            layer.apply(config.function("hidden_act"), gate) * up, "shared_mlp.output_linear", x.width
        )
        if config["num_local_experts"]:
            mixture = layer.at("block_sparse_moe")
            y += blocks.experts(
                config, mixture, x, mixture.linear(x, "router", config.count("num_local_experts"))
            )
        return y

    rotates = config.get("position_embedding_type") == "rope"
    rope = read_rope(config, blocks.read_widths(config).head) if rotates else None
    return attrs.evolve(_decoder(config, net, kinds, rope, mlp), stored_as=_PUBLISHED_NAMES)


def _decoder(
    config: ModelConfig,
    net: Network,
    kinds: list[str],
    rope: Rope | None,
    mlp: Callable[[Network, Value], Value],
) -> LanguageModel:
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    embedding_scale, attention_scale, residual_scale, logits_divisor = map(config.positive, _MULTIPLIERS)
    epsilon = config.positive("rms_norm_eps")

    def attention(net: Network, x: Value) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, scale=attention_scale)
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    x = blocks.embed(config, net) * embedding_scale
    for index, kind in enumerate(kinds):
        layer = net.at(f"model.layers.{index}")
        y = layer.norm(x, "input_layernorm", epsilon)
        y = _mamba(config, layer.at("mamba"), y) if kind in _MAMBA else attention(layer.at("self_attn"), y)
        x += y * residual_scale
        x += mlp(layer, layer.norm(x, "post_attention_layernorm", epsilon)) * residual_scale
    logits = net.head(net.norm(x, "model.norm", epsilon), "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(
        logits=logits * (1 / logits_divisor), max_positions=config.count("max_position_embeddings")
    )


def _mamba(config: ModelConfig, net: Network, x: Value) -> Value:
    lowest, highest = config.get("time_step_limit") or (0, None)
    if lowest or highest not in (None, float("inf"), {"__float__": "Infinity"}):
        raise ModelError("time_step_limit in config.json is not supported")
    inner, heads = config.count("mamba_expand") * x.width, config.count("mamba_n_heads")
    groups, state_size = config.count("mamba_n_groups"), config.count("mamba_d_state")
    widths, bias = (inner, inner + 2 * groups * state_size, heads), config.flag("mamba_proj_bias")
    gate, xbc, steps = net.split(net.linear(x, "in_proj", sum(widths), bias=bias), widths)
    taps, function = config.count("mamba_d_conv"), config.function("hidden_act")
    xbc = net.convolution(xbc, "conv1d", taps, bias=config.flag("mamba_conv_bias"), function=function)
    y = net.selective_scan(xbc, steps, groups=groups, state_size=state_size) * net.apply("silu", gate)
    y = net.weigh(net.norm(y, None, config.positive("rms_norm_eps"), size=inner // groups), "norm.weight")
    return net.linear(y, "out_proj", x.width, bias=bias)


FAMILIES = [
    Family(model_types=("granite",), build=_granite3),
    Family(model_types=("granitemoehybrid",), build=_granite4),
]
