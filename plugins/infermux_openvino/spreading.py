"""Spreads outliers before rounding: `x @ w.T` is `(x @ h) @ (w @ h).T` for a Hadamard matrix `h`.

A few huge weights coarsen their rows' steps, and a few huge activations those of their groups, which CPUs
with integer dot products round too. Mixing costs a small product, so only some matrices get it.
"""

import functools
import math

import numpy as np

from infermux.plugin import Floats
from infermux_openvino.runtime import ops, ov

#: Where a model's `rt_info` says that its outliers were spread.
IS_SPREAD = ["infermux", "is_spread"]
_BLOCK = 64
_BAND_ROWS = 1024
# Times the root mean square. Trained matrices pass it where they make or read massive activations.
_OUTLIER = 25


def has_outliers(weights: Floats) -> bool:
    largest = max(weights.max(), -weights.min())
    return bool(largest > _OUTLIER * np.sqrt(np.vdot(weights, weights) / weights.size))


def spread_weights(weights: Floats) -> Floats:
    """In place, where `weights` can be written."""
    weights, mixer = np.require(weights, requirements=["C", "W"]), _hadamard(weights.shape[1])
    for start in range(0, len(weights), _BAND_ROWS):
        blocks = weights[start : start + _BAND_ROWS].reshape(-1, len(mixer))
        blocks[:] = blocks @ mixer
    return weights


def spread(x: ov.Output) -> ov.Output:
    """Doing it twice gives `x` again."""
    width = x.get_partial_shape()[-1].get_length()
    mixer = _hadamard(width)
    blocks = ops.reshape(x, [0, 0, width // len(mixer), len(mixer)], special_zero=True)
    return ops.reshape(ops.matmul(blocks, mixer, False, True), [0, 0, width], special_zero=True).output(0)


@functools.cache
def _hadamard(width: int) -> Floats:
    """Symmetric and orthogonal, of a size that divides `width`."""
    indices = np.arange(math.gcd(width, _BLOCK))
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    mixer: Floats = (signs / np.sqrt(len(indices))).astype(np.float32)
    return mixer
