"""DistilBERT: BERT's layers under other names, with no types of token."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork
from infermux.models.encoders.families import bert

_EPSILON = 1e-12


def _distilbert(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    config = config.with_defaults(activation="gelu", max_position_embeddings=512)
    config = config.replace(
        hidden_size=config.count("dim"),
        num_attention_heads=config.count("n_heads"),
        num_hidden_layers=config.count("n_layers"),
    )
    x = net.layer_norm(bert.embed(config, net, 0), "embeddings.LayerNorm", _EPSILON)
    for index in range(config.layers):
        layer = net.at(f"transformer.layer.{index}")
        q, k, v = (layer.linear(x, f"attention.{name}_lin", x.width, bias=True) for name in "qkv")
        mixed = layer.self_attention(q, k, v, head_size=bert.head_size(config))
        x += layer.linear(mixed, "attention.out_lin", x.width, bias=True)
        x = layer.layer_norm(x, "sa_layer_norm", _EPSILON)
        wide = layer.linear(x, "ffn.lin1", config.count("hidden_dim"), bias=True)
        x += layer.linear(layer.apply(config.function("activation"), wide), "ffn.lin2", x.width, bias=True)
        x = layer.layer_norm(x, "output_layer_norm", _EPSILON)
    pooled = net.apply("relu", net.linear(net.pool(x, "cls"), "pre_classifier", x.width, bias=True))
    return EncoderModel(
        states=x,
        max_positions=config.count("max_position_embeddings"),
        score=net.linear(pooled, "classifier", 1, bias=True),
        stored_as={"": ("", "distilbert.")},
    )


FAMILIES = [EncoderFamily(model_types=("distilbert",), build=_distilbert)]
