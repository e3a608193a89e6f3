"""Rounds a matrix after spreading it with a Hadamard matrix `h`: `x @ w.T` is `(x @ h) @ (w @ h).T / n`.

That mixes each outlier with its neighbours, in weights and inputs alike. Both are then close to normal, so
one scale serves hundreds of values, and 8 bits do for the inputs.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Floats
from infermux_mlc.convert.panels import Bytes, bands, lay_out
from infermux_mlc.format.panels import LEVELS, WEIGHT_NORM, Panels

# Added to each column's share, since an input that the sample leaves idle may be used by another text.
_UNSEEN = 0.02
_LEVELS = np.array(LEVELS, np.float32)
_DEVIATION = 21.2  # Of the normal distribution that `LEVELS` suit.
# The nearest level for each half of a unit, from -64 on.
_NEAREST = np.abs(np.arange(-63.75, 64, 0.5)[:, None] - _LEVELS).argmin(axis=1).astype(np.uint8)


def pack_spread(weights: Floats, panels: Panels, sample: Floats | None = None) -> tuple[Bytes, Floats]:
    """The matrix, and the factors for its inputs. `sample` holds rows that it multiplies."""
    inputs = weights.shape[1]
    width = panels.stretches(inputs) * panels.stretch
    # Without random signs, inputs that are mostly positive would gather in one place.
    gains = np.random.default_rng(0).choice(np.float32([-1, 1]), width)
    if sample is not None:
        gains[:inputs] *= _balance(weights, sample)
    codes = np.empty((len(weights), width), np.uint8)
    scales = np.empty((len(weights), width // panels.stretch), np.uint16)
    mixer, round_runs = _hadamard(panels.hadamard_size), _round_to_8 if panels.bits == 8 else _round_to_4
    for rows in bands(weights):
        band = np.zeros(codes[rows].shape, np.float32)
        np.multiply(weights[rows], gains[:inputs], out=band[:, :inputs])
        rounded, steps = round_runs((band.reshape(-1, len(mixer)) @ mixer).reshape(-1, panels.stretch))
        codes[rows], scales[rows] = rounded.reshape(band.shape), _bits(steps).reshape(len(band), -1)
    return lay_out(panels, codes, scales), 1 / (gains * len(mixer))


def _balance(weights: Floats, sample: Floats) -> Floats:
    """Gains that make each column as large as its input, which gives the least error after spreading."""
    # Every token counts alike: the first has inputs hundreds of times the others'.
    sample = sample / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), 1e-20)
    squares = (np.einsum("ij,ij->j", x, x) for x in (sample, weights))
    inputs, columns = (x / (x.mean() + 1e-30) + _UNSEEN for x in squares)
    return np.asarray((inputs / columns) ** 0.25, np.float32)


def _round_to_8(runs: Floats) -> tuple[Bytes, Floats]:
    # Rounding adds at most 2 to the norm of 16 values.
    norms = np.sqrt((np.square(runs).reshape(-1, 32) @ _lanes()).reshape(len(runs), -1).max(axis=1))
    steps = _bfloat16(np.maximum(np.abs(runs).max(axis=1) / 127, norms / (WEIGHT_NORM - 2)))
    return (runs / steps[:, None] + np.float32(128.5)).astype(np.uint8), steps


def _round_to_4(runs: Floats) -> tuple[Bytes, Floats]:
    squares = np.einsum("ij,ij->i", runs, runs)
    steps = _bfloat16(np.sqrt(squares / runs.shape[1]) / _DEVIATION)
    codes = _NEAREST.take(np.clip(runs * (2 / steps[:, None]) + 128, 0, 255).astype(np.uint8))
    levels = _LEVELS.take(codes)
    return codes, np.einsum("ij,ij->i", levels, runs) / np.einsum("ij,ij->i", levels, levels)


def _bfloat16(steps: Floats) -> Floats:
    """Rounded up, so that no code outgrows its range."""
    return ((np.maximum(steps, np.float32(1e-30)).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)


def _bits(steps: Floats) -> NDArray[np.uint16]:
    """Of the nearest bfloat16."""
    return ((steps.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


@functools.cache
def _hadamard(size: int) -> Floats:
    indices = np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(indices[:, None] & indices), np.float32)


@functools.cache
def _lanes() -> Floats:
    """Which of AVX2's two 16-bit sums each of 32 weights goes to."""
    return np.eye(2, dtype=np.float32)[np.arange(32) // 2 % 2]
