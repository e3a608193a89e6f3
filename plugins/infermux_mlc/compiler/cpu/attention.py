"""Attention over pages, with the signatures that TVM's paged cache calls.

A call covers part of a sequence, such as a shared prefix. It also gives the logarithm of its softmax's
denominator, by which `merge` weighs the parts.
"""

import functools
import operator
from collections.abc import Callable

import attrs
from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.pages import keys_at, pages_argument, put, values_at
from infermux_mlc.program import PAGE, Heads

_NEVER = -1e30
# In prefill, up to this many query heads share each load of their keys and values.
_MOST_HEADS_TOGETHER = 4
# Floats of the output that are summed in registers at once.
_SUMS = 64


@attrs.frozen(kw_only=True)
class _Call:
    heads: Heads
    rows: Expr
    queries: Array
    pages: Array
    out: Array
    log_sums: Array
    scale: Expr


#: For a row: how many tokens it attends to, and the page that holds each `PAGE` of them.
_Context = Callable[[Expr], tuple[Expr, Callable[[Expr], Expr]]]


@ir.kernel
def decode(heads: Heads) -> None:
    """One row a sequence."""
    rows = ir.size("rows")
    queries, pages = ir.tensor([rows, heads.queries, heads.size]), pages_argument(heads)
    context = _page_table(rows)
    _table(), _table()  # Positions, for kernels that rotate as they go.
    _attend(_finish_arguments(heads, rows, queries, pages, flags=1), context, together=1)


@ir.kernel
def prefill_cached(heads: Heads) -> None:
    """New rows over the tokens before them."""
    rows, sequences = ir.size("rows"), ir.size("sequences")
    queries, starts, pages = ir.tensor([rows, heads.queries, heads.size]), _table(), pages_argument(heads)
    context = _page_table(sequences)
    _table(), _table()
    call = _finish_arguments(heads, rows, queries, pages, flags=2)
    _attend(call, lambda row: context(_sequence_of(row, starts)), _heads_together(heads))


@ir.kernel
def prefill_new(heads: Heads) -> None:
    """New rows over each other, causally. They are not in the cache yet, so they get pages of their own."""
    rows, sequences = ir.size("rows"), ir.size("sequences")
    queries, starts = ir.tensor([rows, heads.queries, heads.size]), _table()
    keys, values = (ir.tensor([rows, heads.keys, heads.size]) for _ in range(2))
    _table(), _table(), _table(sequences)
    pages = ir.workspace(keys_at(heads, rows // PAGE + sequences, 0))
    call = _finish_arguments(heads, rows, queries, pages, flags=2)

    def context(row: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
        sequence = _sequence_of(row, starts)
        start = ir.let(ir.index(starts.load(sequence)))
        return row - start + 1, lambda number: start // PAGE + sequence + number

    def fill(row: Expr) -> None:
        length, page = context(row)
        put(heads, pages, page(0) * PAGE + length - 1, keys, values, row)

    ir.each_row(rows, fill)
    _attend(call, context, _heads_together(heads))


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


def _page_table(sequences: Expr) -> _Context:
    starts, numbers, last_lengths = _table(), _table(), _table(sequences)

    def context(sequence: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
        first = ir.let(ir.index(starts.load(sequence)))
        full_pages = ir.index(starts.load(sequence + 1)) - first - 1
        length = tirx.max(full_pages * PAGE + ir.index(last_lengths.load(sequence)), ir.index(0))
        return length, lambda number: ir.index(numbers.load(first + number))

    return context


def _finish_arguments(heads: Heads, rows: Expr, queries: Array, pages: Array, flags: int) -> _Call:
    out, log_sums = _results(heads, rows)
    *_, scale = (ir.scalar(dtype) for dtype in ["int64"] * flags + ["float32"] * 3)
    return _Call(
        heads=heads, rows=rows, queries=queries, pages=pages, out=out, log_sums=log_sums, scale=scale
    )


def _sequence_of(row: Expr, starts: Array) -> Expr:
    sequence = Register(ir.index(0))
    with ir.repeat_while(ir.index(starts.load(sequence.get() + 1)) <= row):
        sequence.add(1)
    return ir.let(sequence.get())


def _heads_together(heads: Heads) -> int:
    return max(n for n in range(1, _MOST_HEADS_TOGETHER + 1) if heads.queries // heads.keys % n == 0)


def _attend(call: _Call, context: _Context, together: int) -> None:
    """A softmax that is rescaled page by page, so that no row of scores is ever stored."""
    heads, size = call.heads, call.heads.size
    with ir.parallel(heads.queries // together * call.rows) as task:
        head, turn = ir.let(task // call.rows * together), ir.let(task % call.rows)
        # Early rows see fewer tokens, so each thread takes rows from both ends.
        row = ir.let(tirx.Select(turn % 2 == 0, turn // 2, call.rows - 1 - turn // 2))
        length, page_of = context(row)
        length, first = ir.let(length), ir.let(row * heads.queries + head)
        key_head = ir.let(head // (heads.queries // heads.keys))
        tops = [Register(ir.splat(_NEVER, 1)) for _ in range(together)]
        sums = [Register(ir.splat(0.0, PAGE)) for _ in range(together)]
        weights, outputs = ir.local(together * PAGE), ir.local(together * size)
        with ir.vectors(together * size) as (at, lanes):
            outputs.store(at, ir.splat(0.0, lanes))
        with ir.loop((length + PAGE - 1) // PAGE) as number:
            page, used = ir.let(page_of(number)), ir.let(tirx.min(length - number * PAGE, ir.index(PAGE)))
            is_used = ir.let(tirx.Ramp(0, 1, PAGE)) < ir.splat(ir.cast(used, "int32"), PAGE)
            fades = []
            for each, raw in enumerate(_scores(call, first, together, page, key_head)):
                scores = ir.let(
                    tirx.Select(is_used, raw * ir.splat(call.scale, PAGE), ir.splat(_NEVER, PAGE))
                )
                top = ir.let(tirx.max(tops[each].get(), ir.reduce(scores, tirx.max)))
                fades.append(ir.exp(tops[each].get() - top))
                shares = ir.exp(scores - ir.splat(top, PAGE))
                tops[each].set(top)
                sums[each].set(sums[each].get() * ir.splat(fades[each], PAGE) + shares)
                weights.store(each * PAGE, shares)
            _add_values(call, outputs, weights, fades, values_at(heads, page, key_head), used)
        for each in range(together):
            total = ir.let(tirx.max(ir.reduce(sums[each].get(), operator.add), 1e-30))  # Zero with no tokens.
            call.log_sums.store(first + each, tops[each].get() + tirx.log(total))
            with ir.vectors(size) as (at, lanes):
                mean = outputs.load(each * size + at, lanes) * ir.splat(1.0 / total, lanes)
                call.out.store((first + each) * size + at, mean)


def _scores(call: _Call, first: Expr, together: int, page: Expr, key_head: Expr) -> list[Expr]:
    size = call.heads.size
    chains = 4 if together == 1 and size % 4 == 0 else 2 if together < 3 else 1
    sums = [[Register(ir.splat(0.0, PAGE)) for _ in range(chains)] for _ in range(together)]
    start = ir.let(keys_at(call.heads, page, key_head))
    with ir.loop(size // chains) as step:
        for chain in range(chains):
            at = step * chains + chain
            keys = ir.let(call.pages.load(start + at * PAGE, PAGE))
            # The page's values are wanted next, and in decoding they come from main memory.
            call.pages.prefetch(start + at * PAGE, 4 * call.heads.keys * PAGE * size)
            for each in range(together):
                sums[each][chain].add(keys * ir.splat(call.queries.load((first + each) * size + at), PAGE))
    return [functools.reduce(operator.add, (part.get() for part in parts)) for parts in sums]


def _add_values(
    call: _Call, outputs: Array, weights: Array, fades: list[Expr], start: Expr, used: Expr
) -> None:
    size = call.heads.size
    with ir.vectors(size, _SUMS >> (len(fades) - 1).bit_length()) as (at, lanes):
        sums = [
            Register(outputs.load(each * size + at, lanes) * ir.splat(fade, lanes))
            for each, fade in enumerate(fades)
        ]
        with ir.loop(used) as token:
            values = ir.let(call.pages.load(start + token * size + at, lanes))
            for each, total in enumerate(sums):
                total.add(values * ir.splat(weights.load(each * PAGE + token), lanes))
        for each, total in enumerate(sums):
            outputs.store(each * size + at, total.get())
