"""Spreads outliers before rounding: `x @ w.T` is `(x @ h) @ (w @ h).T` for a Hadamard matrix `h`."""

import math

import numpy as np

from infermux.contract.protocols import Floats

_BLOCK = 64
_BAND_ROWS = 1024


def hadamard(width: int) -> Floats:
    """Symmetric and its own inverse, of the largest size up to 64 that divides `width`."""
    indices = np.arange(math.gcd(width, _BLOCK))
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    return np.asarray(signs / np.sqrt(len(indices)), np.float32)


def spread_weights(weights: Floats) -> Floats:
    """Each row's blocks times `hadamard`; in place, where `weights` can be written."""
    weights, mixer = np.require(weights, requirements=["C", "W"]), hadamard(weights.shape[1])
    for start in range(0, len(weights), _BAND_ROWS):
        blocks = weights[start : start + _BAND_ROWS].reshape(-1, len(mixer))
        blocks[:] = blocks @ mixer
    return weights
