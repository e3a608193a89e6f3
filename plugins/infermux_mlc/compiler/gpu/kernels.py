from collections.abc import Mapping
from typing import Any

import attrs
import tvm
from tvm import te, tirx, topi
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight

from infermux_mlc.compiler.gpu import attention, rows
from infermux_mlc.compiler.gpu.ir import PrimFunc, dimension, kernel, private
from infermux_mlc.format.program import PAGE, Heads, Node


@attrs.frozen(kw_only=True)
class CacheKernels:
    """The functions that TVM's paged cache is made with."""

    append: PrimFunc
    prefill_new: PrimFunc
    prefill_cached: PrimFunc
    decode: PrimFunc
    merge: PrimFunc
    split: PrimFunc
    copy_page: PrimFunc


class GpuKernels:
    def __init__(self, target: Any) -> None:
        self._target = target
        # As in mlc-llm: that pass can leave the host's code with unbound variables.
        self.pass_options: Mapping[str, Any] = {"config": {"tirx.disable_cse_tir": True}}

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        """Takes the node's inputs, its parameters, any positions that it needs, and its result."""
        count = 1 if one_row else dimension("rows")
        match node.operation:
            case "embedding" if node.packing:
                return rows.embedding(node.packing, count)
            case "linear" if node.packing:
                return rows.linear(node.packing, count)
            case "norm":
                return rows.norm(count, node.width, node.vector_length, *node.epsilons)
            case "layer_norm":
                return rows.layer_norm(count, node.width, *node.epsilons)
            case "silu" | "gelu_tanh":
                return rows.gated(count, node.width, node.operation)
            case "apply" if function := node.function:
                return rows.each_value(count, node.width, lambda x: rows.activate(function, x))
            case "add" | "bias" | "multiply":
                return rows.pair(count, node.width, node.operation)
            case "scale":
                return rows.each_value(count, node.width, lambda x: x * node.scale)
            case "scale_by_position":
                return rows.scale_by_position(count, node.width, node.scale, node.period)
            case "columns":
                x = te.placeholder((1, count, *node.input_widths))
                return kernel([x], (1, count, node.width), lambda b, row, i: x[b, row, node.start + i])
            case "concatenate":
                parts = [te.placeholder((1, count, width)) for width in node.input_widths]
                return private([*parts, topi.concatenate(parts, axis=2)])
            case "angles":
                return attention.angles(count, node.width, node.scale)
            case "wanted_rows":
                return rows.take(count, node.width)
        raise NotImplementedError(f"There is no GPU kernel for {node}")

    def rotate(self, node: Node, heads: Heads, *, one_row: bool) -> PrimFunc:
        return attention.rotate(1 if one_row else dimension("rows"), node, heads)

    def last_row(self, width: int) -> PrimFunc:
        x = te.placeholder((1, count := dimension("rows"), width))
        return kernel([x], (1, 1, width), lambda b, _, i: x[b, count - 1, i])

    def cache(self, heads: Heads) -> CacheKernels:
        target, keys, queries, size = self._target, heads.keys, heads.queries, heads.size
        # No sliding window, and no rope scaling.
        paged: tuple[Any, ...] = (keys, queries, size, "float32", False, {})
        # With wide heads, only WebGPU's smaller tiles fit the 32 KB of shared memory that many GPUs have.
        tiled_for = target if target.kind.name == "cuda" else tvm.target.Target("webgpu")
        return CacheKernels(
            append=kv_cache._kv_cache_transpose_append(keys, size, "float32"),
            prefill_new=kv_cache._attention_prefill_ragged(
                keys, queries, size, size, "float32", {}, tiled_for
            ),
            prefill_cached=kv_cache._attention_prefill(*paged, tiled_for),
            decode=kv_cache._attention_decode(*paged, target),
            merge=attention.merge(heads),
            split=attention.split(heads),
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
