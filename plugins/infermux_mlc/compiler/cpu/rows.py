"""The light kernels that normalise a row, or move its values."""

import math

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr
from infermux_mlc.compiler.cpu.task import Task, kernel


def sum_of_squares(x: Array, start: Expr, width: int) -> Expr:
    squares = ir.Register(ir.splat(0.0, math.gcd(width, 64)))
    with ir.vectors(width, 64) as (at, lanes):
        value = ir.let(x.load(start + at, lanes))
        squares.add(value * value)
    return ir.total(squares.get())


def normalise(
    x: Array, out: Array, start: Expr, width: int, weights: Array, first_weight: Expr, epsilon: Expr
) -> None:
    scale = ir.let(1.0 / tirx.sqrt(sum_of_squares(x, start, width) / float(width) + epsilon))
    with ir.vectors(width) as (at, lanes):
        normal = x.load(start + at, lanes) * ir.splat(scale, lanes)
        out.store(start + at, normal * weights.load(first_weight + at, lanes))


@kernel
def norm(task: Task, width: int, size: int, epsilon: float) -> None:
    """Of each run of `size` values."""
    x, weights, out = task.row(width), task.array(), task.row(width)
    with ir.loop(width // size) as group:
        normalise(x, out, group * size, size, weights, 0, epsilon)


@kernel
def layer_norm(task: Task, width: int, epsilon: float) -> None:
    """Its parameter holds the weights, and then the biases."""
    x, parameter, out = task.row(width), task.array(), task.row(width)
    total = ir.Register(ir.splat(0.0, math.gcd(width, 64)))
    with ir.vectors(width, 64) as (at, lanes):
        total.add(x.load(at, lanes))
    mean = ir.let(ir.total(total.get()) / float(width))
    with ir.vectors(width) as (at, lanes):
        out.store(at, x.load(at, lanes) - ir.splat(mean, lanes))
    normalise(out, out, 0, width, parameter, 0, epsilon)
    with ir.vectors(width) as (at, lanes):
        out.store(at, out.load(at, lanes) + parameter.load(width + at, lanes))


@kernel
def columns(task: Task, width: int, whole: int, size: int) -> None:
    """Of each run of `size` values in rows of `whole`, from the argument `start`."""
    x, start, out, each = task.row(whole), task.integer(), task.row(width), width * size // whole
    with ir.loop(whole // size) as group:
        ir.copy(x, group * size + start, out, group * each, each)


@kernel
def concatenate(task: Task, *widths: int) -> None:
    *parts, out = (task.row(width) for width in (*widths, sum(widths)))
    for number, (part, width) in enumerate(zip(parts, widths, strict=True)):
        ir.copy(part, 0, out, sum(widths[:number]), width)
