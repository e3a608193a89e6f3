"""Rotary positions."""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.rows import normalise
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import Row


@kernel
def angles(task: Task, width: int, scale: float) -> None:
    frequencies, out, half = task.array(), task.row(width), width // 2
    position = ir.cast(task.field(Row.POSITION, task.number), "float32")
    with ir.loop(half) as at:
        angle = ir.let(position * frequencies.load(at))
        out.store(at, tirx.cos(angle) * scale)
        out.store(half + at, tirx.sin(angle) * scale)


@kernel
def rotate(
    task: Task, queries: int, keys: int, size: int, rotary_size: int, query_scale: float, *epsilons: float
) -> None:
    """Normalises and rotates the queries and keys, and scales the queries. The values stay as they are."""
    width, half = (queries + 2 * keys) * size, rotary_size // 2
    qkv, turns = task.row(width), task.row(rotary_size)
    weights, out = task.array() if epsilons else None, task.row(width)
    with ir.loop(queries + keys) as head:
        start, is_query = ir.let(head * size), head < queries
        scale = ir.let(tirx.Select(is_query, query_scale, 1.0))
        if weights:
            first_weight = tirx.Select(is_query, ir.index(0), ir.index(size))
            epsilon = tirx.Select(is_query, epsilons[0], epsilons[-1])
            normalise(qkv, out, start, size, weights, first_weight, epsilon)
        source = out if weights else qkv
        with ir.vectors(half) as (at, lanes):
            places = (start + at, start + half + at)
            low, high = (ir.let(source.load(place, lanes) * ir.splat(scale, lanes)) for place in places)
            cosine, sine = (ir.let(turns.load(n * half + at, lanes)) for n in range(2))
            out.store(places[0], low * cosine - high * sine)
            out.store(places[1], high * cosine + low * sine)
        if size > rotary_size:
            with ir.vectors(size - rotary_size) as (at, lanes):
                place = start + rotary_size + at
                out.store(place, source.load(place, lanes) * ir.splat(scale, lanes))
    if keys:
        ir.copy(qkv, (queries + keys) * size, out, (queries + keys) * size, keys * size)
