"""The light kernels, which treat each token's row alone. Values are `[1, rows, width]`."""

import math
import operator

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.kernels import GATE_TERMS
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
def norm(width: int, epsilon: float) -> None:
    rows = ir.size("rows")
    x, weights, out = ir.tensor([1, rows, width]), ir.tensor([width]), ir.tensor([1, rows, width])
    ir.each_row(rows, lambda row: normalise(x, out, row * width, width, weights, 0, epsilon))


@ir.kernel
def gated(width: int, function: str) -> None:
    rows, (linear, cubic) = ir.size("rows"), GATE_TERMS[function]
    x, out = ir.tensor([1, rows, 2 * width]), ir.tensor([1, rows, width])

    def body(row: Expr) -> None:
        with ir.vectors(width) as (at, lanes):
            gate, up = ir.let(x.load(2 * row * width + at, lanes)), x.load((2 * row + 1) * width + at, lanes)
            slope = ir.splat(-linear, lanes)
            if cubic:
                slope -= ir.splat(cubic, lanes) * gate * gate
            out.store(row * width + at, gate / (ir.splat(1.0, lanes) + ir.exp(gate * slope)) * up)

    ir.each_row(rows, body)


@ir.kernel
def add(width: int, *, is_bias: bool) -> None:
    rows = ir.size("rows")
    a, b = ir.tensor([1, rows, width]), ir.tensor([width] if is_bias else [1, rows, width])
    out = ir.tensor([1, rows, width])

    def body(row: Expr) -> None:
        with ir.vectors(width) as (at, lanes):
            here = row * width + at
            out.store(here, a.load(here, lanes) + b.load(at if is_bias else here, lanes))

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
