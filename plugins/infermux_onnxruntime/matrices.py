"""A matrix in each weight type, as a product and as a table of embeddings."""

import numpy as np
import onnx_ir as ir

from infermux.plugin import Matrix, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux_onnxruntime.writer import MICROSOFT, GraphWriter

# Blocks of 64 are a little faster, and half as exact.
_BLOCK_SIZE = 32
#: `MatMulNBits`' accuracy level for each type of activations.
ACCURACY_LEVELS = {"float32": 1, "int8": 4}


class FloatMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, *, half: bool, is_table: bool) -> None:
        self._graph = graph
        self._half = half
        self._is_table = is_table
        values = matrix.load() if is_table else matrix.load().T
        self._values = graph.constant(to_float16(values) if half else values)

    def multiply(self, x: ir.Value) -> ir.Value:
        weights = self._widened(self._values)
        if self._is_table:
            return self._graph.op("FusedMatMul", x, weights, transB=1, domain=MICROSOFT)
        return self._graph.op("MatMul", x, weights)

    def look_up(self, ids: ir.Value) -> ir.Value:
        return self._widened(self._graph.op("Gather", self._values, ids))

    def _widened(self, values: ir.Value) -> ir.Value:
        return self._graph.op("Cast", values, to=ir.DataType.FLOAT) if self._half else values


class QuantizedMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, *, bits: int, activations: str) -> None:
        self._graph = graph
        self._inputs = matrix.shape[1]
        self._attributes = {
            "N": matrix.shape[0],
            "K": matrix.shape[1],
            "bits": bits,
            "block_size": _BLOCK_SIZE,
            "accuracy_level": ACCURACY_LEVELS[activations],
        }
        quantized = (quantize_int8 if bits == 8 else quantize_int4)(matrix.load(), _BLOCK_SIZE)
        # Without zero points, the operator reads bytes around 128.
        values = quantized.values.view(np.uint8) ^ 0x80 if bits == 8 else pack_nibbles(quantized.values)
        self._parts = [graph.constant(values), graph.constant(quantized.scales)]
        if quantized.zero_points is not None:
            self._parts.append(graph.constant(pack_nibbles(quantized.zero_points)))

    def multiply(self, x: ir.Value) -> ir.Value:
        return self._graph.op("MatMulNBits", x, *self._parts, domain=MICROSOFT, **self._attributes)

    def look_up(self, ids: ir.Value) -> ir.Value:
        """For 8 bits. It reads the very bytes of a tied head."""
        graph = self._graph
        values, scales = (graph.op("Gather", part, ids) for part in self._parts)
        values = graph.op("Cast", values, to=ir.DataType.FLOAT)  # [batch, tokens, blocks, block size]
        values = graph.op("Sub", values, graph.constant(np.array(128, np.float32)))
        values = graph.op("Mul", values, graph.op("Unsqueeze", scales, graph.integers([-1])))
        rows = graph.op("Reshape", values, graph.integers([0, 0, -1]))
        return graph.op("Slice", rows, *map(graph.integers, ([0], [self._inputs], [2])))
