"""The frequencies of rotary position embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats


def rope_frequencies(config: Mapping[str, Any], head_size: int) -> Floats:
    # transformers 5 writes rope_parameters; earlier versions rope_theta and rope_scaling.
    rope = {**config, **(config.get("rope_parameters") or {}), **(config.get("rope_scaling") or {})}
    if rope.get("partial_rotary_factor", 1) != 1 or rope.get("rope_interleaved"):
        raise ModelError("partial_rotary_factor and rope_interleaved in config.json are not supported")
    frequencies = float(rope.get("rope_theta", 10_000)) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Slow waves are stretched by the factor, fast ones kept, and those between blended.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ModelError(f"rope_type '{kind}' in config.json is not supported")
    result: Floats = frequencies.astype(np.float32)
    return result
