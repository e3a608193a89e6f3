"""Top-k, top-p and min-p, in that order. Tokens tied at a boundary all stay."""

import math

import numpy as np
from numpy.typing import NDArray

from infermux.contract.protocols import Floats
from infermux.contract.settings import SamplingOptions


def survivors(scores: Floats, options: SamplingOptions) -> NDArray[np.intp]:
    """The ids that pass the filters. The best of `scores` must be 0."""
    floor = float(np.finfo(np.float32).min)  # Leaves out tokens banned with -inf.
    kept = scores
    if options.top_k and options.top_k < len(scores):
        floor = max(floor, float(np.partition(scores, -options.top_k)[-options.top_k]))
        kept = scores[scores >= floor]
    if options.top_p is not None and options.top_p < 1:
        floor = max(floor, _nucleus_floor(kept, options.top_p))
    if options.min_p:
        floor = max(floor, math.log(options.min_p))
    return np.flatnonzero(scores >= floor)


def _nucleus_floor(scores: Floats, top_p: float) -> float:
    total = float(np.exp(scores).sum())
    # Tokens under this bound hold less than 1 - top_p together, so only the others need sorting.
    bound = min(0.0, math.log((1 - top_p) * total / len(scores)))
    ranked = np.sort(scores[scores >= bound])[::-1]
    reached = np.searchsorted(np.cumsum(np.exp(ranked), dtype=np.float64), top_p * total)
    return float(ranked[min(int(reached), len(ranked) - 1)])
