from typing import Any

from infermux_mlc.compiler.cpu import attention, pages, rows
from infermux_mlc.compiler.cpu.matmul import Tuning, matmul
from infermux_mlc.compiler.kernels import CacheKernels, PrimFunc
from infermux_mlc.program import Heads, Node

# These are most of TVM's time on unrolled code, and LLVM does their work anyway. Allocations that
# StorageRewrite merged would no longer be kept in registers.
_NEEDLESS_PASSES = (
    "s_tir.CompactBufferAllocation",
    "s_tir.HoistIfThenElse",
    "s_tir.InjectVirtualThread",
    "s_tir.RenormalizeSplitPattern",
    "tirx.CommonSubexprElim",
    "tirx.NarrowDataType",
    "tirx.RemoveNoOp",
    "tirx.StmtSimplify",
    "tirx.StorageRewrite",
)


class CpuKernels:
    specializes = False

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self.pass_options: dict[str, Any] = {"disabled_pass": _NEEDLESS_PASSES}

    def operation(self, node: Node, *, one_row: bool) -> PrimFunc:
        if node.packing:
            is_table = node.operation == "embedding"
            return rows.embedding(node.packing) if is_table else matmul(node.packing, self._tuning)
        if node.operation == "norm":
            return rows.norm(node.width, node.epsilon)
        if node.operation in ("add", "bias"):
            return rows.add(node.width, is_bias=node.operation == "bias")
        return {"silu": rows.silu, "wanted_rows": rows.take}[node.operation](node.width)

    def last_row(self, width: int) -> PrimFunc:
        return rows.last_row(width)

    def cache(self, heads: Heads) -> CacheKernels:
        return CacheKernels(
            append=pages.append(heads),
            prefill_new=attention.prefill_new(heads),
            prefill_cached=attention.prefill_cached(heads),
            decode=attention.decode(heads),
            merge=attention.merge(heads),
            split_and_rotate=pages.split_and_rotate(heads),
            copy_page=pages.copy_page(heads),
        )

    def schedule(self, module: Any) -> Any:
        return module
