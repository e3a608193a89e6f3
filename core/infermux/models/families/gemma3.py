"""Gemma 3: norms before and after each block, and mostly sliding windows. Only its text model is run."""

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Rope, Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10_000,
}


def _gemma3_text(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS)
    config = config.replace(hidden_act=config["hidden_activation"])
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    windows = blocks.read_windows(config, lambda index: (index + 1) % config.count("sliding_window_pattern"))
    near, far = _ropes(config, widths.head)
    scale = config.positive("query_pre_attn_scalar") ** -0.5

    def norm(net: Network, x: Value, name: str, size: int | None = None) -> Value:
        return net.norm(x, name, config.positive("rms_norm_eps"), size=size, offset=1)

    def attention(net: Network, x: Value, window: int | None) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        q, k = norm(net, q, "q_norm", widths.head), norm(net, k, "k_norm", widths.head)
        rope = near if window else far
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, scale=scale, window=window)
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    x = blocks.embed(config, net) * config.count("hidden_size") ** 0.5
    for index, window in enumerate(windows):
        layer = net.at(f"model.layers.{index}")
        y = attention(layer.at("self_attn"), norm(layer, x, "input_layernorm"), window)
        x += norm(layer, y, "post_attention_layernorm")
        y = blocks.feed_forward(config, layer.at("mlp"), norm(layer, x, "pre_feedforward_layernorm"))
        x += norm(layer, y, "post_feedforward_layernorm")
    logits = net.head(norm(net, x, "model.norm"), "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(logits=logits, max_positions=config.count("max_position_embeddings"))


def _ropes(config: ModelConfig, head_size: int) -> list[Rope]:
    """Of the layers with a window, and of the others."""
    given = config.get("rope_parameters") or {}
    if unknown := given.keys() - {blocks.SLIDING, blocks.FULL}:
        raise ModelError(f"{min(unknown)} in the rope_parameters of config.json must be under a layer type")
    near = {"rope_theta": config["rope_local_base_freq"], **(given.get(blocks.SLIDING) or {})}
    far = {**(given.get(blocks.FULL) or {}), **(config.get("rope_scaling") or {})}
    return [read_rope(config.replace(rope_scaling=None, rope_parameters=x), head_size) for x in (near, far)]


FAMILIES = [
    Family(model_types=("gemma3_text",), build=_gemma3_text),
    blocks.multimodal("gemma3", "gemma3_text", tied=True),
]
