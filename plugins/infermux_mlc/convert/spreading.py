"""Rounds a matrix after spreading it with a Hadamard matrix `h`: `x @ w.T` is `(x @ h) @ (w @ h).T / n`.

That mixes each outlier with its neighbours, in weights and inputs alike. Both are then close to normal, so
one scale serves hundreds of values, and 8 bits do for the inputs.
"""

import functools

import numpy as np

from infermux.plugin import ErrorFeedback, Floats
from infermux_mlc.convert.panels import Bytes, bands, lay_out
from infermux_mlc.format.panels import LEVELS, WEIGHT_NORM, Panels

# Added to each column's share, since an input that the sample leaves idle may be used by another text.
_UNSEEN = 0.02
# Columns that are rounded at once, and as many as they and their errors take in the cache.
_FEEDBACK_BLOCK, _FEEDBACK_WIDTH = 64, 256
_LEVELS = np.array(LEVELS, np.float32)
_DEVIATION = 21.2  # Of the normal distribution that `LEVELS` suit.
# The nearest level for each half of a unit, from -64 on.
_NEAREST = np.abs(np.arange(-63.75, 64, 0.5)[:, None] - _LEVELS).argmin(axis=1).astype(np.uint8)


def pack_spread(weights: Floats, panels: Panels, sample: Floats | None = None) -> tuple[Bytes, Floats]:
    """The matrix, and the factors for its inputs. A `sample` of those helps 8 bits, and 4 need one."""
    inputs = weights.shape[1]
    width = panels.stretches(inputs) * panels.stretch
    # Without random signs, inputs that are mostly positive would gather in one place.
    gains = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), width)
    if sample is not None:
        gains[:inputs] *= _balance(weights, sample)
    codes = np.empty((len(weights), width), np.uint8)
    scales = np.empty((len(weights), width // panels.stretch), np.float32)
    feedback = None
    if sample is not None and panels.bits == 4:
        feedback = ErrorFeedback(_spread(sample, 1 / gains, panels), _FEEDBACK_BLOCK)
    for rows in bands(weights if feedback is None else weights[:, :_FEEDBACK_WIDTH]):
        runs = _spread(weights[rows], gains, panels).reshape(*scales[rows].shape, -1)
        codes[rows], scales[rows] = _round_to_8(runs) if feedback is None else _round_to_4(runs, feedback)
    bfloat16 = (scales.view(np.uint32) >> 16).astype(np.uint16)
    return lay_out(panels, codes, bfloat16), 1 / (gains * panels.hadamard_size)


def _spread(values: Floats, gains: Floats, panels: Panels) -> Floats:
    padded, mixer = np.zeros((len(values), len(gains)), np.float32), _hadamard(panels.hadamard_size)
    np.multiply(values, gains[: values.shape[1]], out=padded[:, : values.shape[1]])
    return (padded.reshape(-1, len(mixer)) @ mixer).reshape(padded.shape)


def _balance(weights: Floats, sample: Floats) -> Floats:
    """Gains that make each column as large as its input, which gives the least error after spreading."""
    # Every token counts alike: the first has inputs hundreds of times the others'.
    sample = sample / np.maximum(np.linalg.norm(sample, axis=1, keepdims=True), 1e-20)
    squares = (np.einsum("ij,ij->j", x, x) for x in (sample, weights))
    inputs, columns = (x / (x.mean() + 1e-30) + _UNSEEN for x in squares)
    return np.asarray((inputs / columns) ** 0.25, np.float32)


def _round_to_8(runs: Floats) -> tuple[Bytes, Floats]:
    """Of `[rows, runs, inputs]`."""
    norms = np.sqrt((np.square(runs).reshape(-1, 32) @ _lanes()).reshape(*runs.shape[:2], -1).max(axis=2))
    # Rounding adds at most 2 to the norm of 16 values.
    steps = _bfloat16(np.maximum(np.abs(runs).max(axis=2) / 127, norms / (WEIGHT_NORM - 2)))
    return (runs / steps[..., None] + np.float32(128.5)).astype(np.uint8).reshape(len(runs), -1), steps


def _round_to_4(runs: Floats, feedback: ErrorFeedback) -> tuple[Bytes, Floats]:
    steps = _bfloat16(np.sqrt(np.einsum("ijk,ijk->ij", runs, runs) / runs.shape[2]) / _DEVIATION)
    codes = np.empty((len(runs), runs[0].size), np.uint8)

    def round_block(block: Floats, columns: slice) -> Floats:
        step = steps[:, columns.start // runs.shape[2], None]
        codes[:, columns] = nearest = _NEAREST.take(
            np.clip(block * (2 / step) + 128, 0, 255).astype(np.uint8)
        )
        return np.asarray(_LEVELS.take(nearest) * step)

    feedback.round(runs.reshape(codes.shape), round_block)
    return codes, steps


def _bfloat16(steps: Floats) -> Floats:
    """Rounded up, so that no code outgrows its range."""
    bits = np.maximum(steps, np.float32(1e-30)).view(np.uint32)
    return np.asarray(((bits + 0xFFFF) & 0xFFFF0000).view(np.float32))


@functools.cache
def _hadamard(size: int) -> Floats:
    indices = np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(indices[:, None] & indices), np.float32)


@functools.cache
def _lanes() -> Floats:
    """Which of AVX2's two 16-bit sums each of 32 weights goes to."""
    return np.eye(2, dtype=np.float32)[np.arange(32) // 2 % 2]
