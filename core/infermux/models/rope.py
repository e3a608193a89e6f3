"""Rotary position embeddings, as a `config.json` describes them."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.model.graph import Rope

_COMMON_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# What each rope type reads besides those.
_OWN_KEYS = {
    "default": (),
    "factors": ("factors",),  # As GGUF files have it: each wave's divisor, or null if it stands still.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "proportional": ("factor",),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


def long_context_after(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a cache may hold with the short frequencies, if the model has long ones too."""
    with reraised_as(ModelError, "config.json is malformed"):
        text = config.get("text_config") or config
        rope = _parameters(text)
        return int(rope["original_max_position_embeddings"]) if rope["rope_type"] == "longrope" else None


def read_rope(
    config: Mapping[str, Any], head_size: int, *, partial: bool = False, ignore: Collection[str] = ()
) -> Rope:
    """From `rope_parameters`, or from the older `rope_theta` and `rope_scaling`.

    `partial` says that the family follows `partial_rotary_factor`, which is otherwise refused. So is
    an unknown parameter, unless `ignore` names it.
    """
    rope = _parameters(config)
    kind = rope["rope_type"]
    if kind not in _OWN_KEYS:
        raise ModelError(f"rope_type '{kind}' in config.json is not supported")
    if unknown := rope.keys() - {"type", "rope_type", *_COMMON_KEYS, *_OWN_KEYS[kind], *ignore}:
        raise ModelError(f"{min(unknown)} among the '{kind}' rope parameters in config.json is not supported")
    share = rope.get("partial_rotary_factor", 1)
    size = head_size if kind == "proportional" else int(head_size * share)
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(f"head_dim and partial_rotary_factor in config.json would rotate {size} values")
    if size < head_size and not partial:
        raise ModelError("partial_rotary_factor in config.json is not supported for this model type")

    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    scale, long_frequencies = 1.0, None
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "factors":
        frequencies = _stretched(frequencies, {kind: [x or math.inf for x in rope[kind]]}, kind)
    elif kind == "proportional":  # The whole head is paired up, and the slow waves stand still.
        frequencies[int(share * size // 2) :] = 0
        frequencies /= rope.get("factor", 1)
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind == "longrope":
        long_frequencies = _stretched(frequencies, rope, "long_factor")
        frequencies = _stretched(frequencies, rope, "short_factor")
        trained = rope["original_max_position_embeddings"]
        stretch = max(1, rope.get("factor", config["max_position_embeddings"] / trained))
        scale = rope.get("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained)))
    elif kind == "yarn":
        factor = rope.get(
            "factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
        kept = _yarn_kept(rope, size)
        frequencies *= kept + (1 - kept) / factor
        scale = rope.get("attention_factor", _yarn_scale(rope, factor))
    if not np.isfinite([*frequencies, scale]).all():
        raise ModelError("the rope parameters in config.json are not finite numbers")
    return Rope(
        frequencies=tuple(frequencies.tolist()),
        scale=float(scale),
        long_frequencies=None if long_frequencies is None else tuple(long_frequencies.tolist()),
    )


def read_layer_rope(config: Mapping[str, Any], layer_type: str, head_size: int) -> Rope:
    """Where `rope_parameters` has an entry for each type of layer."""
    if not isinstance(parameters := config["rope_parameters"].get(layer_type), Mapping):
        raise ModelError(f"the rope_parameters of config.json have no entry for {layer_type}")
    return read_rope({**config, "rope_scaling": None, "rope_parameters": parameters}, head_size)


def _yarn_kept(rope: Mapping[str, Any], size: int) -> np.ndarray:
    """How far each wave keeps its frequency: 1 from `beta_fast` turns in training, 0 below `beta_slow`."""

    def wave_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = wave_that_turns(rope.get("beta_fast") or 32), wave_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return np.asarray(1 - np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1))


def _yarn_scale(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth


def _parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    # transformers 5 writes rope_parameters; earlier versions rope_theta and rope_scaling.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outer = {key: config[key] for key in _COMMON_KEYS if config.get(key) is not None}
    rope = outer | {key: value for key, value in given.items() if value is not None}
    trained = "original_max_position_embeddings"
    rope[trained] = outer.get(trained, rope.get(trained, config.get("max_position_embeddings")))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if config.get("model_type") == "phi3" and kind in ("su", "yarn"):  # Its first releases' names.
        kind = "longrope"
    return rope | {"rope_type": kind}


def _stretched(frequencies: np.ndarray, rope: Mapping[str, Any], key: str) -> np.ndarray:
    factors = np.array(rope[key], float)
    if factors.shape != frequencies.shape or not (factors > 0).all():
        raise ModelError(f"{key} in config.json must hold {len(frequencies)} positive numbers")
    return np.asarray(frequencies / factors)
