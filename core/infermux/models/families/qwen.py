"""Qwen2 and 2.5, with biases in attention; Qwen3, with norms on each head; and Qwen3-MoE, with experts."""

from collections.abc import Callable

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def _qwen2(config: ModelConfig, net: Network) -> LanguageModel:
    config = _with_defaults(config)
    widths, windows = blocks.read_widths(config), _windows(config)
    rope = read_rope(config, widths.head)

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=True)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width)

    return blocks.pre_norm_decoder(config, net, attention)


def _qwen3(config: ModelConfig, net: Network) -> LanguageModel:
    config = _with_defaults(config.with_defaults(head_dim=128))
    return blocks.pre_norm_decoder(config, net, _qwen3_attention(config, _windows(config)))


def _qwen3_moe(config: ModelConfig, net: Network) -> LanguageModel:
    config = _with_defaults(config.with_defaults(**_MOE_DEFAULTS))
    config = config.with_defaults(num_local_experts=config["num_experts"])  # transformers writes either.
    windows = blocks.read_windows(config, slides=config.flag("use_sliding_window"))

    def mlp(net: Network, x: Value, index: int) -> Value:
        is_dense = index in (config.get("mlp_only_layers") or ()) or not config["num_local_experts"]
        if is_dense or (index + 1) % config.count("decoder_sparse_step"):
            return blocks.feed_forward(config, net, x)
        scores = net.linear(x, "gate", config.count("num_local_experts"))
        return blocks.experts(config, net, x, scores, normalize=config.flag("norm_topk_prob"))

    return blocks.pre_norm_decoder(config, net, _qwen3_attention(config, windows), mlp)


def _qwen3_attention(
    config: ModelConfig, windows: list[int | None]
) -> Callable[[Network, Value, int], Value]:
    widths = blocks.read_widths(config)
    rope, bias = read_rope(config, widths.head), config.flag("attention_bias")

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        q = net.norm(q, "q_norm", config.positive("rms_norm_eps"), size=widths.head)
        k = net.norm(k, "k_norm", config.positive("rms_norm_eps"), size=widths.head)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    return attention


def _with_defaults(config: ModelConfig) -> ModelConfig:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096, max_window_layers=28)
    return config.with_defaults(**blocks.LLAMA_DEFAULTS)


def _windows(config: ModelConfig) -> list[int | None]:
    window = config["sliding_window"] if config.flag("use_sliding_window") else None
    return blocks.read_windows(
        config.replace(sliding_window=window), lambda index: window and index >= config["max_window_layers"]
    )


FAMILIES = [
    Family(model_types=("qwen2",), build=_qwen2),
    Family(model_types=("qwen3",), build=_qwen3),
    Family(model_types=("qwen3_moe",), build=_qwen3_moe),
]
