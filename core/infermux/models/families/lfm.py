"""LFM2 and LFM3: short gated convolutions in most layers, and attention in the rest."""

from collections.abc import Callable

import attrs

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_layer_rope, read_rope

_CONVOLUTION = "conv"
_DEFAULTS = {"max_position_embeddings": 128_000, "norm_eps": 1e-5, "tie_word_embeddings": True}
_LFM2_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1,
    "block_auto_adjust_ff_dim": True,
}
_LFM3_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": 256,
    "conv_L_cache": 7,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
}
_LFM3_ROPES = {
    blocks.SLIDING: {"rope_theta": 1e4},
    blocks.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


def _lfm2(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_LFM2_DEFAULTS)
    widths, epsilon, attending = (
        blocks.read_widths(config),
        config.positive("norm_eps"),
        config.get("full_attn_idxs"),
    )
    kinds = config.layer_types(
        (blocks.FULL, _CONVOLUTION),
        lambda i: blocks.FULL if attending is None or i in attending else _CONVOLUTION,
    )

    def attention(net: Network, x: Value, _kind: str) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=False)
        q = net.norm(q, "q_layernorm", epsilon, size=widths.head)
        k = net.norm(k, "k_layernorm", epsilon, size=widths.head)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=read_rope(config, widths.head))
        return net.linear(mixed, "out_proj", x.width)

    size = config.count("block_ff_dim", if_unset=config.get("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim"):
        size = 2 * size // 3
        if config["block_ffn_dim_multiplier"] is not None:
            size = int(size * config.positive("block_ffn_dim_multiplier"))
            size += -size % config.count("block_multiple_of")
    tied = config.get("tie_embedding", config["tie_word_embeddings"])
    config = config.replace(intermediate_size=size, tie_word_embeddings=tied, use_sandwich_norm=False)
    return _decoder(config, net, kinds, attention)


def _lfm3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_LFM3_DEFAULTS)
    config = config.replace(rope_parameters=config.get("rope_parameters") or _LFM3_ROPES)
    widths, epsilon, bias = (
        blocks.read_widths(config),
        config.positive("norm_eps"),
        config.flag("attention_bias"),
    )
    usual = (blocks.SLIDING, _CONVOLUTION, blocks.FULL, _CONVOLUTION)
    kinds = config.layer_types(usual, lambda index: usual[index % 4] if index else _CONVOLUTION)

    def attention(net: Network, x: Value, kind: str) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        q, k = (
            net.norm(q, "q_norm", epsilon, size=widths.head),
            net.norm(k, "k_norm", epsilon, size=widths.head),
        )
        window = config.count("sliding_window") if kind == blocks.SLIDING else None
        rope = read_layer_rope(config, kind, widths.head)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=window)
        if config.flag("use_attention_gate"):
            mixed *= net.apply("sigmoid", net.linear(x, "g_proj", widths.queries // widths.head))
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    model = _decoder(config, net, kinds, attention)
    return attrs.evolve(model, stored_as={".self_attn.g_proj": (".self_attn.gate_proj",)})


def _decoder(
    config: ModelConfig, net: Network, kinds: list[str], attention: Callable[[Network, Value, str], Value]
) -> LanguageModel:
    epsilon, size = config.positive("norm_eps"), config.count("intermediate_size")

    def norm_after(layer: Network, y: Value, name: str) -> Value:
        return layer.norm(y, name, epsilon) if config.flag("use_sandwich_norm") else y

    x = blocks.embed(config, net)
    for index, kind in enumerate(kinds):
        layer = net.at(f"model.layers.{index}")
        y = layer.norm(x, "operator_norm", epsilon)
        y = (
            _convolution(config, layer.at("conv"), y)
            if kind == _CONVOLUTION
            else attention(layer.at("self_attn"), y, kind)
        )
        x += norm_after(layer, y, "post_operator_norm")
        mlp, y = layer.at("feed_forward"), layer.norm(x, "ffn_norm", epsilon)
        y = mlp.linear(
            mlp.apply("silu", mlp.linear(y, "w1", size)) * mlp.linear(y, "w3", size), "w2", x.width
        )
        x += norm_after(layer, y, "post_ffn_norm")
    x = net.norm(x, "model.embedding_norm", epsilon)
    logits = net.head(x, "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(logits=logits, max_positions=config.count("max_position_embeddings"))


def _convolution(config: ModelConfig, net: Network, x: Value) -> Value:
    bias = config.flag("conv_bias")
    before, after, y = net.split(net.linear(x, "in_proj", 3 * x.width, bias=bias), [x.width] * 3)
    y = net.convolution(before * y, "conv", config.count("conv_L_cache"), bias=bias)
    return net.linear(after * y, "out_proj", x.width, bias=bias)


FAMILIES = [
    Family(model_types=("lfm2",), build=_lfm2),
    Family(model_types=("lfm3",), build=_lfm3),
    blocks.multimodal("lfm2_vl", "lfm2", tied=True),
    blocks.multimodal("lfm3_vl", "lfm3", tied=True),
]
