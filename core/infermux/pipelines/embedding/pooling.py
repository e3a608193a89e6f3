"""From a row for each token to a row for each text."""

from collections.abc import Sequence

import numpy as np

from infermux.contract.model.encoders import Pooling
from infermux.contract.protocols import Floats


def pool(states: Floats, modes: Sequence[Pooling], skipped: int = 0) -> Floats:
    """One text's vector, with the result of each mode end to end. The first `skipped` tokens do not count."""
    skipped = min(skipped, len(states) - 1)
    return np.concatenate([_pool(states[skipped:], mode, skipped) for mode in modes])


def _pool(rows: Floats, mode: Pooling, skipped: int) -> Floats:
    match mode:
        case "cls" | "lasttoken":
            return np.asarray(rows[0 if mode == "cls" else -1])
        case "max":
            return np.asarray(rows.max(axis=0))
        case "mean" | "mean_sqrt_len_tokens":
            return np.asarray(rows.sum(axis=0) / len(rows) ** (1 if mode == "mean" else 0.5))
        case "weightedmean":
            places = np.arange(skipped + 1, skipped + 1 + len(rows), dtype=np.float32)
            return np.asarray(np.einsum("t,tw->w", places / places.sum(), rows))
