"""A matrix in each weight type, as a product and as a table of embeddings."""

from typing import Any

import attrs
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from infermux.plugin import (
    Floats,
    Matrix,
    hadamard,
    pack_nibbles,
    quantize_int4,
    quantize_int8,
    spread_weights,
    to_float16,
)
from infermux_onnxruntime.convert.writer import MICROSOFT, GraphWriter

# Larger blocks are faster, and less exact: int8 activations get one scale for each block too.
_SMALL_BLOCK, _LARGE_BLOCK, _LARGEST_BLOCK = 32, 64, 128
# Of a rotation that each layer makes at run time. Its cost grows with its size.
_SMALL_ROTATION = 16
_STEP = np.float32(1 / 127)
#: `MatMulNBits`' accuracy level for each type of activations.
ACCURACY_LEVELS = {"float32": 1, "float16": 2, "int8": 4}


@attrs.frozen(kw_only=True)
class Recipe:
    """All that decides a graph, besides the checkpoint."""

    weights: str
    activations: str
    on_gpu: bool
    #: The architecture's outliers are spread, so every matrix can have large blocks.
    is_spread: bool
    #: Of the KV cache, where that is not the type of the values between operators.
    cache_type: str | None = None

    @property
    def bits(self) -> int:
        """Of most quantised weights."""
        return 4 if self.weights == "int4" else 8

    @property
    def float_type(self) -> type[np.floating]:
        """Of the values between operators."""
        return np.float16 if self.activations == "float16" else np.float32

    def floats(self, values: Floats) -> NDArray[Any]:
        return to_float16(values) if self.activations == "float16" else values

    def stored_floats(self, weights: Floats) -> NDArray[Any]:
        return to_float16(weights) if self.weights == "float16" else weights


def quantized_parts(
    weights: Floats,
    bits: int,
    block_size: int,
    recipe: Recipe,
    sample: Floats | None = None,
    input_variances: Floats | None = None,
) -> list[NDArray[Any]]:
    """The codes, the scales and any zero points, as `MatMulNBits` and `QMoE` take them."""
    if bits == 8:
        quantized = quantize_int8(weights, block_size, input_variances=input_variances)
        codes = quantized.values.view(np.uint8)
        codes ^= 0x80  # Without zero points, the operators read bytes around 128.
    else:
        quantized = quantize_int4(weights, block_size, sample)
        codes = pack_nibbles(quantized.values)
    zero_points = [] if quantized.zero_points is None else [pack_nibbles(quantized.zero_points)]
    return [codes, recipe.floats(quantized.scales), *zero_points]


class FloatMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, recipe: Recipe, *, is_table: bool) -> None:
        self._graph = graph
        self._recipe = recipe
        self._is_table = is_table
        values = matrix.load() if is_table else matrix.load().T
        self._values = graph.constant(recipe.stored_floats(values))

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
        if self._recipe.weights == self._recipe.activations:
            return values
        return self._graph.cast(values, self._recipe.float_type)


class QuantizedMatrix:
    def __init__(self, graph: GraphWriter, matrix: Matrix, recipe: Recipe, *, is_vocabulary: bool) -> None:
        self._graph = graph
        self._recipe = recipe
        self._inputs = matrix.shape[1]
        bits = 8 if matrix.sensitive or is_vocabulary else recipe.bits
        sample = matrix.sample_inputs() if bits == 4 and matrix.sample_inputs else None
        if recipe.weights == "int4":
            # Beside the error of 4 bits, that of large blocks in 8 bits does not count. Calibration pays
            # for large blocks in the oblong matrices, which hold most of the weights.
            tolerant = bits == 8 or (sample is not None and max(matrix.shape) >= 2 * min(matrix.shape))
        else:
            tolerant = is_vocabulary or not matrix.sensitive
        large = (
            (tolerant or recipe.is_spread)
            and recipe.activations == "int8"
            and not self._inputs % _LARGE_BLOCK
        )
        self._block_size = _LARGE_BLOCK if large else _SMALL_BLOCK
        # Long rows average their errors out, once the outliers that a gate makes are spread too.
        is_long = recipe.is_spread and self._inputs > matrix.shape[0] and not self._inputs % _LARGEST_BLOCK
        if is_long:
            self._block_size = _LARGEST_BLOCK
        self._attributes = {
            "N": matrix.shape[0],
            "K": matrix.shape[1],
            "bits": bits,
            "block_size": self._block_size,
            "accuracy_level": ACCURACY_LEVELS[recipe.activations],
        }
        # A few of the head's inputs dwarf the rest, and would set the scales of their blocks. Rotating
        # the blocks of both factors spreads them out, and leaves the product as it was.
        rotated = large and is_vocabulary and not recipe.is_spread
        weights = spread_weights(matrix.load()) if rotated else matrix.load()
        self._rotation_size = _LARGE_BLOCK if rotated else 0
        if is_long and not is_vocabulary:
            self._rotation_size = _SMALL_ROTATION
            weights = (weights.reshape(-1, _SMALL_ROTATION) @ hadamard(_SMALL_ROTATION)).reshape(matrix.shape)
        self._rotation = graph.constant(hadamard(self._rotation_size)) if self._rotation_size else None
        variances = None if self._rotation else matrix.input_variances
        parts = quantized_parts(weights, bits, self._block_size, recipe, sample, variances)
        self._parts = list(map(graph.constant, parts))

    def multiply(self, x: ir.Value) -> ir.Value:
        graph = self._graph
        if self._rotation:
            x = self._join(graph.reshape(x, 0, 0, -1, self._rotation_size))
        return graph.op("MatMulNBits", x, *self._parts, domain=MICROSOFT, **self._attributes)

    def look_up(self, ids: ir.Value) -> ir.Value:
        """For 8 bits. It reads the very bytes of a tied head."""
        graph = self._graph
        values, scales = (graph.op("Gather", part, ids) for part in self._parts)
        values = graph.cast(values, self._recipe.float_type)
        values = graph.op("Sub", values, graph.constant(self._recipe.floats(np.array(128, np.float32))))
        rows = self._join(graph.op("Mul", values, graph.op("Unsqueeze", scales, graph.integers([-1]))))
        if self._inputs % self._block_size:
            rows = graph.op("Slice", rows, *map(graph.integers, ([0], [self._inputs], [2])))
        return rows

    def _join(self, blocks: ir.Value) -> ir.Value:
        """Rows from `[batch, tokens, blocks, block size]`, with the rotation done or undone."""
        if self._rotation:
            blocks = self._graph.op("MatMul", blocks, self._rotation)
        return self._graph.op("Reshape", blocks, self._graph.integers([0, 0, -1]))


class RowScaledMatrix:
    """int8 with one scale for each row of weights and one for each token, which needs spread outliers.

    The whole product is then in integers, and over many tokens about twice as fast as `MatMulNBits`.
    """

    def __init__(self, graph: GraphWriter, matrix: Matrix) -> None:
        self._graph = graph
        quantized = quantize_int8(matrix.load(), input_variances=matrix.input_variances, bounds_pairs=True)
        self._codes = graph.constant(quantized.values[:, 0].T)
        self._scales = graph.constant(quantized.scales[:, 0] * _STEP)

    @staticmethod
    def suits(matrix: Matrix, recipe: Recipe) -> bool:
        """Only many outputs repay the four operators that round the inputs."""
        outputs, inputs = matrix.shape
        return recipe.is_spread and outputs >= 4 * inputs and not matrix.sensitive

    def multiply(self, x: ir.Value) -> ir.Value:
        """`DynamicQuantizeMatMul` has one scale for all tokens, so each would depend on its neighbours."""
        graph = self._graph
        step, zero = graph.constant(np.array(_STEP)), graph.constant(np.array(128, np.uint8))
        largest = graph.op("ReduceMax", graph.op("Abs", x), graph.integers([-1]))
        codes = graph.op("QuantizeLinear", graph.op("Div", x, largest), step, zero)
        return graph.op(
            "MatMulIntegerToFloat", codes, self._codes, largest, self._scales, zero, domain=MICROSOFT
        )
