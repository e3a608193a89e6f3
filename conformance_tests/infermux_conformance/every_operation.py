"""A plugin with a made-up family, which uses each operation of a dense transformer and each function."""

from typing import get_args

from infermux.plugin import Family, Function, LanguageModel, hookimpl, read_rope

MODEL_TYPE = "every_operation"
#: Shorter than the checks' sequences, and no divisor of a common block size.
_PERIOD = 7


def _build(config, net):
    rope = read_rope(config, 16)
    x = net.embedding("embeddings", config["vocab_size"], 64) * 2
    for index in range(2):
        layer = net.at(f"layers.{index}")
        y = layer.layer_norm(x, "first_norm", 0.01)
        q = layer.scale_by_position(layer.linear(y, "q_proj", 64), growth=0.3, period=_PERIOD)
        k = layer.norm(layer.linear(y, "k_proj", 32, bias=True), "k_norm", 0.01, size=8)
        y = layer.attention(q, k, layer.linear(y, "v_proj", 32), head_size=16, rope=rope)
        x += layer.linear(y, "o_proj", 64)
        functions = get_args(Function)
        y = layer.linear(layer.layer_norm(x, None, 0.01), "up_proj", 24 * len(functions))
        parts = map(layer.apply, functions, layer.split(y, [24] * len(functions)))
        x += layer.linear(layer.concatenate(*parts) * y * -0.5, "down_proj", 64)
    logits = net.head(net.norm(x, "norm", 0.01), "head", tied=False, bias=True) * 1.5
    return LanguageModel(logits=logits, max_positions=config["max_position_embeddings"])


@hookimpl
def infermux_families():
    return [Family(model_types=(MODEL_TYPE,), build=_build)]
