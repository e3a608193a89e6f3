"""Phi-3 and Phi-4, whose checkpoints hold their projections already stacked."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope


def _phi3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    config = config.with_defaults(**blocks.LLAMA_DEFAULTS)
    widths, inner = blocks.read_widths(config), config.count("intermediate_size")
    rope = read_rope(config, widths.head, partial=True)
    windows = blocks.read_windows(config, slides=config.get("sliding_window") is not None)

    def attention(net: Network, x: Value, index: int) -> Value:
        parts = (widths.queries, widths.keys, widths.keys)
        q, k, v = net.split(net.linear(x, "qkv_proj", sum(parts)), parts)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width)

    def mlp(net: Network, x: Value, _index: int) -> Value:
        gate, up = net.split(net.linear(x, "gate_up_proj", 2 * inner), (inner, inner))
        return net.linear(net.apply(config.function("hidden_act"), gate) * up, "down_proj", x.width)

    return blocks.pre_norm_decoder(config, net, attention, mlp)


FAMILIES = [Family(model_types=("phi3",), build=_phi3)]
