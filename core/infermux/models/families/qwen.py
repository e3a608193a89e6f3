"""Qwen2 and 2.5, with biases on their queries, keys and values, and Qwen3, with norms on each head."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope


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
    widths, windows = blocks.read_widths(config), _windows(config)
    rope, bias = read_rope(config, widths.head), config.flag("attention_bias")

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        q = net.norm(q, "q_norm", config.positive("rms_norm_eps"), size=widths.head)
        k = net.norm(k, "k_norm", config.positive("rms_norm_eps"), size=widths.head)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    return blocks.pre_norm_decoder(config, net, attention)


def _with_defaults(config: ModelConfig) -> ModelConfig:
    config = config.with_defaults(max_position_embeddings=32_768, sliding_window=4096, max_window_layers=28)
    return config.with_defaults(**blocks.LLAMA_DEFAULTS)


def _windows(config: ModelConfig) -> list[int | None]:
    window = config["sliding_window"] if config.flag("use_sliding_window") else None
    return blocks.read_windows(
        config.replace(sliding_window=window), lambda index: window and index >= config["max_window_layers"]
    )


FAMILIES = [Family(model_types=("qwen2",), build=_qwen2), Family(model_types=("qwen3",), build=_qwen3)]
