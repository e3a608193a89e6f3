"""The kernels that treat each token's row alone. Values are `[1, rows, width]`."""

from collections.abc import Callable

from tvm import te, tirx

from infermux_mlc.compiler.functions import function_of
from infermux_mlc.compiler.gpu.ir import Expr, PrimFunc, Tensor, dimension, kernel
from infermux_mlc.format.program import GROUP, INT8_ZERO, Packing


def _matrix(packing: Packing) -> tuple[list[Tensor], Callable[[Expr, Expr], Expr]]:
    """Its tensors, and the float32 weight of an output and an input."""
    parts = [te.placeholder(part.shape, part.dtype, part.name) for part in packing.parts("gpu")]

    def field(output: Expr, at: Expr, bits: int) -> Expr:
        shift = (at % (32 // bits) * bits).astype("uint32")
        mask = tirx.const(2**bits - 1, "uint32")
        return ((parts[0][output, at // (32 // bits)] >> shift) & mask).astype("float32")

    def weight(output: Expr, at: Expr) -> Expr:
        if packing.format == "int8":
            return (field(output, at, 8) - float(INT8_ZERO)) * parts[1][output, 0]
        if packing.format == "int4":
            return (field(output, at, 4) - parts[2][output, at // GROUP]) * parts[1][output, at // GROUP]
        return parts[0][output, at].astype("float32")

    return parts, weight


def embedding(packing: Packing, rows: Expr) -> PrimFunc:
    tokens, (parts, weight) = te.placeholder((rows,), "int32"), _matrix(packing)
    return kernel([tokens, *parts], (rows, packing.inputs), lambda row, i: weight(tokens[row], i))


def linear(packing: Packing, rows: Expr) -> PrimFunc:
    x, (parts, weight) = te.placeholder((1, rows, packing.inputs)), _matrix(packing)
    # The rules recognise a product of two tensors, and then inline the unpacking into it.
    shape = (packing.outputs, packing.inputs)
    matrix = parts[0] if packing.format == "float32" else te.compute(shape, weight, name="dequantize")
    k = te.reduce_axis((0, packing.inputs), "k")
    return kernel(
        [x, *parts], (1, rows, packing.outputs), lambda b, row, i: te.sum(x[b, row, k] * matrix[i, k], axis=k)
    )


def norm(rows: Expr, width: int, size: int, epsilon: float) -> PrimFunc:
    """Of each run of `size` values."""
    x, weight, k = te.placeholder((1, rows, width)), te.placeholder((size,)), te.reduce_axis((0, size), "k")
    if size == width:  # In the form that the rules give a thread block a row.
        squares = te.compute(
            (1, rows), lambda b, row: te.sum(x[b, row, k] * x[b, row, k], axis=k), name="squares"
        )
        return kernel(
            [x, weight],
            x.shape,
            lambda b, row, i: x[b, row, i] / tirx.sqrt(squares[b, row] / float(width) + epsilon) * weight[i],
        )

    def group_squares(b: Expr, row: Expr, group: Expr) -> Expr:
        return te.sum(x[b, row, group * size + k] * x[b, row, group * size + k], axis=k)

    sums = te.compute((1, rows, width // size), group_squares, name="squares")

    def value(b: Expr, row: Expr, i: Expr) -> Expr:
        return x[b, row, i] / tirx.sqrt(sums[b, row, i // size] / float(size) + epsilon) * weight[i % size]

    return kernel([x, weight], x.shape, value)


def layer_norm(rows: Expr, width: int, epsilon: float) -> PrimFunc:
    """Its parameter holds the weights, and then the biases."""
    x, parameter = te.placeholder((1, rows, width)), te.placeholder((2 * width,))
    j, k = te.reduce_axis((0, width), "j"), te.reduce_axis((0, width), "k")
    sums = te.compute((1, rows), lambda b, row: te.sum(x[b, row, j], axis=j), name="sums")

    def centred(b: Expr, row: Expr, i: Expr) -> Expr:
        return x[b, row, i] - sums[b, row] / float(width)

    squares = te.compute(
        (1, rows), lambda b, row: te.sum(centred(b, row, k) * centred(b, row, k), axis=k), name="squares"
    )

    def value(b: Expr, row: Expr, i: Expr) -> Expr:
        normal = centred(b, row, i) / tirx.sqrt(squares[b, row] / float(width) + epsilon)
        return normal * parameter[i] + parameter[width + i]

    return kernel([x, parameter], x.shape, value)


def activate(function: str, x: Expr) -> Expr:
    # Some GPUs make NaN of an infinite divisor.
    return function_of(function, x, exp=lambda power: tirx.exp(tirx.min(power, 87.0)), constant=float)


def gated(rows: Expr, width: int, function: str) -> PrimFunc:
    x = te.placeholder((1, rows, 2 * width))
    return kernel(
        [x], (1, rows, width), lambda b, row, i: activate(function, x[b, row, i]) * x[b, row, width + i]
    )


def each_value(rows: Expr, width: int, function: Callable[[Expr], Expr]) -> PrimFunc:
    x = te.placeholder((1, rows, width))
    return kernel([x], x.shape, lambda b, row, i: function(x[b, row, i]))


def pair(rows: Expr, width: int, operation: str) -> PrimFunc:
    """`add` or `multiply` of two values, or `bias`, which adds one row to all."""
    is_bias = operation == "bias"
    x, y = te.placeholder((1, rows, width)), te.placeholder((width,) if is_bias else (1, rows, width))

    def value(b: Expr, row: Expr, i: Expr) -> Expr:
        right = y[i] if is_bias else y[b, row, i]
        return x[b, row, i] * right if operation == "multiply" else x[b, row, i] + right

    return kernel([x, y], x.shape, value)


def scale_by_position(rows: Expr, width: int, growth: float, period: int) -> PrimFunc:
    x, positions = te.placeholder((1, rows, width)), te.placeholder((rows,), "int32")

    def value(b: Expr, row: Expr, i: Expr) -> Expr:
        return x[b, row, i] * (1.0 + growth * tirx.log((positions[row] // period + 1).astype("float32")))

    return kernel([x, positions], x.shape, value)


def take(rows: Expr, width: int) -> PrimFunc:
    x, positions = te.placeholder((1, dimension("tokens"), width)), te.placeholder((rows,), "int32")
    return kernel([x, positions], (1, rows, width), lambda b, row, i: x[b, positions[row], i])
