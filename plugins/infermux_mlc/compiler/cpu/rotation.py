"""Rotary positions."""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr
from infermux_mlc.compiler.cpu.rows import normalise
from infermux_mlc.format.program import Heads, Node


@ir.kernel
def angles(width: int, scale: float) -> None:
    rows, half = ir.size("rows"), width // 2
    positions, frequencies = ir.tensor([rows], "int32", is_view=True), ir.tensor([half])
    out = ir.tensor([1, rows, width])
    with ir.loop(rows) as row, ir.loop(half) as at:
        angle = ir.let(ir.cast(positions.load(row), "float32") * frequencies.load(at))
        out.store(row * width + at, tirx.cos(angle) * scale)
        out.store(row * width + half + at, tirx.sin(angle) * scale)


@ir.kernel
def rotate(node: Node, heads: Heads) -> None:
    rows, size, half = ir.size("rows"), heads.size, node.rotary_size // 2
    qkv, turns = ir.tensor([rows, heads.count, size]), ir.tensor([1, rows, node.rotary_size])
    weights = ir.tensor([2 * size]) if node.epsilons else None
    out = ir.tensor([rows, heads.count, size])

    def body(row: Expr) -> None:
        with ir.loop(heads.queries + heads.keys) as head:
            start, is_query = ir.let(row * node.width + head * size), head < heads.queries
            scale = ir.let(tirx.Select(is_query, node.scale, 1.0))
            if weights:
                first_weight = tirx.Select(is_query, ir.index(0), ir.index(size))
                normalise(qkv, out, start, size, weights, first_weight, tirx.Select(is_query, *node.epsilons))
            source = out if weights else qkv
            with ir.vectors(half) as (at, lanes):
                places = (start + at, start + half + at)
                low, high = (ir.let(source.load(place, lanes) * ir.splat(scale, lanes)) for place in places)
                cosine, sine = (ir.let(turns.load((2 * row + n) * half + at, lanes)) for n in range(2))
                out.store(places[0], low * cosine - high * sine)
                out.store(places[1], high * cosine + low * sine)
            if size > node.rotary_size:
                with ir.vectors(size - node.rotary_size) as (at, lanes):
                    place = start + node.rotary_size + at
                    out.store(place, source.load(place, lanes) * ir.splat(scale, lanes))
        with ir.vectors(heads.keys * size) as (at, lanes):
            place = row * node.width + (heads.queries + heads.keys) * size + at
            out.store(place, qkv.load(place, lanes))

    ir.each_row(rows, body)
