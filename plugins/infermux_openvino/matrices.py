"""A matrix in each weight type, as the pattern of nodes that OpenVINO folds into its compressed kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Matrix, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux_openvino.runtime import ops, ov

_GROUP_SIZE = 32


def matrix_node(matrix: Matrix, weights: str) -> ov.Node:
    """float32 `[outputs, inputs]`, stored as `weights`."""
    if weights == "float32":
        return _constant(matrix.load())
    if weights == "float16":
        widened = _widen(_constant(to_float16(matrix.load())))
        widened.get_rt_info()["decompression_0"] = ""
        return widened
    if weights == "int8" or matrix.sensitive or matrix.shape[1] % _GROUP_SIZE:
        quantized = quantize_int8(matrix.load())
        return ops.multiply(_widen(_constant(quantized.values[:, 0])), _constant(quantized.scales))
    quantized = quantize_int4(matrix.load(), _GROUP_SIZE)
    assert quantized.zero_points is not None
    steps = ops.subtract(
        _widen(_nibbles(quantized.values)), _widen(_nibbles(quantized.zero_points[..., None]))
    )
    groups = ops.multiply(steps, _constant(quantized.scales[..., None]))
    return ops.reshape(groups, list(matrix.shape), special_zero=False)


def _constant(array: NDArray[Any]) -> ov.Node:
    return ov.op.Constant(np.ascontiguousarray(array), shared_memory=True)


def _nibbles(values: NDArray[np.int8]) -> ov.Node:
    tensor = ov.Tensor(ov.Type.u4, ov.Shape(values.shape))
    tensor.data[:] = pack_nibbles(values.reshape(-1))
    return ov.op.Constant(tensor, shared_memory=True)


def _widen(node: ov.Node) -> ov.Node:
    return ops.convert(node, ov.Type.f32)
