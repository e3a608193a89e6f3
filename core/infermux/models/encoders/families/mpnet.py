"""MPNet: RoBERTa's layers, with a learnt bias on attention for each distance, which all layers share."""

import math

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork
from infermux.contract.model.graph import Tensor, Value
from infermux.models.encoders.families import bert

# transformers fixes these, whatever the config says.
_FIRST_POSITION, _BUCKETS, _REACH = 2, 32, 128


def _mpnet(config: ModelConfig, net: EncoderNetwork) -> EncoderModel:
    config = config.with_defaults(**bert.DEFAULTS, relative_attention_num_buckets=_BUCKETS)
    shape = (config.count("relative_attention_num_buckets"), config.count("num_attention_heads"))
    table = Tensor("encoder.relative_attention_bias.weight", shape)
    buckets = [_bucket(distance) for distance in range(-_REACH, _REACH + 1)]

    def attention(net: EncoderNetwork, x: Value) -> Value:
        q, k, v = (net.linear(x, f"attn.{name}", x.width, bias=True) for name in "qkv")
        mixed = net.self_attention(
            q, k, v, head_size=bert.head_size(config), bias_table=table, buckets=buckets
        )
        y = net.linear(mixed, "attn.o", x.width, bias=True)
        return net.layer_norm(x + y, "LayerNorm", config.positive("layer_norm_eps"))

    states = bert.post_norm_layers(config, net, bert.embed(config, net, _FIRST_POSITION), attention)
    return EncoderModel(
        states=states,
        max_positions=config.count("max_position_embeddings") - _FIRST_POSITION,
        score=bert.roberta_classifier(net, states),
        stored_as={"": ("", "mpnet.")},
    )


def _bucket(distance: int) -> int:
    """Each direction has half of them: one for each near distance, and then ever wider ones."""
    half, exact, size = _BUCKETS // 2, _BUCKETS // 4, abs(distance)
    if size >= exact:
        size = min(
            half - 1, exact + int(math.log2(size / exact) / math.log2(_REACH / exact) * (half - exact))
        )
    return size + half * (distance > 0)


FAMILIES = [EncoderFamily(model_types=("mpnet",), build=_mpnet)]
