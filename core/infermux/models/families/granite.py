"""Granite 3, and Granite 4 where every layer is attention: a Llama with four constant multipliers."""

from collections.abc import Callable

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Rope, Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_DEFAULTS = blocks.LLAMA_DEFAULTS | dict.fromkeys(_MULTIPLIERS, 1)


def _granite3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS)
    config.layer_types((blocks.FULL,), lambda _: blocks.FULL)

    def mlp(layer: Network, x: Value) -> Value:
        return blocks.feed_forward(config, layer.at("mlp"), x, bias=config.flag("mlp_bias"))

    return _decoder(config, net, read_rope(config, blocks.read_widths(config).head), mlp)


def _granite4(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS, num_local_experts=8, shared_intermediate_size=1024)
    config.layer_types(("attention", blocks.FULL), lambda _: "mamba")
    if config["num_local_experts"]:
        raise ModelError("experts (num_local_experts in config.json) are not supported")
    inner = config.count("shared_intermediate_size")

    def mlp(layer: Network, x: Value) -> Value:
        gate, up = layer.split(layer.linear(x, "shared_mlp.input_linear", 2 * inner), (inner, inner))
        gated = layer.apply(config.function("hidden_act"), gate) * up
        return layer.linear(gated, "shared_mlp.output_linear", x.width)

    rotates = config.get("position_embedding_type") == "rope"
    return _decoder(config, net, read_rope(config, blocks.read_widths(config).head) if rotates else None, mlp)


def _decoder(
    config: ModelConfig, net: Network, rope: Rope | None, mlp: Callable[[Network, Value], Value]
) -> LanguageModel:
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    embedding_scale, attention_scale, residual_scale, logits_divisor = map(config.positive, _MULTIPLIERS)
    epsilon = config.positive("rms_norm_eps")

    def attention(net: Network, x: Value) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, scale=attention_scale)
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    x = blocks.embed(config, net) * embedding_scale
    for index in range(config.layers):
        layer = net.at(f"model.layers.{index}")
        x += attention(layer.at("self_attn"), layer.norm(x, "input_layernorm", epsilon)) * residual_scale
        x += mlp(layer, layer.norm(x, "post_attention_layernorm", epsilon)) * residual_scale
    logits = net.head(net.norm(x, "model.norm", epsilon), "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(
        logits=logits * (1 / logits_divisor), max_positions=config.count("max_position_embeddings")
    )


FAMILIES = [
    Family(model_types=("granite",), build=_granite3),
    Family(model_types=("granitemoehybrid",), build=_granite4),
]
