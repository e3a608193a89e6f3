from typing import Any

from infermux_mlc.compiler.cpu import attention, pages, rows
from infermux_mlc.compiler.cpu.matmul import Tuning, matmul
from infermux_mlc.compiler.kernels import CacheKernels, PrimFunc
from infermux_mlc.program import Heads, Node


class CpuKernels:
    specializes = False

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        # LLVM does both better, and merged allocations would no longer fit in registers.
        self.config = {"tirx.disable_cse_tir": True, "tirx.disable_storage_rewrite": True}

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
