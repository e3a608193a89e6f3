"""Mistral, and Ministral 3, whose queries grow with their position. Only their text models are run."""

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _mistral(config: ModelConfig, net: Network, growth: float = 0, period: int = 1) -> LanguageModel:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    config = config.with_defaults(**blocks.LLAMA_DEFAULTS)
    widths = blocks.read_widths(config)
    rope = read_rope(config, widths.head)
    windows = blocks.read_windows(config, slides=config["sliding_window"] is not None)

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=False)
        if growth and period < config.count("max_position_embeddings"):
            q = net.scale_by_position(q, growth=growth, period=period)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index])
        return net.linear(mixed, "o_proj", x.width)

    return blocks.pre_norm_decoder(config, net, attention)


def _ministral3(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(
        head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5, sliding_window=None
    )
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or _MINISTRAL3_ROPE)
    growth = ModelConfig(rope).positive("llama_4_scaling_beta") if rope.get("llama_4_scaling_beta") else 0
    period = ModelConfig(rope).count("original_max_position_embeddings") if growth else 1
    rope |= {"llama_4_scaling_beta": None, "max_position_embeddings": None}
    return _mistral(config.replace(rope_scaling=rope), net, growth, period)


FAMILIES = [
    Family(model_types=("mistral",), build=_mistral),
    Family(model_types=("ministral3",), build=_ministral3),
    blocks.multimodal("mistral3", "mistral", tied=True),
]
