"""Packs a matrix in each weight type, as `Packing.parts` describes it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Floats, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux_mlc.convert.panels import Bytes, centred_blocks, lay_out, pack_blocks
from infermux_mlc.format.program import BLOCK, GROUP, INT8_ZERO, Layout, Packing


def pack(weights: Floats, packing: Packing, layout: Layout) -> list[NDArray[Any]]:
    parts = zip(_by_output(weights, packing, layout), packing.parts(layout), strict=True)
    narrowed = (to_float16(a) if part.dtype == "float16" else np.asarray(a, part.dtype) for a, part in parts)
    return [_in_blocks(array) if layout == "cpu" else array for array in narrowed]


def _by_output(weights: Floats, packing: Packing, layout: Layout) -> list[NDArray[Any]]:
    if packing.format == "int8":
        quantized = quantize_int8(weights)
        unsigned = _padded(quantized.values[:, 0], packing).view(np.uint8) ^ np.uint8(INT8_ZERO)
        return [unsigned.view("<u4"), quantized.scales]
    if packing.format == "int4":
        quantized = quantize_int4(weights, GROUP)
        assert quantized.zero_points is not None
        words = pack_nibbles(quantized.values.reshape(packing.outputs, -1)).view("<u4")
        return [words, quantized.scales, quantized.zero_points]
    return [_padded(weights, packing) if layout == "cpu" else weights]


def _padded(values: NDArray[Any], packing: Packing) -> NDArray[Any]:
    missing = packing.padded_inputs - packing.inputs
    return np.pad(values, [(0, 0), (0, missing)]) if missing else values


def _in_blocks(values: NDArray[Any]) -> NDArray[Any]:
    """`[outputs, columns]` to `[blocks, columns, BLOCK]`, so that a thread reads one stream."""
    if missing := -len(values) % BLOCK:
        values = np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])
    return values.reshape(-1, BLOCK, *values.shape[1:]).swapaxes(1, 2)


def to_panels(parts: Sequence[NDArray[Any]], packing: Packing) -> Bytes:
    """From the CPU's parts, with the same values."""
    values, *scaling = (part.swapaxes(1, 2).reshape(-1, part.shape[1])[: packing.outputs] for part in parts)
    panels = packing.panels
    if not panels.is_quantised:
        return lay_out(panels, values)
    codes = np.ascontiguousarray(values).view(np.uint8)
    if packing.format == "int8":
        return lay_out(panels, codes, scaling[0].repeat(panels.stretches(packing.inputs), axis=1))
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1, GROUP)
    return pack_blocks(centred_blocks(nibbles, scaling[0].astype(np.float32), scaling[1]), panels)
