"""Rounds weights to 8 or 4 bits, a band of rows at a time so that temporaries stay in the CPU's cache."""

from collections.abc import Iterator
from functools import partial

import attrs
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats
from infermux.models.error_feedback import ErrorFeedback
from infermux.models.spread_rounding import SpreadRounding

_BAND_VALUES = 1 << 17
# Shares of a group's range to try: clipping the extremes makes the steps finer for the rest.
_INT4_RANGES = (1.0, 0.96, 0.92, 0.88)


@attrs.frozen(kw_only=True)
class Quantized:
    """`weights ≈ (values - zero_points) * scales`, in groups along each row, which is padded with zeros."""

    #: `[rows, groups, group size]`
    values: NDArray[np.int8]
    #: `[rows, groups]`
    scales: Floats
    #: `[rows, groups]`, or `None` for zeros.
    zero_points: NDArray[np.int8] | None = None


def quantize_int8(
    weights: Floats,
    group_size: int | None = None,
    *,
    input_variances: Floats | None = None,
    bounds_pairs: bool = False,
) -> Quantized:
    """Symmetric, from -127 to 127. Without `group_size`, each row is one group.

    With the matrix's `input_variances`, later columns make up for the errors of earlier ones. With
    `bounds_pairs`, each pair of columns also sums to within 128 of zero: x86 CPUs without VNNI add a pair's
    products with unsigned bytes in 16 bits, which more would overflow.
    """
    width = weights.shape[1]
    groups = _grouped(weights, group_size or width)
    rounding = None if input_variances is None else SpreadRounding(input_variances)
    values = np.empty(groups.shape, np.int8)
    scales = np.empty(groups.shape[:2], np.float32)
    for band in _bands(groups):
        largest = np.abs(groups[band]).max(axis=-1)
        if bounds_pairs:
            largest = np.maximum(largest, np.abs(np.add(*_pairs(groups[band]))).max(axis=-1, initial=0))
        scales[band] = np.where(largest > 1e-30, largest / 127, 1)
        steps = np.divide(groups[band], scales[band][..., None], order="C")
        if rounding:
            unpadded = steps.reshape(len(steps), -1)[:, :width]
            unpadded[:] = rounding.round(unpadded, 127)
        np.rint(steps, out=steps)
        if bounds_pairs:
            first, second = _pairs(steps)
            second.clip(-128 - first, 128 - first, out=second)
        values[band] = steps
    return Quantized(values=values, scales=scales)


def quantize_int4(weights: Floats, group_size: int, sample: Floats | None = None) -> Quantized:
    """Asymmetric, from 0 to 15, with each group's scale searched for the least squared error.

    With the matrix's `sample_inputs`, later groups make up for the errors of earlier ones.
    """
    groups = _grouped(weights, group_size)
    values = np.empty(groups.shape, np.int8)
    scales = np.empty(groups.shape[:2], np.float32)
    zero_points = np.empty(groups.shape[:2], np.int8)

    def round_groups(chosen: Floats, places: tuple[slice, slice]) -> None:
        # One group a column: NumPy reduces much faster across rows than along short ones.
        columns = np.ascontiguousarray(chosen.reshape(-1, group_size).T)
        scale, zero = _search_int4(columns)
        values[places] = (_steps(columns, scale, zero) + zero).T.reshape(values[places].shape)
        scales[places] = scale.reshape(scales[places].shape)
        zero_points[places] = zero.reshape(scales[places].shape)

    def round_block(rows: slice, block: Floats, columns: slice) -> Floats:
        group = columns.start // group_size
        round_groups(block, (rows, slice(group, group + 1)))
        return (values[rows, group] - zero_points[rows, group, None]) * scales[rows, group, None]

    if sample is None:
        for band in _bands(groups):
            round_groups(groups[band], (band, slice(None)))
    else:
        feedback = ErrorFeedback(_grouped(sample, group_size).reshape(len(sample), -1), group_size)
        for band in _bands(groups[:, :1]):
            feedback.round(groups[band].reshape(len(groups[band]), -1), partial(round_block, band))
    return Quantized(values=values, scales=scales, zero_points=zero_points)


def pack_nibbles(values: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Two 4-bit values a byte along the last axis, the first in the low half."""
    if values.shape[-1] % 2:
        values = np.concatenate([values, np.zeros_like(values[..., :1])], axis=-1)
    return (values[..., 0::2] | (values[..., 1::2] << 4)).view(np.uint8)


def to_float16(weights: Floats) -> NDArray[np.float16]:
    """Refuses weights that would overflow."""
    if max(weights.max(), -weights.min()) > np.finfo(np.float16).max:
        raise ModelError("Some weights are too large for float16. Use weights='float32' or 'int8'.")
    return weights.astype(np.float16)


def _search_int4(columns: Floats) -> tuple[Floats, Floats]:
    low, high = np.minimum(columns.min(axis=0), 0), np.maximum(columns.max(axis=0), 0)
    span = np.maximum(high - low, np.float32(1e-30))
    zero = np.rint(-15 * low / span)
    best_scale, best_error = span / 15, np.full_like(span, np.inf)
    for share in _INT4_RANGES:
        steps = _steps(columns, span * (share / 15), zero)
        # The least-squares scale for these roundings.
        fitted = (steps * columns).sum(axis=0) / np.maximum((steps * steps).sum(axis=0), 1)
        scale = np.where(fitted > 0, fitted, best_scale)
        error = np.square(_steps(columns, scale, zero) * scale - columns).sum(axis=0)
        best_scale, best_error = (
            np.where(error < best_error, scale, best_scale),
            np.minimum(error, best_error),
        )
    return best_scale, zero


def _steps(columns: Floats, scale: Floats, zero: Floats) -> Floats:
    steps: Floats = np.minimum(np.maximum(np.rint(columns / scale), -zero), 15 - zero)
    return steps


def _grouped(weights: Floats, group_size: int) -> Floats:
    if padding := -weights.shape[1] % group_size:
        weights = np.pad(weights, [(0, 0), (0, padding)])
    return weights.reshape(len(weights), -1, group_size)


def _pairs(groups: Floats) -> tuple[Floats, Floats]:
    return groups[..., :-1:2], groups[..., 1::2]


def _bands(groups: Floats) -> Iterator[slice]:
    rows = max(1, _BAND_VALUES // groups[0].size)
    return (slice(start, start + rows) for start in range(0, len(groups), rows))
