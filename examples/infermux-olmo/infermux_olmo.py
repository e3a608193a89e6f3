"""OLMo 2 and OLMo 3 for infermux. They normalise each block's output, where Llama normalises its input."""

from collections.abc import Sequence

from infermux.plugin import (
    Family,
    LanguageModel,
    ModelConfig,
    Network,
    Rope,
    Value,
    hookimpl,
    read_layer_rope,
    read_rope,
    read_widths,
    read_windows,
)

# What transformers assumes where config.json is silent.
DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def attention(config: ModelConfig, net: Network, x: Value, rope: Rope, window: int | None) -> Value:
    widths, bias = read_widths(config), config.flag("attention_bias")
    epsilon = config.positive("rms_norm_eps")
    # These norms span all the heads at once.
    q = net.norm(net.linear(x, "q_proj", widths.queries, bias=bias), "q_norm", epsilon)
    k = net.norm(net.linear(x, "k_proj", widths.keys, bias=bias), "k_norm", epsilon)
    v = net.linear(x, "v_proj", widths.keys, bias=bias)
    mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=window)
    return net.linear(mixed, "o_proj", x.width, bias=bias)


def feed_forward(config: ModelConfig, net: Network, x: Value) -> Value:
    gate = net.linear(x, "gate_proj", config.count("intermediate_size"))
    up = net.linear(x, "up_proj", gate.width)
    return net.linear(net.apply(config.function("hidden_act"), gate) * up, "down_proj", x.width)


def decoder(config: ModelConfig, net: Network, layers: Sequence[tuple[Rope, int | None]]) -> LanguageModel:
    """`layers` has each layer's rotary embedding and sliding window."""
    epsilon = config.positive("rms_norm_eps")
    x = net.embedding("model.embed_tokens", config.count("vocab_size"), config.count("hidden_size"))
    for index, (rope, window) in enumerate(layers):
        layer = net.at(f"model.layers.{index}")
        y = attention(config, layer.at("self_attn"), x, rope, window)
        x += layer.norm(y, "post_attention_layernorm", epsilon)
        y = feed_forward(config, layer.at("mlp"), x)
        x += layer.norm(y, "post_feedforward_layernorm", epsilon)
    logits = net.head(net.norm(x, "model.norm", epsilon), "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(logits=logits, max_positions=config.count("max_position_embeddings"))


def olmo2(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**DEFAULTS, rope_theta=10_000)
    rope = read_rope(config, read_widths(config).head)
    return decoder(config, net, [(rope, None)] * config.layers)


def olmo3(config: ModelConfig, net: Network) -> LanguageModel:
    """Three layers of four have a sliding window, and only the others scale their rotary embedding."""
    config = config.with_defaults(**DEFAULTS, rope_theta=500_000, sliding_window=4096)
    size = read_widths(config).head
    if config.get("rope_parameters"):  # As transformers 5 saves it.
        near = read_layer_rope(config, "sliding_attention", size)
        far = read_layer_rope(config, "full_attention", size)
    else:
        near, far = read_rope(config.replace(rope_scaling=None), size), read_rope(config, size)
    windows = read_windows(config, lambda index: index % 4 != 3)
    return decoder(config, net, [(near if window else far, window) for window in windows])


# Changes to the conformance suite's tiny config.json. Each makes a checkpoint that it checks.
OLMO2_EXAMPLES = [{}, {"attention_bias": True, "tie_word_embeddings": True}]
OLMO3_EXAMPLE = {
    "num_hidden_layers": 4,
    "sliding_window": 11,
    "rope_theta": 500_000,
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
}


@hookimpl
def infermux_families() -> list[Family]:
    return [
        Family(model_types=("olmo2",), build=olmo2, examples=OLMO2_EXAMPLES),
        Family(model_types=("olmo3",), build=olmo3, examples=[OLMO3_EXAMPLE]),
    ]
