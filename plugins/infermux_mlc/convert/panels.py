"""Rounds a matrix for the CPU's kernels, and lays it out as `format/panels.py` describes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Blocks, Floats, quantize_int4, to_float16
from infermux_mlc.format.panels import GROUP, PANEL, Panels

Bytes = NDArray[np.uint8]

# Temporaries of this many values stay in the CPU's cache.
_BAND_VALUES = 1 << 17


def pack_floats(weights: Floats, panels: Panels) -> Bytes:
    return lay_out(
        panels, to_float16(weights) if panels.kind == "float16" else np.asarray(weights, np.float32)
    )


def pack_blocks(blocks: Blocks, panels: Panels) -> Bytes:
    codes = blocks.codes.reshape(len(blocks.codes), -1).view(np.uint8) + np.uint8(panels.zero)
    scaling = [blocks.scales, *([] if blocks.offsets is None else [blocks.offsets])]
    repeats = blocks.codes.shape[2] // GROUP
    return lay_out(panels, codes, *(to_float16(part.repeat(repeats, axis=1)) for part in scaling))


def round_to_blocks(weights: Floats) -> Blocks:
    """Of 4 bits, with offsets."""
    rounded = quantize_int4(weights, GROUP)
    assert rounded.zero_points is not None
    return centred_blocks(rounded.values, rounded.scales, rounded.zero_points)


def centred_blocks(values: NDArray[Any], scales: Floats, zeros: NDArray[Any]) -> Blocks:
    """From values of 0 to 15, and their zero points."""
    offsets = (8 - zeros.astype(np.float32)) * scales
    return Blocks(codes=values.astype(np.int8) - np.int8(8), scales=scales, offsets=offsets)


def lay_out(panels: Panels, values: NDArray[Any], *scaling: NDArray[Any]) -> Bytes:
    """From `[outputs, inputs]` floats or bytes, and any `[outputs, runs]` scales and offsets."""
    packed = np.empty(panels.shape(*values.shape), np.uint8)
    stretches = packed.shape[1]
    for rows in bands(values):
        band = _padded(values[rows], stretches * panels.stretch)
        if panels.is_quantised:
            band = band.view("<u4")
        if panels.bits == 4:
            band = band[:, 0::2] | band[:, 1::2] << 4
        parts = [band, *(_padded(part[rows], stretches * panels.runs) for part in scaling)]
        by_panel = (part.reshape(-1, PANEL, stretches, part.shape[1] // stretches) for part in parts)
        pieces = [np.ascontiguousarray(part.transpose(0, 2, 3, 1)).view(np.uint8) for part in by_panel]
        target = packed[rows.start // PANEL : rows.stop // PANEL]
        np.concatenate([piece.reshape(len(target), stretches, -1) for piece in pieces], axis=2, out=target)
    return packed


def bands(values: NDArray[Any]) -> Iterator[slice]:
    """Of whole panels."""
    step = PANEL * max(1, _BAND_VALUES // (PANEL * values.shape[1]))
    return (slice(start, start + step) for start in range(0, len(values), step))


def _padded(values: NDArray[Any], width: int) -> NDArray[Any]:
    missing = [(0, -len(values) % PANEL), (0, width - values.shape[1])]
    return np.pad(values, missing) if any(map(any, missing)) else np.ascontiguousarray(values)
