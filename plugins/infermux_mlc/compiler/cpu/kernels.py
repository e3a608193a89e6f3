from collections.abc import Mapping
from typing import Any

from infermux_mlc.compiler.cpu import attention, elementwise, pages, rotation, rows, signatures
from infermux_mlc.compiler.cpu.matmul import matmul
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.compiler.kernels import CacheKernels, PrimFunc
from infermux_mlc.format.program import Heads, Node

# These are most of TVM's time on unrolled code, and LLVM does their work anyway. Allocations that
# StorageRewrite merged would no longer be kept in registers.
_NEEDLESS_PASSES = (
    "s_tir.CompactBufferAllocation",
    "s_tir.HoistIfThenElse",
    "s_tir.InjectPermutedLayout",
    "s_tir.InjectVirtualThread",
    "s_tir.LoopPartition",
    "s_tir.RenormalizeSplitPattern",
    "tirx.CommonSubexprElim",
    "tirx.NarrowDataType",
    "tirx.RemoveNoOp",
    "tirx.StmtSimplify",
    "tirx.StorageRewrite",
)


class CpuKernels:
    specializes = False
    slides = True
    pass_options: Mapping[str, Any] = {"disabled_pass": _NEEDLESS_PASSES}

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        match node.operation:
            case "embedding" if node.packing:
                return rows.embedding(node.packing)
            case "linear" if node.packing:
                return matmul(node.packing.format, self._tuning)
            case "norm":
                return rows.norm(node.width, node.vector_length, *node.epsilons)
            case "layer_norm":
                return rows.layer_norm(node.width, *node.epsilons)
            case "silu" | "gelu_tanh":
                return elementwise.gated(node.width, node.operation)
            case "apply" if node.function:
                return elementwise.apply(node.width, node.function)
            case "add" | "bias" | "multiply":
                return elementwise.pair(node.width, node.operation)
            case "scale":
                return elementwise.scale(node.width, node.scale)
            case "scale_by_position":
                return elementwise.scale_by_position(node.width, node.scale, node.period)
            case "columns":
                return rows.columns(node.width, node.start, *node.input_widths)
            case "concatenate":
                return rows.concatenate(node.input_widths)
            case "angles":
                return rotation.angles(node.width, node.scale)
            case "wanted_rows":
                return rows.take(node.width)
        raise NotImplementedError(f"There is no CPU kernel for {node}")

    def attention_argument(self, node: Node) -> float:
        return signatures.pack_window(node.window)

    def rotate(self, node: Node, heads: Heads, *, one_row: bool) -> PrimFunc:
        return rotation.rotate(node, heads)

    def last_row(self, width: int) -> PrimFunc:
        return rows.last_row(width)

    def cache(self, heads: Heads) -> CacheKernels:
        return CacheKernels(
            append=pages.append(heads),
            prefill_new=attention.prefill_new(heads, self._tuning),
            prefill_cached=attention.prefill_cached(heads, self._tuning),
            decode=attention.decode(heads, self._tuning),
            merge=attention.merge(heads),
            split=pages.split(heads),
            copy_page=pages.copy_page(heads),
        )

    def schedule(self, module: Any) -> Any:
        return module
