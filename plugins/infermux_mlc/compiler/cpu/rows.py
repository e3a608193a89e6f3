"""The light kernels, which treat each token's row alone. Values are `[1, rows, width]`."""

import math
import operator
from collections.abc import Sequence

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.format.program import BLOCK, INT8_ZERO, Packing


@ir.kernel
def embedding(packing: Packing) -> None:
    """Reads rows out of the blocks that the output layer multiplies by, so that a tied table is kept once."""
    rows, width = ir.size("rows"), packing.inputs
    tokens = ir.tensor([rows], "int32")
    values, *scales = [ir.tensor(part.shape, part.dtype) for part in packing.parts("cpu")]
    out = ir.tensor([rows, width])
    together = 32 // packing.bits if packing.bits else 1

    with ir.parallel(rows) as row:
        token = ir.let(ir.index(tokens.load(row)))
        start = ir.let(token // BLOCK * (BLOCK * packing.padded_inputs // together) + token % BLOCK)
        with ir.loop(width) as at:
            value = values.load(start + at // together * BLOCK)
            if scales:  # A table is never narrower than int8.
                byte = value >> ir.cast(at % together * 8, "uint32") & tirx.const(255, "uint32")
                value = (ir.cast(byte, "float32") - float(INT8_ZERO)) * scales[0].load(token)
            out.store(row * width + at, ir.cast(value, "float32"))


def normalise(
    x: Array, out: Array, start: Expr, width: int, weights: Array, first_weight: Expr, epsilon: Expr
) -> None:
    squares = ir.Register(ir.splat(0.0, math.gcd(width, 16)))
    with ir.vectors(width) as (at, lanes):
        value = ir.let(x.load(start + at, lanes))
        squares.add(value * value)
    scale = ir.let(1.0 / tirx.sqrt(ir.reduce(squares.get(), operator.add) / float(width) + epsilon))
    with ir.vectors(width) as (at, lanes):
        normal = x.load(start + at, lanes) * ir.splat(scale, lanes)
        out.store(start + at, normal * weights.load(first_weight + at, lanes))


@ir.kernel
def norm(width: int, size: int, epsilon: float) -> None:
    """Of each run of `size` values."""
    rows = ir.size("rows")
    x, weights, out = ir.tensor([1, rows, width]), ir.tensor([size]), ir.tensor([1, rows, width])

    def body(row: Expr) -> None:
        with ir.loop(width // size) as group:
            normalise(x, out, row * width + group * size, size, weights, 0, epsilon)

    ir.each_row(rows, body)


@ir.kernel
def layer_norm(width: int, epsilon: float) -> None:
    """Its parameter holds the weights, and then the biases."""
    rows = ir.size("rows")
    x, parameter, out = ir.tensor([1, rows, width]), ir.tensor([2 * width]), ir.tensor([1, rows, width])

    def body(row: Expr) -> None:
        start, total = row * width, ir.Register(ir.splat(0.0, math.gcd(width, 16)))
        with ir.vectors(width) as (at, lanes):
            total.add(x.load(start + at, lanes))
        mean = ir.let(ir.reduce(total.get(), operator.add) / float(width))
        with ir.vectors(width) as (at, lanes):
            out.store(start + at, x.load(start + at, lanes) - ir.splat(mean, lanes))
        normalise(out, out, start, width, parameter, 0, epsilon)
        with ir.vectors(width) as (at, lanes):
            out.store(start + at, out.load(start + at, lanes) + parameter.load(width + at, lanes))

    ir.each_row(rows, body)


@ir.kernel
def columns(width: int, start: int, whole: int) -> None:
    rows = ir.size("rows")
    x, out = ir.tensor([1, rows, whole]), ir.tensor([1, rows, width])
    ir.each_row(rows, lambda row: ir.copy(x, row * whole + start, out, row * width, width))


@ir.kernel
def concatenate(widths: Sequence[int]) -> None:
    rows, whole = ir.size("rows"), sum(widths)
    *parts, out = (ir.tensor([1, rows, width]) for width in (*widths, whole))

    def body(row: Expr) -> None:
        for number, (part, width) in enumerate(zip(parts, widths, strict=True)):
            ir.copy(part, row * width, out, row * whole + sum(widths[:number]), width)

    ir.each_row(rows, body)


@ir.kernel
def take(width: int) -> None:
    rows, wanted = ir.size("rows"), ir.size("wanted")
    x, positions, out = (
        ir.tensor([1, rows, width]),
        ir.tensor([wanted], "int32"),
        ir.tensor([1, wanted, width]),
    )
    with ir.loop(wanted) as row, ir.vectors(width) as (at, lanes):
        out.store(row * width + at, x.load(ir.index(positions.load(row)) * width + at, lanes))


@ir.kernel
def last_row(width: int) -> None:
    rows = ir.size("rows")
    x, out = ir.tensor([1, rows, width]), ir.tensor([1, 1, width])
    with ir.vectors(width) as (at, lanes):
        out.store(at, x.load((rows - 1) * width + at, lanes))
