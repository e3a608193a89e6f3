"""Llama 2 and 3, and the many models that share their layout, such as SmolLM2."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope


def _llama(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**blocks.LLAMA_DEFAULTS)
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    rope, windows = read_rope(config, widths.head), blocks.read_windows(config, slides=False)

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    def mlp(net: Network, x: Value, _index: int) -> Value:
        return blocks.feed_forward(config, net, x, bias=config.flag("mlp_bias"))

    return blocks.pre_norm_decoder(config, net, attention, mlp)


FAMILIES = [Family(model_types=("llama",), build=_llama)]
