"""gpt-oss: experts in every layer, sinks in attention, and a short window in every other layer."""

from infermux.contract.experts import ClampedGate
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Value
from infermux.contract.model.network import Network
from infermux.models.families import blocks
from infermux.models.rope import read_rope

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
}
_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def _gpt_oss(config: ModelConfig, net: Network) -> LanguageModel:
    config = config.with_defaults(**_DEFAULTS)
    widths, bias = blocks.read_widths(config), config.flag("attention_bias")
    rope = read_rope(config.replace(rope_parameters=config.get("rope_parameters") or _ROPE), widths.head)
    windows = blocks.read_windows(config, lambda index: index % 2 == 0)

    def attention(net: Network, x: Value, index: int) -> Value:
        q, k, v = blocks.project_qkv(net, x, widths, bias=bias)
        mixed = net.attention(q, k, v, head_size=widths.head, rope=rope, window=windows[index], sinks="sinks")
        return net.linear(mixed, "o_proj", x.width, bias=bias)

    def mlp(net: Network, x: Value, _index: int) -> Value:
        return net.experts(
            x,
            net.linear(x, "router", config.count("num_local_experts"), bias=True),
            "experts",
            size=config.count("intermediate_size"),
            chosen=config.count("num_experts_per_tok"),
            function=ClampedGate(
                limit=config.positive("swiglu_limit"), slope=config.positive("swiglu_alpha")
            ),
            bias=True,
            transposed=True,
        )

    return blocks.pre_norm_decoder(config, net, attention, mlp)


FAMILIES = [Family(model_types=("gpt_oss",), build=_gpt_oss)]
