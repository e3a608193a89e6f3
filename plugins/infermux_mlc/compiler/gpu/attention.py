"""What TVM's paged attention needs before and after it."""

from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from infermux_mlc.compiler.gpu.ir import Expr, PrimFunc, Tensor, dimension, kernel, private
from infermux_mlc.format.program import Heads, Node


def merge(heads: Heads) -> PrimFunc:
    """Joins two parts of an attention by their sums, given as logarithms to base 2. One thread a head.

    In TVM's own, a head's threads overwrite the sum that others may not yet have read.
    """
    rows = tirx.Var("rows", "int32")
    with IRBuilder() as builder, tir.prim_func(is_private=True, s_tir=True):
        tir.func_attr({"tirx.is_scheduled": True})
        shapes = [(rows, heads.queries, heads.size), (rows, heads.queries)] * 2
        out, sums, other, other_sums = (tir.match_buffer(tir.arg("part", tir.handle()), s) for s in shapes)
        with (
            tir.thread_binding(0, rows, "blockIdx.x") as row,
            tir.thread_binding(0, heads.queries, "threadIdx.x") as head,
        ):
            top = tir.Bind(tirx.max(sums[row, head], other_sums[row, head]))
            ours, theirs = (tir.Bind(tirx.exp2(part[row, head] - top)) for part in (sums, other_sums))
            with tir.serial(0, heads.size) as i:
                mean = (out[row, head, i] * ours + other[row, head, i] * theirs) / (ours + theirs)
                tir.buffer_store(out, mean, [row, head, i])
            tir.buffer_store(sums, top + tirx.log2(ours + theirs), [row, head])
    return builder.get()


def angles(rows: Expr, width: int, scale: float) -> PrimFunc:
    half = width // 2
    positions, frequencies = te.placeholder((rows,), "int32"), te.placeholder((half,))

    def value(_: Expr, row: Expr, i: Expr) -> Expr:
        angle = positions[row].astype("float32") * frequencies[i % half]
        return tirx.Select(i < half, tirx.cos(angle), tirx.sin(angle)) * scale

    return kernel([positions, frequencies], (1, rows, width), value)


def rotate(rows: Expr, node: Node, heads: Heads) -> PrimFunc:
    size, half, k = heads.size, node.rotary_size // 2, te.reduce_axis((0, heads.size), "k")
    qkv, angles = te.placeholder((rows, heads.count, size)), te.placeholder((1, rows, node.rotary_size))
    weights = [te.placeholder((2 * size,))] if node.epsilons else []
    squares = te.compute(
        (rows, heads.count), lambda row, h: te.sum(qkv[row, h, k] * qkv[row, h, k], axis=k), name="squares"
    )

    def value(row: Expr, head: Expr, i: Expr) -> Expr:
        is_query = head < heads.queries

        def normal(i: Expr) -> Expr:
            if not weights:
                return qkv[row, head, i]
            root = tirx.sqrt(squares[row, head] / float(size) + tirx.Select(is_query, *node.epsilons))
            return qkv[row, head, i] / root * tirx.Select(is_query, weights[0][i], weights[0][size + i])

        # Not `i % half`: in a fused loop, TVM 0.26 reads `x % size % half` as `x % half`.
        pair = tirx.min(tirx.Select(i < half, i, i - half), half - 1)
        partner = tirx.Select(i < half, -normal(half + pair), normal(pair))
        turned = normal(i) * angles[0, row, pair] + partner * angles[0, row, half + pair]
        scaled = tirx.Select(i < 2 * half, turned, normal(i)) * tirx.Select(is_query, node.scale, 1.0)
        return tirx.Select(head < heads.queries + heads.keys, scaled, qkv[row, head, i])

    return kernel([qkv, angles, *weights], qkv.shape, value)


def split(heads: Heads) -> PrimFunc:
    rows = dimension("rows")
    qkv = te.placeholder((rows, heads.count, heads.size))
    # The cache always passes these, for a rotation that the graph has done already.
    positions, rotates = te.placeholder((rows,), "int32"), dimension("rotates")

    def part(first: int, count: int) -> Tensor:
        return te.compute(
            (rows, count, heads.size), lambda row, head, i: qkv[row, first + head, i], f"of_{first}"
        )

    parts = [part(0, heads.queries), *(part(heads.queries + n * heads.keys, heads.keys) for n in range(2))]
    return private([qkv, positions, *parts, rotates])
