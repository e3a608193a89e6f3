"""Kernels that treat each value alone. Values are `[1, rows, width]`."""

from collections.abc import Callable

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.functions import function_of


def activate(function: str, x: Expr) -> Expr:
    lanes = ir.lanes_of(x)
    return function_of(function, ir.let(x), exp=ir.exp, constant=lambda number: ir.splat(number, lanes))


@ir.kernel
def gated(width: int, function: str) -> None:
    rows = ir.size("rows")
    x, out = ir.tensor([1, rows, 2 * width]), ir.tensor([1, rows, width])

    def value(row: Expr, at: Expr, lanes: int) -> Expr:
        gate, up = (x.load((2 * row + half) * width + at, lanes) for half in range(2))
        return activate(function, gate) * up

    _fill(out, rows, width, value)


@ir.kernel
def apply(width: int, function: str) -> None:
    rows = ir.size("rows")
    x, out = ir.tensor([1, rows, width]), ir.tensor([1, rows, width])
    _fill(out, rows, width, lambda row, at, lanes: activate(function, x.load(row * width + at, lanes)))


@ir.kernel
def pair(width: int, operation: str) -> None:
    """`add` or `multiply` of two values, or `bias`, which adds one row to all."""
    rows, is_bias = ir.size("rows"), operation == "bias"
    a, b = ir.tensor([1, rows, width]), ir.tensor([width] if is_bias else [1, rows, width])
    out = ir.tensor([1, rows, width])

    def value(row: Expr, at: Expr, lanes: int) -> Expr:
        left, right = a.load(row * width + at, lanes), b.load(at if is_bias else row * width + at, lanes)
        return left * right if operation == "multiply" else left + right

    _fill(out, rows, width, value)


@ir.kernel
def scale(width: int, factor: float) -> None:
    rows = ir.size("rows")
    x, out = ir.tensor([1, rows, width]), ir.tensor([1, rows, width])
    _fill(out, rows, width, lambda row, at, lanes: x.load(row * width + at, lanes) * ir.splat(factor, lanes))


@ir.kernel
def scale_by_position(width: int, growth: float, period: int) -> None:
    rows = ir.size("rows")
    x, positions = ir.tensor([1, rows, width]), ir.tensor([rows], "int32", is_view=True)
    out = ir.tensor([1, rows, width])

    def body(row: Expr) -> None:
        factor = ir.let(1.0 + growth * tirx.log(ir.cast(positions.load(row) // period + 1, "float32")))
        with ir.vectors(width) as (at, lanes):
            out.store(row * width + at, x.load(row * width + at, lanes) * ir.splat(factor, lanes))

    ir.each_row(rows, body)


def _fill(out: Array, rows: Expr, width: int, value: Callable[[Expr, Expr, int], Expr]) -> None:
    def body(row: Expr) -> None:
        with ir.vectors(width) as (at, lanes):
            out.store(row * width + at, value(row, at, lanes))

    ir.each_row(rows, body)
