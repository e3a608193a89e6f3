"""GPU kernels: plain descriptions that TVM's rules schedule, and TVM's own paged attention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import te, tirx
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as tir

from infermux_mlc.compiler.kernels import GATE_TERMS, CacheKernels, PrimFunc
from infermux_mlc.format.program import GROUP, INT8_ZERO, PAGE, Heads, Node, Packing

Expr = Any
Tensor = Any


class GpuKernels:
    specializes = True
    slides = False

    def __init__(self, target: Any) -> None:
        self._target = target
        # As in mlc-llm: that pass can leave the host's code with unbound variables.
        self.pass_options: Mapping[str, Any] = {"config": {"tirx.disable_cse_tir": True}}

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        rows = 1 if one_row else _size("rows")
        if node.packing:
            return (_embedding if node.operation == "embedding" else _linear)(node.packing, rows)
        if node.operation == "norm":
            return _norm(rows, node.width, *node.epsilons)
        if node.operation in ("add", "bias"):
            return _add(rows, node.width, is_bias=node.operation == "bias")
        if node.operation == "angles":
            return _angles(rows, node.width, node.scale)
        if node.operation == "wanted_rows":
            return _take(rows, node.width)
        return _gated(rows, node.width, node.operation)

    def rotate(self, node: Node, heads: Heads, *, one_row: bool) -> PrimFunc:
        return _rotate(1 if one_row else _size("rows"), node, heads)

    def last_row(self, width: int) -> PrimFunc:
        x = te.placeholder((1, rows := _size("rows"), width))
        return _function([x], (1, 1, width), lambda b, _, i: x[b, rows - 1, i])

    def cache(self, heads: Heads) -> CacheKernels:
        target, keys, queries, size = self._target, heads.keys, heads.queries, heads.size
        # No sliding window, and no rope scaling.
        paged: tuple[Any, ...] = (keys, queries, size, "float32", False, {}, target)
        return CacheKernels(
            append=kv_cache._kv_cache_transpose_append(keys, size, "float32"),
            prefill_new=kv_cache._attention_prefill_ragged(keys, queries, size, size, "float32", {}, target),
            prefill_cached=kv_cache._attention_prefill(*paged),
            decode=kv_cache._attention_decode(*paged),
            merge=_merge(heads),
            split=_split(heads),
            copy_page=kv_cache._copy_single_page(keys, PAGE, size, "float32", target),
        )

    def schedule(self, module: Any) -> Any:
        rules = dlight.gpu
        passes = [
            dlight.ApplyDefaultSchedule(
                _TiledMatmul(), rules.GEMV(), rules.Reduction(), rules.GeneralReduction(), rules.Fallback()
            )
        ]
        if self._target.kind.name != "cuda":  # Many GPUs have no 64-bit integers.
            passes.append(tirx.transform.ForceNarrowIndexToInt32())
        return tvm.transform.Sequential(passes)(module)


class _TiledMatmul(dlight.gpu.Matmul):  # type: ignore[misc]
    """On Metal, TVM spends many seconds a kernel finding that its float16 matrix units do not apply."""

    def apply(self, function: PrimFunc, target: Any, tunable: bool) -> Any:
        return super().apply(
            function, tvm.target.Target("vulkan") if target.kind.name == "metal" else target, tunable
        )


def _size(name: str) -> Expr:
    return tirx.Var(name, "int64")


def _function(inputs: Sequence[Tensor], shape: Sequence[Expr], value: Callable[..., Expr]) -> PrimFunc:
    return _private([*inputs, te.compute(shape, value, name="result")])


def _private(tensors: Sequence[Tensor]) -> PrimFunc:
    return te.create_prim_func(tensors, index_dtype_override="int64").without_attr("global_symbol")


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


def _embedding(packing: Packing, rows: Expr) -> PrimFunc:
    tokens, (parts, weight) = te.placeholder((rows,), "int32"), _matrix(packing)
    return _function([tokens, *parts], (rows, packing.inputs), lambda row, i: weight(tokens[row], i))


def _linear(packing: Packing, rows: Expr) -> PrimFunc:
    x, (parts, weight) = te.placeholder((1, rows, packing.inputs)), _matrix(packing)
    # The rules recognise a product of two tensors, and then inline the unpacking into it.
    shape = (packing.outputs, packing.inputs)
    matrix = parts[0] if packing.format == "float32" else te.compute(shape, weight, name="dequantize")
    k = te.reduce_axis((0, packing.inputs), "k")
    return _function(
        [x, *parts], (1, rows, packing.outputs), lambda b, row, i: te.sum(x[b, row, k] * matrix[i, k], axis=k)
    )


def _norm(rows: Expr, width: int, epsilon: float) -> PrimFunc:
    x, weight, k = te.placeholder((1, rows, width)), te.placeholder((width,)), te.reduce_axis((0, width), "k")
    squares = te.compute(
        (1, rows), lambda b, row: te.sum(x[b, row, k] * x[b, row, k], axis=k), name="squares"
    )
    return _function(
        [x, weight],
        x.shape,
        lambda b, row, i: x[b, row, i] / tirx.sqrt(squares[b, row] / float(width) + epsilon) * weight[i],
    )


def _gated(rows: Expr, width: int, function: str) -> PrimFunc:
    x, (linear, cubic) = te.placeholder((1, rows, 2 * width)), GATE_TERMS[function]

    def value(b: Expr, row: Expr, i: Expr) -> Expr:
        gate = x[b, row, i]
        return (
            gate
            * tirx.sigmoid(gate * (linear + cubic * gate * gate) if cubic else gate)
            * x[b, row, width + i]
        )

    return _function([x], (1, rows, width), value)


def _add(rows: Expr, width: int, *, is_bias: bool) -> PrimFunc:
    x, y = te.placeholder((1, rows, width)), te.placeholder((width,) if is_bias else (1, rows, width))
    return _function([x, y], x.shape, lambda b, row, i: x[b, row, i] + (y[i] if is_bias else y[b, row, i]))


def _take(rows: Expr, width: int) -> PrimFunc:
    x, positions = te.placeholder((1, _size("tokens"), width)), te.placeholder((rows,), "int32")
    return _function([x, positions], (1, rows, width), lambda b, row, i: x[b, positions[row], i])


def _merge(heads: Heads) -> PrimFunc:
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


def _angles(rows: Expr, width: int, scale: float) -> PrimFunc:
    half = width // 2
    positions, frequencies = te.placeholder((rows,), "int32"), te.placeholder((half,))

    def value(_: Expr, row: Expr, i: Expr) -> Expr:
        angle = positions[row].astype("float32") * frequencies[i % half]
        return tirx.Select(i < half, tirx.cos(angle), tirx.sin(angle)) * scale

    return _function([positions, frequencies], (1, rows, width), value)


def _rotate(rows: Expr, node: Node, heads: Heads) -> PrimFunc:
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

    return _function([qkv, angles, *weights], qkv.shape, value)


def _split(heads: Heads) -> PrimFunc:
    rows = _size("rows")
    qkv = te.placeholder((rows, heads.count, heads.size))
    # The cache always passes these, for a rotation that the graph has done already.
    positions, rotates = te.placeholder((rows,), "int32"), _size("rotates")

    def part(first: int, count: int) -> Tensor:
        return te.compute(
            (rows, count, heads.size), lambda row, head, i: qkv[row, first + head, i], f"of_{first}"
        )

    parts = [part(0, heads.queries), *(part(heads.queries + n * heads.keys, heads.keys) for n in range(2))]
    return _private([qkv, positions, *parts, rotates])
