"""Qwen3.5: mostly Gated DeltaNet layers, and gated attention in the rest. Only its text model is run."""

from collections.abc import Callable

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_DEFAULTS = blocks.LLAMA_DEFAULTS | {
    "max_position_embeddings": 32_768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
# They give an image's rows, columns and frames their own waves. For text, all three are the position.
_IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


def _dense(config: ModelConfig, net: Network) -> LanguageModel:
    return _decoder(config.with_defaults(**_DEFAULTS, num_key_value_heads=4), net, blocks.feed_forward)


def _with_experts(config: ModelConfig, net: Network) -> LanguageModel:
    return _decoder(config.with_defaults(**_DEFAULTS, **_MOE_DEFAULTS), net, _mixture)


def _decoder(
    config: ModelConfig, net: Network, mlp: Callable[[ModelConfig, Network, Value], Value]
) -> LanguageModel:
    def usual_type(index: int) -> str:
        return blocks.LINEAR if (index + 1) % config.count("full_attention_interval") else blocks.FULL

    x = blocks.embed(config, net)
    for index, kind in enumerate(config.layer_types((blocks.LINEAR, blocks.FULL), usual_type)):
        layer = net.at(f"model.layers.{index}")
        y = _norm(config, layer, x, "input_layernorm")
        if kind == blocks.LINEAR:
            x += _delta_net(config, layer.at("linear_attn"), y)
        else:
            x += _attention(config, layer.at("self_attn"), y)
        x += mlp(config, layer.at("mlp"), _norm(config, layer, x, "post_attention_layernorm"))
    return LanguageModel(
        logits=net.head(
            _norm(config, net, x, "model.norm"), "lm_head", tied=config.flag("tie_word_embeddings")
        ),
        max_positions=config.count("max_position_embeddings"),
        stored_as={"model.": ("model.language_model.",)},
    )


def _delta_net(config: ModelConfig, net: Network, x: Value) -> Value:
    key_heads, key_size = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
    heads, size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
    qkv = net.linear(x, "in_proj_qkv", 2 * key_heads * key_size + heads * size)
    taps = config.count("linear_conv_kernel_dim")
    qkv = net.convolution(qkv, "conv1d", taps, function=config.function("hidden_act"))
    steps, strengths = net.linear(x, "in_proj_a", heads), net.linear(x, "in_proj_b", heads)
    y = net.delta_rule(qkv, steps, strengths, key_heads=key_heads, key_size=key_size)
    y = net.norm(y, "norm", config.positive("rms_norm_eps"), size=size)
    return net.linear(y * net.apply("silu", net.linear(x, "in_proj_z", y.width)), "out_proj", x.width)


def _attention(config: ModelConfig, net: Network, x: Value) -> Value:
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    rope = read_rope(config, widths.head, partial=True, ignore=_IMAGE_ROPE_KEYS)
    q, gate = net.split_groups(net.linear(x, "q_proj", 2 * widths.queries, bias=bias), [widths.head] * 2)
    k, v = (net.linear(x, name, widths.keys, bias=bias) for name in ("k_proj", "v_proj"))
    q, k = _norm(config, net, q, "q_norm", widths.head), _norm(config, net, k, "k_norm", widths.head)
    mixed = net.attention(q, k, v, head_size=widths.head, rope=rope)
    return net.linear(mixed * net.apply("sigmoid", gate), "o_proj", x.width, bias=bias)


def _mixture(config: ModelConfig, net: Network, x: Value) -> Value:
    routed = blocks.experts(config, net, x, net.linear(x, "gate", config.count("num_experts")))
    size = config.count("shared_expert_intermediate_size")
    shared = blocks.feed_forward(config, net.at("shared_expert"), x, size=size)
    return routed + shared * net.apply("sigmoid", net.linear(x, "shared_expert_gate", 1))


def _norm(config: ModelConfig, net: Network, x: Value, name: str, size: int | None = None) -> Value:
    return net.norm(x, name, config.positive("rms_norm_eps"), size=size, offset=1)


FAMILIES = [
    Family(model_types=("qwen3_5_text",), build=_dense),
    Family(model_types=("qwen3_5_moe_text",), build=_with_experts),
    blocks.multimodal("qwen3_5", "qwen3_5_text"),
    blocks.multimodal("qwen3_5_moe", "qwen3_5_moe_text"),
]
