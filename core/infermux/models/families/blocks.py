"""What Llama's relatives share: the keys of their configs, and the blocks that they have in common."""

from collections.abc import Callable

import attrs

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
LLAMA_DEFAULTS = {
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
_MOST_HEAD_SIZE = 4096


@attrs.frozen(kw_only=True)
class AttentionWidths:
    """Of one head, of all the query heads, and of all the key heads or value heads."""

    head: int
    queries: int
    keys: int


def read_widths(config: ModelConfig) -> AttentionWidths:
    """From `num_attention_heads`, `num_key_value_heads` and `head_dim`."""
    heads = config.count("num_attention_heads")
    size = config.count("head_dim", if_unset=config.count("hidden_size") // heads, most=_MOST_HEAD_SIZE)
    kv_heads = config.count("num_key_value_heads", if_unset=heads)
    return AttentionWidths(head=size, queries=heads * size, keys=kv_heads * size)


def read_windows(config: ModelConfig, slides: Callable[[int], object] | bool) -> list[int | None]:
    """Each layer's sliding window, where `layer_types` or else `slides(index)` gives it one.

    `slides` is a plain `bool` in a family whose layers must all be alike.
    """
    if callable(slides):
        kinds = config.layer_types((FULL, SLIDING), lambda index: SLIDING if slides(index) else FULL)
    else:
        kind = SLIDING if slides else FULL
        kinds = config.layer_types((kind,), lambda _: kind)
    return [config.count("sliding_window") if kind == SLIDING else None for kind in kinds]


def embed(config: ModelConfig, net: Network) -> Value:
    return net.embedding("model.embed_tokens", config.count("vocab_size"), config.count("hidden_size"))


def project_qkv(net: Network, x: Value, widths: AttentionWidths, *, bias: bool) -> list[Value]:
    outputs = {"q_proj": widths.queries, "k_proj": widths.keys, "v_proj": widths.keys}
    return [net.linear(x, name, width, bias=bias) for name, width in outputs.items()]


def feed_forward(
    config: ModelConfig, net: Network, x: Value, *, bias: bool = False, size: int | None = None
) -> Value:
    gate = net.linear(x, "gate_proj", size or config.count("intermediate_size"), bias=bias)
    up = net.linear(x, "up_proj", gate.width, bias=bias)
    return net.linear(net.apply(config.function("hidden_act"), gate) * up, "down_proj", x.width, bias=bias)


def experts(config: ModelConfig, net: Network, x: Value, scores: Value, *, normalize: bool = True) -> Value:
    size, chosen = config.count("moe_intermediate_size"), config.count("num_experts_per_tok")
    function = config.function("hidden_act")
    return net.experts(x, scores, "experts", size=size, chosen=chosen, function=function, normalize=normalize)


def pre_norm_decoder(
    config: ModelConfig,
    net: Network,
    attention: Callable[[Network, Value, int], Value],
    mlp: Callable[[Network, Value, int], Value] | None = None,
) -> LanguageModel:
    """Llama's layers around a family's own `attention(net, x, layer index)`, and perhaps its own `mlp`."""
    epsilon = config.positive("rms_norm_eps")
    x = embed(config, net)
    for index in range(config.layers):
        layer = net.at(f"model.layers.{index}")
        x += attention(layer.at("self_attn"), layer.norm(x, "input_layernorm", epsilon), index)
        y = layer.norm(x, "post_attention_layernorm", epsilon)
        x += mlp(layer.at("mlp"), y, index) if mlp else feed_forward(config, layer.at("mlp"), y)
    logits = net.head(net.norm(x, "model.norm", epsilon), "lm_head", tied=config.flag("tie_word_embeddings"))
    return LanguageModel(logits=logits, max_positions=config.count("max_position_embeddings"))


def multimodal(model_type: str, text_type: str, *, tied: bool = False) -> Family:
    """Runs the language model of a multimodal checkpoint. The other arguments are its config's defaults."""

    def build(config: ModelConfig, net: Network) -> LanguageModel:
        text = config.section("text_config").with_defaults(model_type=text_type)
        is_tied = config.with_defaults(tie_word_embeddings=tied).flag("tie_word_embeddings")
        model = net.text_model(text.replace(tie_word_embeddings=is_tied))
        # transformers writes one or the other, by the family and by `save_original_format`.
        prefixes = {
            "model.": ("language_model.model.", "model.language_model."),
            "lm_head.": ("language_model.lm_head.",),
        }
        return attrs.evolve(model, stored_as={**model.stored_as, **prefixes})

    return Family(model_types=(model_type,), build=build)
