"""Reads the fields of `config.json` that all the families share."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from infermux.contract.errors import ModelError
from infermux.models.architectures.blueprint import Blueprint, Layer
from infermux.models.rope import Rope, read_rope

Config = Mapping[str, Any]

_MOST_LAYERS = 1024
_MOST_HEAD_SIZE = 4096
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10_000}
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
# Each of these changes the result when it is set.
_UNHANDLED = (
    "attn_logit_softcapping",
    "compression_config",
    "final_logit_softcapping",
    "per_layer_config",
    "qk_layer_norms",
    "quantization",
    "quantization_config",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_resampler",
)


def refuse_unhandled(config: Config) -> None:
    if key := next((key for key in _UNHANDLED if config.get(key)), None):
        raise ModelError(f"{key} in config.json is not supported")
    if config.get("is_causal") is False:
        raise ModelError("is_causal = false in config.json is not supported")


def count(config: Config, key: str, most: int = 2**31 - 1) -> int:
    value = config.get(key)
    if type(value) is not int or not 0 < value <= most:
        raise ModelError(f"config.json is malformed: {key} is {value!r}, not a whole number from 1 to {most}")
    return value


def positive(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ModelError(f"config.json is malformed: {key} is {value!r}, not a positive number")
    return float(value)


def flag(config: Config, key: str, *, default: bool = False) -> bool:
    value = config.get(key, default)
    if value not in (True, False, None):
        raise ModelError(f"config.json is malformed: {key} is {value!r}, not true or false")
    return bool(value)


def per_layer(config: Config, key: str, default: Callable[[int], Any]) -> list[Any]:
    """The list under `key`, or else `default(index)` for each layer."""
    layers, values = count(config, "num_hidden_layers", _MOST_LAYERS), config.get(key)
    if values is None:
        return [default(index) for index in range(layers)]
    if not isinstance(values, list) or len(values) < layers:
        raise ModelError(f"config.json is malformed: {key} needs an entry for each of {layers} layers")
    return values[:layers]


def sliding_layers(config: Config, slides: Callable[[int], object]) -> list[bool]:
    """Which layers have a window: as `layer_types` says, or else as `slides(index)` does."""
    full, sliding = "full_attention", "sliding_attention"
    kinds = per_layer(config, "layer_types", lambda index: sliding if slides(index) else full)
    if unknown := set(kinds) - {full, sliding}:
        raise ModelError(f"'{unknown.pop()}' in the layer_types of config.json is not supported")
    return [kind == sliding for kind in kinds]


def read_blueprint(
    config: Config,
    *,
    slides: Callable[[int], object] | bool = False,
    rope_of: Callable[[int], Config | None] | None = None,
    **traits: Any,
) -> Blueprint:
    """`slides` says which layers have a window, and is a plain `bool` in a family whose layers are all alike.

    `rope_of(index)` gives a layer's own rope settings, or `None` for no positions.
    """
    config = {**_DEFAULTS, **config}
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    implied = {"num_key_value_heads": heads, "head_dim": hidden // heads}
    config |= {key: value for key, value in implied.items() if config.get(key) is None}
    kv_heads, head_size = count(config, "num_key_value_heads"), count(config, "head_dim", _MOST_HEAD_SIZE)
    if heads % kv_heads:
        raise ModelError(f"config.json is malformed: {heads} heads cannot share {kv_heads} key-value heads")
    activation = config.get("hidden_act", "silu")
    if activation not in _ACTIVATIONS:
        raise ModelError(f"hidden_act '{activation}' in config.json is not supported")
    max_positions = count(config, "max_position_embeddings")
    sliding = sliding_layers(config, slides if callable(slides) else lambda _: slides)
    if not callable(slides) and set(sliding) != {slides}:
        raise ModelError("layer_types in config.json is not supported for this model type")

    def layer(index: int) -> Layer:
        own = rope_of(index) if rope_of else {}
        rope = read_rope({**config, **(own or {})}, head_size)
        window = count(config, "sliding_window") if sliding[index] else max_positions
        return Layer(
            rope=Rope(frequencies=rope.frequencies * 0) if own is None else rope,
            window=window if window < max_positions else None,  # A wider one never hides a token.
        )

    return Blueprint(
        vocab_size=count(config, "vocab_size"),
        max_positions=max_positions,
        hidden_size=hidden,
        intermediate_size=count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=tuple(map(layer, range(len(sliding)))),
        activation=_ACTIVATIONS[activation],
        norm_epsilon=positive(config, "rms_norm_eps"),
        tied_embeddings=flag(config, "tie_word_embeddings"),
        **{"attention_scale": head_size**-0.5} | traits,
    )
