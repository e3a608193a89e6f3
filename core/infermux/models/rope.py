"""Rotary position embeddings, as a `config.json` describes them."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.protocols import Floats

_COMMON_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# What each rope type reads besides those.
_OWN_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}


@attrs.frozen(kw_only=True)
class Rope:
    """The rotary fields of an `Attention`."""

    frequencies: Floats
    size: int | None = None
    scale: float | None = None
    long_frequencies: Floats | None = None


def long_context_after(config: Mapping[str, Any]) -> int | None:
    """The most tokens that a cache may hold with the short frequencies, if the model has long ones too."""
    with reraised_as(ModelError, "config.json is malformed"):
        text = config.get("text_config") or config
        rope = _parameters(text)
        return int(rope["original_max_position_embeddings"]) if rope["rope_type"] == "longrope" else None


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    rope = _parameters(config)
    kind = rope["rope_type"]
    if kind not in _OWN_KEYS:
        raise ModelError(f"rope_type '{kind}' in config.json is not supported")
    if unknown := rope.keys() - {"type", "rope_type", *_COMMON_KEYS, *_OWN_KEYS[kind]}:
        raise ModelError(f"{min(unknown)} among the '{kind}' rope parameters in config.json is not supported")
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise ModelError(f"head_dim and partial_rotary_factor in config.json would rotate {size} values")

    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    scale, long_frequencies = 1.0, None
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind == "longrope":
        long_frequencies = _stretched(frequencies, rope, "long_factor").astype(np.float32)
        frequencies = _stretched(frequencies, rope, "short_factor")
        trained = rope["original_max_position_embeddings"]
        stretch = max(1, rope.get("factor", config["max_position_embeddings"] / trained))
        scale = rope.get("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained)))
    if not np.isfinite([*frequencies, scale]).all():
        raise ModelError("the rope parameters in config.json are not finite numbers")
    return Rope(
        frequencies=frequencies.astype(np.float32),
        size=None if size == head_size else size,
        scale=None if scale == 1 else float(scale),
        long_frequencies=long_frequencies,
    )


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
