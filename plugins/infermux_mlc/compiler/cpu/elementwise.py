"""Kernels that treat each value of a row alone."""

from collections.abc import Callable

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.compiler.functions import function_of
from infermux_mlc.format.call import Row


def activate(function: str, x: Expr) -> Expr:
    lanes = ir.lanes_of(x)
    return function_of(function, ir.let(x), exp=ir.exp, constant=lambda number: ir.splat(number, lanes))


@kernel
def gated(task: Task, width: int, function: str) -> None:
    x = task.row(2 * width)
    _fill(task, width, lambda at, lanes: activate(function, x.load(at, lanes)) * x.load(width + at, lanes))


@kernel
def clamped_gate(task: Task, width: int, limit: float, slope: float) -> None:
    x = task.row(2 * width)

    def value(at: Expr, lanes: int) -> Expr:
        gate, up = (ir.let(tirx.min(x.load(n * width + at, lanes), ir.splat(limit, lanes))) for n in range(2))
        up = tirx.max(up, ir.splat(-limit, lanes)) + ir.splat(1.0, lanes)
        return gate * activate("sigmoid", gate * ir.splat(slope, lanes)) * up

    _fill(task, width, value)


@kernel
def apply(task: Task, width: int, function: str) -> None:
    x = task.row(width)
    _fill(task, width, lambda at, lanes: activate(function, x.load(at, lanes)))


@kernel
def pair(task: Task, width: int, operation: str) -> None:
    """`add` or `multiply` of two rows; or `bias` or `weigh`, which do the same with one row for all."""
    a, b = task.row(width), task.row(width) if operation in ("add", "multiply") else task.array()

    def value(at: Expr, lanes: int) -> Expr:
        left, right = a.load(at, lanes), b.load(at, lanes)
        return left + right if operation in ("add", "bias") else left * right

    _fill(task, width, value)


@kernel
def scale(task: Task, width: int) -> None:
    """The factor comes as the bits of a float32, since it may differ in each layer."""
    x, factor = task.row(width), ir.bits_as(ir.cast(task.integer(), "int32"), "float32")
    _scale(x, task.row(width), 0, width, factor)


@kernel
def scale_by_position(task: Task, width: int, growth: float, period: int) -> None:
    periods, _ = ir.split(task.field(Row.POSITION, task.number), period)
    _scale(
        task.row(width), task.row(width), 0, width, 1.0 + growth * tirx.log(ir.cast(periods + 1, "float32"))
    )


@kernel
def multiply_groups(task: Task, width: int, size: int) -> None:
    x, factors, out = task.row(width), task.row(width // size), task.row(width)
    with ir.loop(width // size) as group:
        _scale(x, out, group * size, size, factors.load(group))


def _scale(x: Array, out: Array, start: Expr, count: int, factor: Expr) -> None:
    factor = ir.let(factor)
    with ir.vectors(count) as (at, lanes):
        out.store(start + at, x.load(start + at, lanes) * ir.splat(factor, lanes))


def _fill(task: Task, width: int, value: Callable[[Expr, int], Expr]) -> None:
    out = task.row(width)
    with ir.vectors(width) as (at, lanes):
        out.store(at, value(at, lanes))
