"""The arguments that TVM's paged cache calls its attention kernels with, each by name and in its order."""

from collections.abc import Mapping
from typing import Any

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr
from infermux_mlc.compiler.cpu.pages import pages_argument
from infermux_mlc.format.program import Heads

_PAGE_TABLE = ("page_starts", "page_numbers", "last_page_lengths", "part_positions", "row_positions")
_RESULTS = ("out", "log_sums")
# The cache means the last as the scores' scale, which our queries have had already. It is the only number
# that can differ between layers, so it carries the window.
_NUMBERS = ("rotates", "rope_scale", "rope_theta", "window")

DECODE = ("queries", "pages", *_PAGE_TABLE, *_RESULTS, *_NUMBERS)
PREFILL_CACHED = ("queries", "row_starts", "pages", *_PAGE_TABLE, *_RESULTS, "is_causal", *_NUMBERS)
PREFILL_NEW = (
    *("queries", "row_starts", "keys", "values", "key_starts", "row_positions", "sequence_positions"),
    *(*_RESULTS, "is_causal", *_NUMBERS),
)


def declare(
    signature: tuple[str, ...], heads: Heads, rows: Expr, sequences: Expr = None
) -> Mapping[str, Any]:
    """Makes these the arguments of the kernel that is being written."""

    def argument(name: str) -> Any:
        match name:
            case "queries" | "out":
                return ir.tensor([rows, heads.queries, heads.size])
            case "keys" | "values":
                return ir.tensor([rows, heads.keys, heads.size])
            case "log_sums":
                return ir.tensor([rows, heads.queries])
            case "pages":
                return pages_argument(heads)
            case "is_causal" | "rotates":
                return ir.scalar("int64")
            case "rope_scale" | "rope_theta":
                return ir.scalar("float32")
            case "window":
                return ir.index(ir.scalar("float32"))
        return ir.tensor(
            [sequences if name == "sequence_positions" else ir.size(name)], "int32", is_view=True
        )

    return {name: argument(name) for name in signature}


def pack_window(window: int | None) -> float:
    """Zero stands for none. A float32 holds whole numbers exactly up to 16 million."""
    return float(window or 0)
