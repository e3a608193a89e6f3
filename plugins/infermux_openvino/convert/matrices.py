"""A matrix in each weight type, as the pattern of nodes that OpenVINO folds into its compressed kernels."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import (
    Floats,
    Matrix,
    pack_nibbles,
    quantize_int4,
    quantize_int8,
    spread_weights,
    to_float16,
)
from infermux_openvino.convert.spreading import has_outliers
from infermux_openvino.convert.weight_file import WeightFile
from infermux_openvino.runtime import ops, ov

_BAND_ROWS = 4096
_GROUP_SIZE = 32
_SMALLEST_GROUP = 8  # Below this, the scales cost more than 4 bits save.
_NPU_GROUP_SIZE = 128
# Steps to try for a group's largest value: clipping it makes the steps finer for the rest.
_NPU_RANGES = (7.0, 7.5, 8.0, 8.5, 9.0)


class MatrixStore:
    """Makes each matrix's node once."""

    def __init__(
        self, weights: str, file: WeightFile, *, for_npu: bool, stream_is_spread: bool = False
    ) -> None:
        self.weights = weights
        self.file = file
        self.for_npu = for_npu
        self.spreads = weights.startswith("int") and not for_npu
        self.stream_is_spread = stream_is_spread
        self._made: dict[str, tuple[ov.Node, bool]] = {}
        self._int8: dict[str, tuple[ov.Node, Floats]] = {}  # The codes and the scales.

    def get(self, matrix: Matrix, *, few_rows: bool, reads_stream: bool) -> tuple[ov.Node, bool]:
        """The node, and whether its columns are spread. With `few_rows`, that costs next to nothing."""
        if matrix.name not in self._made:
            # Spreading twice would undo it.
            may_spread = not (reads_stream and self.stream_is_spread)
            self._made[matrix.name] = self._make(matrix, few_rows, may_spread)
        return self._made[matrix.name]

    def halves(self, matrix: Matrix) -> list[ov.Node]:
        """Nodes for the first and the last half of the rows of a matrix that `get` made, if in int8."""
        if matrix.name not in self._int8:
            return []
        codes, scales = self._int8[matrix.name]
        return list(map(_int8_node, self.file.halves(codes), np.split(scales, 2)))

    def _make(self, matrix: Matrix, few_rows: bool, may_spread: bool) -> tuple[ov.Node, bool]:
        if self.for_npu:
            return _npu_matrix_node(matrix, self.weights), False
        if not self.spreads:
            return _float_node(matrix.load(), self.weights), False
        group_size = math.gcd(matrix.shape[1], _GROUP_SIZE)
        if self.weights == "int4" and not matrix.sensitive and group_size >= _SMALLEST_GROUP:
            return _int4_node(matrix, group_size), False
        values = matrix.load()
        is_spread = may_spread and (few_rows or has_outliers(values, rows_are_mixed=self.stream_is_spread))
        codes, scales = self._write_int8(spread_weights(values) if is_spread else values, matrix)
        self._int8[matrix.name] = (codes, scales)
        return _int8_node(codes, scales), is_spread

    def _write_int8(self, values: Floats, matrix: Matrix) -> tuple[ov.Node, Floats]:
        """The codes and the scales. In bands, so that memory never holds all the codes of a vocabulary."""
        scales = np.empty((len(values), 1), np.float32)

        def codes(rows: slice) -> NDArray[np.int8]:
            quantized = quantize_int8(values[rows], input_variances=matrix.input_variances)
            scales[rows] = quantized.scales
            return quantized.values

        bands = (slice(start, start + _BAND_ROWS) for start in range(0, len(values), _BAND_ROWS))
        return self.file.constant(map(codes, bands), ov.Type.i8, matrix.shape), scales


def _int8_node(codes: ov.Node, scales: Floats) -> ov.Node:
    return ops.multiply(_widen(codes), _constant(scales))


def _float_node(values: Floats, weights: str) -> ov.Node:
    if weights == "float32":
        return _constant(values)
    widened = _widen(_constant(to_float16(values)))
    widened.get_rt_info()["decompression_0"] = ""
    return widened


def _int4_node(matrix: Matrix, group_size: int) -> ov.Node:
    sample = matrix.sample_inputs() if matrix.sample_inputs else None
    quantized = quantize_int4(matrix.load(), group_size, sample)
    assert quantized.zero_points is not None
    steps = ops.subtract(
        _widen(_nibbles(quantized.values)), _widen(_nibbles(quantized.zero_points[..., None]))
    )
    groups = ops.multiply(steps, _widen(_constant(to_float16(quantized.scales[..., None]))))
    return ops.reshape(groups, list(matrix.shape), special_zero=False)


def _npu_matrix_node(matrix: Matrix, weights: str) -> ov.Node:
    """In the form that the NPU's pipeline recognises: no zero points, and float16 scales."""
    if weights == "float16":
        return _float_node(matrix.load(), weights)
    rows, width = matrix.shape
    group_size = width if width == _NPU_GROUP_SIZE // 2 else _NPU_GROUP_SIZE  # It unpacks 64 at a time.
    if weights == "int8" or matrix.sensitive or width % group_size:
        quantized = quantize_int8(matrix.load())
        steps, scales = _constant(quantized.values[:, 0]), quantized.scales
    else:
        shape = (rows, width) if width == group_size else (rows, -1, group_size)
        values, scales = _quantize_symmetric_int4(matrix.load().reshape(shape))
        steps = _nibbles(values & 15, ov.Type.i4)
    scaled = ops.multiply(ops.convert(steps, ov.Type.f16), _constant(to_float16(scales)))
    return _widen(scaled if scales.ndim == 2 else ops.reshape(scaled, [rows, width], special_zero=False))


def _quantize_symmetric_int4(groups: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Values from -8 to 7, and for each group along the last axis the scale with the least squared error."""
    high, low = groups.max(axis=-1, keepdims=True), groups.min(axis=-1, keepdims=True)
    # The sign puts the largest value on the negative side, which has a step more.
    extent = np.where(high > -low, -high, -low)
    extent[extent == 0] = 1

    def rounded(scales: Floats) -> Floats:
        steps: Floats = np.clip(np.rint(groups / scales), -8, 7)
        return steps

    candidates = [extent / steps for steps in _NPU_RANGES]
    errors = [
        np.square(rounded(scales) * scales - groups).sum(axis=-1, keepdims=True) for scales in candidates
    ]
    best = np.choose(np.argmin(errors, axis=0), candidates)
    return rounded(best).astype(np.int8), best


def _constant(array: NDArray[Any]) -> ov.Node:
    return ov.op.Constant(np.ascontiguousarray(array), shared_memory=True)


def _nibbles(values: NDArray[np.int8], element_type: ov.Type = ov.Type.u4) -> ov.Node:
    tensor = ov.Tensor(element_type, ov.Shape(values.shape))
    tensor.data.view(np.uint8)[:] = pack_nibbles(values.reshape(-1))
    return ov.op.Constant(tensor, shared_memory=True)


def _widen(node: ov.Node) -> ov.Node:
    return ops.convert(node, ov.Type.f32)
