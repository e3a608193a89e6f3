"""Attention over pages, with the signatures that TVM's paged cache calls.

A call covers part of a sequence, such as a shared prefix. It also gives the logarithm of its softmax's
denominator, by which `merge` weighs the parts.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from tvm import tirx

from infermux_mlc.compiler.cpu import ir, signatures
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.pages import keys_at, put
from infermux_mlc.compiler.cpu.softmax import Call, HeadGroup, Results, Span
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.program import PAGE, Heads

# A decoding step has fewer groups of heads than a CPU has cores, so threads share out a sequence's pages too.
_SLICE_TOKENS, _MOST_SLICES = 256, 8


@ir.kernel
def decode(heads: Heads, tuning: Tuning) -> None:
    """One row a sequence. How a row is sliced does not depend on the others, so neither does its result."""
    rows = ir.size("rows")
    given = signatures.declare(signatures.DECODE, heads, rows)
    cached, results = _cached_spans(given), Results(given["out"], given["log_sums"])
    call = Call(heads=heads, tuning=tuning, rows=rows, queries=given["queries"], pages=given["pages"])
    most = Register(ir.index(1))
    with ir.loop(rows) as row:
        most.set(tirx.max(most.get(), _slices(cached(row, row))))
    slices, groups = most.get(), heads.queries // call.together
    partial = Results(*(ir.workspace(rows * slices * heads.queries * size) for size in (heads.size, 1)))
    with ir.parallel(rows * groups * slices) as task:
        number, group = ir.let(task % slices), ir.let(task // slices)
        row, head = ir.let(group % rows), ir.let(group // rows * call.together)
        span = _slice(cached(row, row), number)
        HeadGroup(call, span, row, head).attend(partial, row * slices + number)
    with ir.loop(rows) as row:
        for part, source, size in zip(results, partial, (heads.size, 1), strict=True):
            with ir.vectors(width := heads.queries * size) as (at, lanes):
                part.store(row * width + at, source.load(row * slices * width + at, lanes))
        with ir.loop(slices - 1) as number:
            _merge_row(heads, results, row, partial, row * slices + number + 1)


@ir.kernel
def prefill_cached(heads: Heads, tuning: Tuning) -> None:
    """New rows over the tokens before them."""
    rows = ir.size("rows")
    given = signatures.declare(signatures.PREFILL_CACHED, heads, rows)
    cached, results = _cached_spans(given), Results(given["out"], given["log_sums"])
    call = Call(heads=heads, tuning=tuning, rows=rows, queries=given["queries"], pages=given["pages"])
    _attend_by_row(call, results, lambda row: cached(_sequence_of(row, given["row_starts"]), row))


@ir.kernel
def prefill_new(heads: Heads, tuning: Tuning) -> None:
    """New rows over each other, causally. They are not in the cache yet, so they get pages of their own."""
    rows, sequences = ir.size("rows"), ir.size("sequences")
    given = signatures.declare(signatures.PREFILL_NEW, heads, rows, sequences)
    starts, window = given["row_starts"], given["window"]
    pages = ir.workspace(keys_at(heads, rows // PAGE + sequences, 0))

    def span(row: Expr) -> Span:
        sequence = _sequence_of(row, starts)
        start = ir.let(ir.index(starts.load(sequence)))
        first_page, place = ir.let(start // PAGE + sequence), row - start
        return Span(start=_oldest(place, window), end=place + 1, page=lambda number: first_page + number)

    def fill(row: Expr) -> None:
        new = span(row)
        put(heads, pages, new.page(0) * PAGE + new.end - 1, given["keys"], given["values"], row)

    ir.each_row(rows, fill)
    call = Call(heads=heads, tuning=tuning, rows=rows, queries=given["queries"], pages=pages)
    _attend_by_row(call, Results(given["out"], given["log_sums"]), span)


@ir.kernel
def merge(heads: Heads) -> None:
    rows = ir.size("rows")
    results, others = _results(heads, rows), _results(heads, rows)
    ir.each_row(rows, lambda row: _merge_row(heads, results, row, others, row))


def _merge_row(heads: Heads, results: Results, row: Expr, others: Results, other_row: Expr) -> None:
    with ir.loop(heads.queries) as number:
        head, other = ir.let(row * heads.queries + number), ir.let(other_row * heads.queries + number)
        ours, theirs = ir.let(results.log_sums.load(head)), ir.let(others.log_sums.load(other))
        top = ir.let(tirx.max(ours, theirs))
        ours, theirs = ir.let(tirx.exp(ours - top)), ir.let(tirx.exp(theirs - top))
        results.log_sums.store(head, top + tirx.log(ours + theirs))
        with ir.vectors(heads.size) as (at, lanes):
            kept = results.out.load(head * heads.size + at, lanes) * ir.splat(ours / (ours + theirs), lanes)
            added = others.out.load(other * heads.size + at, lanes) * ir.splat(
                theirs / (ours + theirs), lanes
            )
            results.out.store(head * heads.size + at, kept + added)


def _attend_by_row(call: Call, results: Results, span_of: Callable[[Expr], Span]) -> None:
    with ir.parallel(call.heads.queries // call.together * call.rows) as task:
        head, turn = ir.let(task // call.rows * call.together), ir.let(task % call.rows)
        # Early rows see fewer tokens, so each thread takes rows from both ends.
        row = ir.let(tirx.Select(turn % 2 == 0, turn // 2, call.rows - 1 - turn // 2))
        HeadGroup(call, span_of(row), row, head).attend(results, row)


def _slices(span: Span) -> Expr:
    return tirx.min(ir.count_of(span.end - span.start, _SLICE_TOKENS), ir.index(_MOST_SLICES))


def _slice(span: Span, number: Expr) -> Span:
    """Empty if the span has no more slices than `number`."""
    first = ir.let(span.start // PAGE)
    pages, count = ir.let(ir.count_of(span.end, PAGE) - first), ir.let(tirx.max(_slices(span), ir.index(1)))
    start, end = ((first + pages * (number + n) // count) * PAGE for n in range(2))
    return attrs.evolve(span, start=tirx.max(start, span.start), end=tirx.min(end, span.end))


def _results(heads: Heads, rows: Expr) -> Results:
    return Results(ir.tensor([rows, heads.queries, heads.size]), ir.tensor([rows, heads.queries]))


def _oldest(place: Expr, window: Expr) -> Expr:
    """The first token that the one at `place` sees."""
    return tirx.Select(window > 0, tirx.max(place + 1 - window, ir.index(0)), ir.index(0))


def _cached_spans(given: Mapping[str, Any]) -> Callable[[Expr, Expr], Span]:
    """What a row of a sequence sees of the cache."""
    starts, numbers, last_lengths = given["page_starts"], given["page_numbers"], given["last_page_lengths"]
    part_positions, row_positions, window = given["part_positions"], given["row_positions"], given["window"]

    def span(sequence: Expr, row: Expr) -> Span:
        first = ir.let(ir.index(starts.load(sequence)))
        full_pages = ir.index(starts.load(sequence + 1)) - first - 1
        end = ir.let(tirx.max(full_pages * PAGE + ir.index(last_lengths.load(sequence)), ir.index(0)))
        start = _oldest(ir.index(row_positions.load(row) - part_positions.load(sequence)), window)
        return Span(
            start=ir.let(tirx.min(start, end)), end=end, page=lambda n: ir.index(numbers.load(first + n))
        )

    return span


def _sequence_of(row: Expr, starts: Array) -> Expr:
    sequence = Register(ir.index(0))
    with ir.repeat_while(ir.index(starts.load(sequence.get() + 1)) <= row):
        sequence.add(1)
    return ir.let(sequence.get())
