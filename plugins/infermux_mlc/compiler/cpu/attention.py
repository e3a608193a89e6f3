"""Attention over pages, with the signatures that TVM's paged cache calls.

A call covers part of a sequence, such as a shared prefix. It also gives the logarithm of its softmax's
denominator, by which `merge` weighs the parts.
"""

from collections.abc import Callable

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.pages import keys_at, pages_argument, put
from infermux_mlc.compiler.cpu.softmax import Call, Part, attend
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.program import PAGE, Heads


@ir.kernel
def decode(heads: Heads, tuning: Tuning) -> None:
    """One row a sequence."""
    rows = ir.size("rows")
    queries, pages = ir.tensor([rows, heads.queries, heads.size]), pages_argument(heads)
    part = _cached_parts()
    attend(_finish_arguments(heads, tuning, rows, queries, pages, flags=1), lambda row: part(row, row))


@ir.kernel
def prefill_cached(heads: Heads, tuning: Tuning) -> None:
    """New rows over the tokens before them."""
    rows = ir.size("rows")
    queries, starts, pages = ir.tensor([rows, heads.queries, heads.size]), _table(), pages_argument(heads)
    part = _cached_parts()
    call = _finish_arguments(heads, tuning, rows, queries, pages, flags=2)
    attend(call, lambda row: part(_sequence_of(row, starts), row))


@ir.kernel
def prefill_new(heads: Heads, tuning: Tuning) -> None:
    """New rows over each other, causally. They are not in the cache yet, so they get pages of their own."""
    rows, sequences = ir.size("rows"), ir.size("sequences")
    queries, starts = ir.tensor([rows, heads.queries, heads.size]), _table()
    keys, values = (ir.tensor([rows, heads.keys, heads.size]) for _ in range(2))
    _table(), _table(), _table(sequences)
    pages = ir.workspace(keys_at(heads, rows // PAGE + sequences, 0))
    call = _finish_arguments(heads, tuning, rows, queries, pages, flags=2)

    def part(row: Expr) -> Part:
        sequence = _sequence_of(row, starts)
        start = ir.let(ir.index(starts.load(sequence)))
        first_page = ir.let(start // PAGE + sequence)
        return Part(length=row - start + 1, place=row - start, page=lambda number: first_page + number)

    def fill(row: Expr) -> None:
        new = part(row)
        put(heads, pages, new.page(0) * PAGE + new.place, keys, values, row)

    ir.each_row(rows, fill)
    attend(call, part)


@ir.kernel
def merge(heads: Heads) -> None:
    rows = ir.size("rows")
    (out, log_sums), (other, other_log_sums) = (_results(heads, rows) for _ in range(2))

    def body(row: Expr) -> None:
        with ir.loop(heads.queries) as number:
            head = row * heads.queries + number
            ours, theirs = ir.let(log_sums.load(head)), ir.let(other_log_sums.load(head))
            top = ir.let(tirx.max(ours, theirs))
            ours, theirs = ir.let(tirx.exp(ours - top)), ir.let(tirx.exp(theirs - top))
            log_sums.store(head, top + tirx.log(ours + theirs))
            with ir.vectors(heads.size) as (offset, lanes):
                at = head * heads.size + offset
                kept = out.load(at, lanes) * ir.splat(ours / (ours + theirs), lanes)
                out.store(at, kept + other.load(at, lanes) * ir.splat(theirs / (ours + theirs), lanes))

    ir.each_row(rows, body)


def _table(length: Expr | None = None) -> Array:
    return ir.tensor([ir.size("length") if length is None else length], "int32", is_view=True)


def _results(heads: Heads, rows: Expr) -> tuple[Array, Array]:
    return ir.tensor([rows, heads.queries, heads.size]), ir.tensor([rows, heads.queries])


def _cached_parts() -> Callable[[Expr, Expr], Part]:
    """Takes the page table and the positions as the next arguments. Gives a sequence's part, for a row."""
    starts, numbers, last_lengths, part_positions, row_positions = (_table() for _ in range(5))

    def part(sequence: Expr, row: Expr) -> Part:
        first = ir.let(ir.index(starts.load(sequence)))
        full_pages = ir.index(starts.load(sequence + 1)) - first - 1
        return Part(
            length=tirx.max(full_pages * PAGE + ir.index(last_lengths.load(sequence)), ir.index(0)),
            place=ir.index(row_positions.load(row) - part_positions.load(sequence)),
            page=lambda number: ir.index(numbers.load(first + number)),
        )

    return part


def _finish_arguments(
    heads: Heads, tuning: Tuning, rows: Expr, queries: Array, pages: Array, flags: int
) -> Call:
    out, log_sums = _results(heads, rows)
    *_, scale = (ir.scalar(dtype) for dtype in ["int64"] * flags + ["float32"] * 3)
    return Call(
        heads=heads,
        tuning=tuning,
        rows=rows,
        queries=queries,
        pages=pages,
        out=out,
        log_sums=log_sums,
        window=ir.index(scale),  # See `Kernels.slides`.
    )


def _sequence_of(row: Expr, starts: Array) -> Expr:
    sequence = Register(ir.index(0))
    with ir.repeat_while(ir.index(starts.load(sequence.get() + 1)) <= row):
        sequence.add(1)
    return ir.let(sequence.get())
