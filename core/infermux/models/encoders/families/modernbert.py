"""ModernBERT: norms before each block, rotary positions, a gated feed-forward, and mostly local attention."""

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork
from infermux.contract.model.graph import Rope, Value
from infermux.models.encoders.families.bert import head_size
from infermux.models.rope import read_rope

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "classifier_activation": "gelu",
    "classifier_pooling": "cls",
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000,
    "hidden_activation": "gelu",
    "local_attention": 128,
    "local_rope_theta": 10_000,
    "max_position_embeddings": 8192,
    "norm_eps": 1e-5,
}


def _modernbert(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    config = config.with_defaults(**_DEFAULTS)
    every = config.count("global_attn_every_n_layers")
    kinds = config.layer_types((_FULL, _SLIDING), lambda index: _SLIDING if index % every else _FULL)

    def norm(net: EncoderNetwork, x: Value, name: str) -> Value:
        return net.layer_norm(x, name, config.positive("norm_eps"), bias=config.flag("norm_bias"))

    def attention(net: EncoderNetwork, x: Value, kind: str) -> Value:
        bias = config.flag("attention_bias")
        q, k, v = net.split(net.linear(x, "Wqkv", 3 * x.width, bias=bias), [x.width] * 3)
        window = config.count("local_attention") // 2 + 1 if kind == _SLIDING else None
        mixed = net.self_attention(
            q, k, v, head_size=head_size(config), rope=_rope(config, kind), window=window
        )
        return net.linear(mixed, "Wo", x.width, bias=bias)

    def feed_forward(net: EncoderNetwork, x: Value) -> Value:
        size, bias = config.count("intermediate_size"), config.flag("mlp_bias")
        gate, up = net.split(net.linear(x, "Wi", 2 * size, bias=bias), [size, size])
        return net.linear(
            net.apply(config.function("hidden_activation"), gate) * up, "Wo", x.width, bias=bias
        )

    x = net.embedding(
        "model.embeddings.tok_embeddings", config.count("vocab_size"), config.count("hidden_size")
    )
    x = norm(net, x, "model.embeddings.norm")
    for index, kind in enumerate(kinds):
        layer = net.at(f"model.layers.{index}")
        x += attention(layer.at("attn"), norm(layer, x, "attn_norm") if index else x, kind)
        x += feed_forward(layer.at("mlp"), norm(layer, x, "mlp_norm"))
    states = norm(net, x, "model.final_norm")

    if (pooling := config["classifier_pooling"]) not in ("cls", "mean"):
        raise ModelError(f"classifier_pooling '{pooling}' in config.json is not supported")
    x = net.linear(net.pool(states, pooling), "head.dense", x.width, bias=config.flag("classifier_bias"))
    x = norm(net, net.apply(config.function("classifier_activation"), x), "head.norm")
    return EncoderModel(
        states=states,
        max_positions=config.count("max_position_embeddings"),
        score=net.linear(x, "classifier", 1, bias=True),
    )


def _rope(config: ModelConfig, kind: str) -> Rope:
    theta = (kind == _SLIDING and config["local_rope_theta"]) or config["global_rope_theta"]
    own = (config.get("rope_parameters") or {}).get(kind) or {}
    given = {"rope_theta": theta, **own, **(config.get("rope_scaling") or {})}
    return read_rope(config.replace(rope_scaling=None, rope_parameters=given), head_size(config))


FAMILIES = [EncoderFamily(model_types=("modernbert",), build=_modernbert)]
