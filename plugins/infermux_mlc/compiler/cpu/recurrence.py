"""Recurrent layers. A task takes one part of a sequence's state through all its rows, while it is cached."""

import math

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.elementwise import activate
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.rows import sum_of_squares
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import Sequence

# Below this a state counts for nothing, and would turn denormal.
_LEAST_FADE = 1e-18


@kernel
def convolution(task: Task, width: int, taps: int, columns: int, function: str | None) -> None:
    """Of `columns` columns. Its parameter is `[taps + 1, width]`, with the biases last."""
    x, parameter, out = task.array(), task.array(), task.array()
    part, first_row, rows, state = _sequence(task, width // columns)
    with ir.vectors(columns) as (at, lanes):
        column = ir.let(part * columns + at)
        *weights, bias = (ir.let(parameter.load(tap * width + column, lanes)) for tap in range(taps + 1))
        earlier = [Register(state.load(tap * width + column, lanes)) for tap in range(taps - 1)]
        with ir.loop(rows) as row:
            place = ir.let((first_row + row) * width + column)
            values = [ir.let(value) for value in (*map(Register.get, earlier), x.load(place, lanes))]
            total = ir.sum_of([bias, *(a * b for a, b in zip(values, weights, strict=True))])
            out.store(place, activate(function, total) if function else total)
            for register, value in zip(earlier, values[1:], strict=True):
                register.set(value)
        for tap, register in enumerate(earlier):
            state.store(tap * width + column, register.get())


@kernel
def delta_rule(task: Task, key_heads: int, heads: int, key_size: int, size: int) -> None:
    """Its parameter holds the decay's rates and biases. A head's state lies in strips of columns."""
    qkv, steps, strengths, parameter, out = (task.array() for _ in range(5))
    head, first_row, rows, state = _sequence(task, heads)
    key_head, width = ir.split(head, heads // key_heads)[0], 2 * key_heads * key_size + heads * size
    with ir.loop(rows) as number:
        row = ir.let(first_row + number)
        query, key = (ir.let(row * width + (n * key_heads + key_head) * key_size) for n in range(2))
        by_query, by_key = (
            ir.let(tirx.rsqrt(sum_of_squares(qkv, at, key_size) + 1e-6)) for at in (query, key)
        )
        overlap = Register(ir.splat(0.0, math.gcd(key_size, 16)))
        with ir.vectors(key_size) as (at, lanes):
            overlap.add(qkv.load(query + at, lanes) * qkv.load(key + at, lanes))
        _, fade = _decay(steps, parameter, row, head, heads)
        strength = ir.let(activate("sigmoid", strengths.load(row * heads + head)))
        with ir.vectors(size, 4 * task.tuning.lanes) as (column, lanes):
            strip = ir.let((head * size + column) * key_size)
            recalled, read = (Register(ir.splat(0.0, lanes)) for _ in range(2))
            with ir.loop(key_size) as at:
                values = ir.let(state.load(strip + at * lanes, lanes))
                recalled.add(values * ir.splat(qkv.load(key + at), lanes))
                read.add(values * ir.splat(qkv.load(query + at), lanes))
            wanted = qkv.load(row * width + 2 * key_heads * key_size + head * size + column, lanes)
            change = wanted - recalled.get() * ir.splat(fade * by_key, lanes)
            change, fades = ir.let(change * ir.splat(strength * by_key, lanes)), ir.splat(fade, lanes)
            with ir.loop(key_size) as at:
                faded = state.load(strip + at * lanes, lanes) * fades
                state.store(strip + at * lanes, change * ir.splat(qkv.load(key + at), lanes) + faded)
            # What the query reads from the new state follows from the old one, with no third pass.
            result = read.get() * fades + change * ir.splat(ir.total(overlap.get()), lanes)
            out.store(
                (row * heads + head) * size + column, result * ir.splat(by_query * key_size**-0.5, lanes)
            )


@kernel
def selective_scan(task: Task, groups: int, heads: int, state_size: int, size: int) -> None:
    """Its parameter holds the decay's rates and biases, and the skips."""
    xbc, steps, parameter, out = (task.array() for _ in range(4))
    head, first_row, rows, state = _sequence(task, heads)
    group, width = ir.split(head, heads // groups)[0], heads * size + 2 * groups * state_size
    with ir.loop(rows) as number:
        row = ir.let(first_row + number)
        writer, reader = (
            ir.let(row * width + heads * size + (n * groups + group) * state_size) for n in range(2)
        )
        step, fade = _decay(steps, parameter, row, head, heads)
        with ir.vectors(size, 4 * task.tuning.lanes) as (column, lanes):
            strip, x = (
                ir.let((head * size + column) * state_size),
                xbc.load(row * width + head * size + column, lanes),
            )
            written = ir.let(x * ir.splat(step, lanes))
            result = Register(x * ir.splat(parameter.load(2 * heads + head), lanes))
            with ir.loop(state_size) as at:
                faded = state.load(strip + at * lanes, lanes) * ir.splat(fade, lanes)
                values = ir.let(written * ir.splat(xbc.load(writer + at), lanes) + faded)
                state.store(strip + at * lanes, values)
                result.add(values * ir.splat(xbc.load(reader + at), lanes))
            out.store((row * heads + head) * size + column, result.get())


def _sequence(task: Task, parts: int) -> tuple[Expr, Expr, Expr, Array]:
    """The task's part, and its sequence's first row, rows and state, whose offset is the next argument."""
    sequence, part = ir.split(task.number, parts)
    first_row, rows = task.field(Sequence.FIRST_ROW, sequence), task.field(Sequence.ROWS, sequence)
    return part, first_row, rows, ir.memory(task.field(Sequence.STATE, sequence) + task.integer())


def _decay(steps: Array, parameter: Array, row: Expr, head: Expr, heads: int) -> tuple[Expr, Expr]:
    """The step, and what it multiplies the state by."""
    x = ir.let(steps.load(row * heads + head) + parameter.load(heads + head))
    step = ir.let(tirx.max(x, 0.0) + tirx.call_pure_extern("float32", "log1pf", ir.exp(-tirx.abs(x))))
    fade = ir.exp(step * parameter.load(head))
    return step, ir.let(tirx.Select(fade < _LEAST_FADE, 0.0, fade))
