"""Top-k, top-p and min-p, in that order. Tokens tied at a boundary all stay."""

import math

import numpy as np
from numpy.typing import NDArray

from infermux.contract.protocols import Floats
from infermux.contract.settings import SamplingOptions

# Leaves out only tokens banned with -inf.
_LOWEST = float(np.finfo(np.float32).min)
# The nucleus nearly always lies this close to the best score, which spares sorting the vocabulary.
_SHORTLISTS = (-7.0, -14.0, _LOWEST)


def survivors(scores: Floats, options: SamplingOptions) -> NDArray[np.intp]:
    """The ids that pass the filters. The best of `scores` must be 0."""
    floor, kept = _LOWEST, scores
    if options.top_k and options.top_k < len(scores):
        floor = max(floor, float(np.partition(scores, -options.top_k)[-options.top_k]))
        kept = scores[scores >= floor]
    least = max(floor, math.log(options.min_p)) if options.min_p else floor
    if options.top_p is None or options.top_p == 1:
        return (scores >= least).nonzero()[0]
    wanted = options.top_p * float(np.exp(kept).sum())
    for bound in _SHORTLISTS:
        ids = (scores >= max(bound, floor)).nonzero()[0]
        shortlist = scores[ids]
        ranked = np.sort(shortlist)[::-1]
        reached = int(np.exp(ranked).cumsum(dtype=np.float64).searchsorted(wanted))
        if reached < len(ranked):
            least = max(least, ranked.item(reached))
            break
    return ids[shortlist >= least]
