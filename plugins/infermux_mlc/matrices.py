"""Packs a matrix in each weight type, as `Packing.parts` describes it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Floats, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux_mlc.program import BLOCK, GROUP, Layout, Packing


def pack(weights: Floats, packing: Packing, layout: Layout) -> list[NDArray[Any]]:
    if packing.format in ("float32", "float16"):
        values = to_float16(weights) if packing.format == "float16" else weights
        return [_in_blocks(_padded(values, packing)) if layout == "cpu" else values]
    if packing.format == "int8":
        quantized = quantize_int8(weights)
        bytes_ = _padded(quantized.values[:, 0], packing)
        if layout == "gpu":
            return [(bytes_.view(np.uint8) ^ np.uint8(128)).view("<u4"), quantized.scales]  # Offset by 128.
        return [_in_blocks(bytes_.reshape(packing.outputs, -1, 2)), _in_blocks(quantized.scales)]
    quantized = quantize_int4(weights, GROUP)
    assert quantized.zero_points is not None
    if layout == "gpu":
        words = pack_nibbles(quantized.values.reshape(packing.outputs, -1)).view("<u4")
        return [words, quantized.scales, quantized.zero_points.astype(np.float32)]
    pairs = pack_nibbles(quantized.values.reshape(packing.outputs, -1, 2, 2).swapaxes(2, 3))[..., 0]
    return [_in_blocks(pairs), _in_blocks(quantized.scales), _in_blocks(quantized.zero_points.view(np.uint8))]


def _padded(values: NDArray[Any], packing: Packing) -> NDArray[Any]:
    return np.pad(values, [(0, 0), (0, packing.padded_inputs - packing.inputs)])


def _in_blocks(values: NDArray[Any]) -> NDArray[Any]:
    """`[outputs, steps, ...]` to `[blocks, steps, BLOCK, ...]`, so that a thread reads one stream."""
    if missing := -len(values) % BLOCK:
        values = np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)])
    return values.reshape(-1, BLOCK, *values.shape[1:]).swapaxes(1, 2)
