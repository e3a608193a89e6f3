"""A matrix in each weight type, as a product and as a table of embeddings."""

from typing import Any

import attrs
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from infermux.plugin import Floats, Matrix, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux_onnxruntime.writer import MICROSOFT, GraphWriter

# Blocks of 64 are a little faster, and half as exact.
_BLOCK_SIZE = 32
#: `MatMulNBits`' accuracy level for each type of activations.
ACCURACY_LEVELS = {"float32": 1, "float16": 2, "int8": 4}


@attrs.frozen(kw_only=True)
class Recipe:
    """All that decides a graph, besides the checkpoint."""

    weights: str
    activations: str
    on_gpu: bool

    @property
    def float_type(self) -> ir.DataType:
        """Of the values between operators, and of the KV cache."""
        return ir.DataType.FLOAT16 if self.activations == "float16" else ir.DataType.FLOAT

    def floats(self, values: Floats) -> NDArray[Any]:
        return to_float16(values) if self.activations == "float16" else values


class FloatMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, recipe: Recipe, *, is_table: bool) -> None:
        self._graph = graph
        self._recipe = recipe
        self._is_table = is_table
        values = matrix.load() if is_table else matrix.load().T
        self._values = graph.constant(to_float16(values) if recipe.weights == "float16" else values)

    def multiply(self, x: ir.Value) -> ir.Value:
        graph, weights = self._graph, self._widened(self._values)
        if not self._is_table:
            return graph.op("MatMul", x, weights)
        if not self._recipe.on_gpu:
            return graph.op("FusedMatMul", x, weights, transB=1, domain=MICROSOFT)
        batch_axis = graph.integers([0])  # WebGPU has no FusedMatMul, and Gemm takes only matrices.
        product = graph.op("Gemm", graph.op("Squeeze", x, batch_axis), weights, transB=1)
        return graph.op("Unsqueeze", product, batch_axis)

    def look_up(self, ids: ir.Value) -> ir.Value:
        return self._widened(self._graph.op("Gather", self._values, ids))

    def _widened(self, values: ir.Value) -> ir.Value:
        if self._values.dtype == self._recipe.float_type:
            return values
        return self._graph.op("Cast", values, to=self._recipe.float_type)


class QuantizedMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, recipe: Recipe, *, bits: int) -> None:
        self._graph = graph
        self._recipe = recipe
        self._inputs = matrix.shape[1]
        self._attributes = {
            "N": matrix.shape[0],
            "K": matrix.shape[1],
            "bits": bits,
            "block_size": _BLOCK_SIZE,
            "accuracy_level": ACCURACY_LEVELS[recipe.activations],
        }
        quantized = (quantize_int8 if bits == 8 else quantize_int4)(matrix.load(), _BLOCK_SIZE)
        # Without zero points, the operator reads bytes around 128.
        values = quantized.values.view(np.uint8) ^ 0x80 if bits == 8 else pack_nibbles(quantized.values)
        self._parts = [graph.constant(values), graph.constant(recipe.floats(quantized.scales))]
        if quantized.zero_points is not None:
            self._parts.append(graph.constant(pack_nibbles(quantized.zero_points)))

    def multiply(self, x: ir.Value) -> ir.Value:
        return self._graph.op("MatMulNBits", x, *self._parts, domain=MICROSOFT, **self._attributes)

    def look_up(self, ids: ir.Value) -> ir.Value:
        """For 8 bits. It reads the very bytes of a tied head."""
        graph = self._graph
        values, scales = (graph.op("Gather", part, ids) for part in self._parts)
        values = graph.op("Cast", values, to=self._recipe.float_type)  # [batch, tokens, blocks, block size]
        values = graph.op("Sub", values, graph.constant(self._recipe.floats(np.array(128, np.float32))))
        values = graph.op("Mul", values, graph.op("Unsqueeze", scales, graph.integers([-1])))
        rows = graph.op("Reshape", values, graph.integers([0, 0, -1]))
        return graph.op("Slice", rows, *map(graph.integers, ([0], [self._inputs], [2])))
