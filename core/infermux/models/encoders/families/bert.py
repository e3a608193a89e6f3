"""BERT, and RoBERTa and XLM-R, which count positions from another row and have another classifier."""

from collections.abc import Callable

from infermux.contract.errors import ModelError
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork
from infermux.contract.model.graph import Value

DEFAULTS = {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512}
_TENSORFLOW_NAMES = {
    ".LayerNorm.weight": (".LayerNorm.weight", ".LayerNorm.gamma"),
    ".LayerNorm.bias": (".LayerNorm.bias", ".LayerNorm.beta"),
}


def _bert(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    config = config.with_defaults(**DEFAULTS, type_vocab_size=2)
    states = _encode(config, net, first_position=0)
    pooled = net.apply("tanh", net.linear(net.pool(states, "cls"), "pooler.dense", states.width, bias=True))
    return EncoderModel(
        states=states,
        max_positions=config.count("max_position_embeddings"),
        score=net.linear(pooled, "classifier", 1, bias=True),
        stored_as={"": ("", "bert."), **_TENSORFLOW_NAMES},
    )


def _roberta(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    config = config.with_defaults(**DEFAULTS, type_vocab_size=2, pad_token_id=1)
    first = config["pad_token_id"] + 1
    states = _encode(config, net, first_position=first)
    return EncoderModel(
        states=states,
        max_positions=config.count("max_position_embeddings") - first,
        score=roberta_classifier(net, states),
        stored_as={"": ("", "roberta.")},
    )


def _encode(config: ModelConfig, net: EncoderNetwork, *, first_position: int) -> Value:
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise ModelError(f"position_embedding_type '{config['position_embedding_type']}' is not supported")
    if config.flag("is_decoder"):
        raise ModelError("is_decoder in config.json is not supported")

    def attention(net: EncoderNetwork, x: Value) -> Value:
        q, k, v = (net.linear(x, f"self.{name}", x.width, bias=True) for name in ("query", "key", "value"))
        mixed = net.self_attention(q, k, v, head_size=head_size(config))
        y = net.linear(mixed, "output.dense", x.width, bias=True)
        return net.layer_norm(x + y, "output.LayerNorm", config.positive("layer_norm_eps"))

    x = embed(config, net, first_position)
    x += net.type_embedding("embeddings.token_type_embeddings", config.count("type_vocab_size"), x.width)
    return post_norm_layers(config, net, x, attention)


def head_size(config: ModelConfig) -> int:
    size, rest = divmod(config.count("hidden_size"), config.count("num_attention_heads"))
    if rest:
        raise ModelError("config.json is malformed: hidden_size is no multiple of num_attention_heads")
    return size


def embed(config: ModelConfig, net: EncoderNetwork, first_position: int) -> Value:
    words = net.embedding(
        "embeddings.word_embeddings", config.count("vocab_size"), config.count("hidden_size")
    )
    rows = config.count("max_position_embeddings")
    return words + net.position_embedding(
        "embeddings.position_embeddings", rows, words.width, first=first_position
    )


def post_norm_layers(
    config: ModelConfig, net: EncoderNetwork, x: Value, attention: Callable[[EncoderNetwork, Value], Value]
) -> Value:
    """`attention(net, x)` includes its residual sum and its norm."""
    epsilon = config.positive("layer_norm_eps")
    x = net.layer_norm(x, "embeddings.LayerNorm", epsilon)
    for index in range(config.layers):
        layer = net.at(f"encoder.layer.{index}")
        x = attention(layer.at("attention"), x)
        wide = layer.linear(x, "intermediate.dense", config.count("intermediate_size"), bias=True)
        y = layer.linear(layer.apply(config.function("hidden_act"), wide), "output.dense", x.width, bias=True)
        x = layer.layer_norm(x + y, "output.LayerNorm", epsilon)
    return x


def roberta_classifier(net: EncoderNetwork, states: Value) -> Value:
    x = net.linear(net.pool(states, "cls"), "classifier.dense", states.width, bias=True)
    return net.linear(net.apply("tanh", x), "classifier.out_proj", 1, bias=True)


FAMILIES = [
    EncoderFamily(model_types=("bert",), build=_bert),
    EncoderFamily(model_types=("roberta", "xlm-roberta", "camembert"), build=_roberta),
]
