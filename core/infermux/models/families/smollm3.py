"""SmolLM3: a Llama in which every fourth layer has no positions."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope


def _smollm3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
        no_rope_layer_interval=4,
    ).with_defaults(**blocks.LLAMA_DEFAULTS)
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    rope = read_rope(config, widths.head)
    # Despite the name, a 1 in this list marks a layer that has rope.
    rotates = config.per_layer("no_rope_layers", lambda i: (i + 1) % config.count("no_rope_layer_interval"))
    slides = config.flag("use_sliding_window") and config.get("sliding_window")
    windows = blocks.read_windows(config, lambda index: slides and not rotates[index])

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        own_rope = rope if rotates[index] else None
        mixed = net.attention(q, k, v, head_size=widths.head, rope=own_rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    def mlp(net: Network, x: Value, index: int) -> Value:
        return blocks.feed_forward(config, net, x, bias=config.flag("mlp_bias"))

    return blocks.pre_norm_decoder(config, net, attention, mlp)


FAMILIES = [Family(model_types=("smollm3",), build=_smollm3)]
