"""The inner loops of attention. The softmax is rescaled as it goes, so no whole row of scores is stored."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import attrs
from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.pages import keys_at, values_at
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.program import PAGE, Heads

_NEVER = -1e30
# Up to this many query heads share each load of their keys and values.
_MOST_HEADS_TOGETHER = 4
# Pages between two rescalings.
_STRETCH = 8


@attrs.frozen(kw_only=True)
class Call:
    heads: Heads
    tuning: Tuning
    rows: Expr
    queries: Array
    pages: Array

    @property
    def together(self) -> int:
        group = self.heads.queries // self.heads.keys
        return max(n for n in range(1, _MOST_HEADS_TOGETHER + 1) if group % n == 0)


@attrs.frozen(kw_only=True)
class Span:
    """The tokens from `start` to `end` of a list of pages."""

    start: Expr
    end: Expr
    #: The page that holds each `PAGE` of them.
    page: Callable[[Expr], Expr]


class Results(NamedTuple):
    """For each row and head: the mean of the values, and the logarithm of the softmax's denominator."""

    out: Array
    log_sums: Array


class HeadGroup:
    """Query heads of one row that share their loads."""

    def __init__(self, call: Call, span: Span, row: Expr, head: Expr) -> None:
        heads, count = call.heads, call.together
        self._call, self._span, self._count, self._size = call, span, count, heads.size
        self._head, self._first = head, ir.let(row * heads.queries + head)
        self._key_head = ir.let(head // (heads.queries // heads.keys))
        self._start, self._end = ir.let(span.start), ir.let(span.end)
        self._end_page = ir.let(ir.count_of(self._end, PAGE))
        self._tops, self._sums, self._fades = ir.local(count), ir.local(count), ir.local(count)
        self._shares, self._outputs = ir.local(count * _STRETCH * PAGE), ir.local(count * self._size)

    def attend(self, results: Results, row: Expr) -> None:
        size, target = self._size, ir.let(row * self._call.heads.queries + self._head)
        with ir.loop(self._count) as each:
            self._tops.store(each, ir.splat(_NEVER, 1))
            self._sums.store(each, ir.splat(0.0, 1))
        with ir.vectors(self._count * size) as (at, lanes):
            self._outputs.store(at, ir.splat(0.0, lanes))
        first_page = ir.let(tirx.Select(self._start < self._end, self._start // PAGE, self._end_page))
        with ir.loop(ir.count_of(self._end_page - first_page, _STRETCH)) as stretch:
            first = ir.let(first_page + stretch * _STRETCH)
            pages = ir.let(tirx.min(self._end_page - first, ir.index(_STRETCH)))
            with ir.loop(pages) as number:
                self._score(first + number, number)
            with ir.loop(self._count) as each:
                self._exponentiate(each, pages)
            self._add_values(first, pages)
        with ir.loop(self._count) as each:
            total = ir.let(tirx.max(self._sums.load(each), 1e-30))  # Zero with no tokens.
            results.log_sums.store(target + each, self._tops.load(each) + tirx.log(total))
            with ir.vectors(size) as (at, lanes):
                mean = self._outputs.load(each * size + at, lanes) * ir.splat(1.0 / total, lanes)
                results.out.store((target + each) * size + at, mean)

    def _seen(self, number: Expr) -> tuple[Expr, Expr]:
        """Where the tokens that the row sees start and end, in the span's page `number`."""
        start, end = self._start - number * PAGE, self._end - number * PAGE
        return ir.let(tirx.max(start, ir.index(0))), ir.let(tirx.min(end, ir.index(PAGE)))

    def _score(self, number: Expr, slot: Expr) -> None:
        call, size, chains = self._call, self._size, 2 if self._size % 2 == 0 else 1
        sums = [[Register(ir.splat(0.0, PAGE)) for _ in range(chains)] for _ in range(self._count)]
        page, later = (ir.let(self._span.page(tirx.min(number + n, self._end_page - 1))) for n in range(2))
        keys, next_keys = (ir.let(keys_at(call.heads, each, self._key_head)) for each in (page, later))
        values = ir.let(values_at(call.heads, page, self._key_head))
        with ir.loop(size // chains) as step:
            for chain in range(chains):
                at = step * chains + chain
                column = ir.let(call.pages.load(keys + at * PAGE, PAGE))
                for wanted_soon in (next_keys, values):  # In decoding they come from main memory.
                    call.pages.prefetch(wanted_soon + at * PAGE, cache_level=2)
                for each, parts in enumerate(sums):
                    query = call.queries.load((self._first + each) * size + at)
                    parts[chain].add(column * ir.splat(query, PAGE))
        places = ir.let(tirx.Ramp(0, 1, PAGE))
        start, end = (ir.splat(ir.cast(bound, "int32"), PAGE) for bound in self._seen(number))
        for each, (first, *others) in enumerate(sums):
            scores = sum(map(Register.get, others), first.get())
            scores = tirx.Select(tirx.And(places >= start, places < end), scores, ir.splat(_NEVER, PAGE))
            self._shares.store((each * _STRETCH + slot) * PAGE, scores)

    def _exponentiate(self, each: Expr, pages: Expr) -> None:
        start, before = ir.let(each * (_STRETCH * PAGE)), ir.let(self._tops.load(each))
        largest, total = Register(ir.splat(before, PAGE)), Register(ir.splat(0.0, PAGE))
        with ir.loop(pages) as slot:
            largest.set(tirx.max(largest.get(), self._shares.load(start + slot * PAGE, PAGE)))
        top = ir.reduce(largest.get(), tirx.max)
        with ir.loop(pages) as slot:
            shares = ir.exp(self._shares.load(start + slot * PAGE, PAGE) - ir.splat(top, PAGE))
            self._shares.store(start + slot * PAGE, shares)
            total.add(shares)
        fade = ir.exp(before - top)
        self._tops.store(each, top)
        self._fades.store(each, fade)
        self._sums.store(each, self._sums.load(each) * fade + ir.reduce(total.get(), operator.add))

    def _add_values(self, first: Expr, pages: Expr) -> None:
        call, size = self._call, self._size
        with ir.vectors(size, call.tuning.attention_sums >> (self._count - 1).bit_length()) as (at, lanes):
            sums = [
                Register(
                    self._outputs.load(each * size + at, lanes) * ir.splat(self._fades.load(each), lanes)
                )
                for each in range(self._count)
            ]
            with ir.loop(pages) as slot:
                page = ir.let(values_at(call.heads, self._span.page(first + slot), self._key_head))
                start, end = self._seen(first + slot)
                with ir.loop(end - start) as step:
                    values = ir.let(call.pages.load(page + (start + step) * size + at, lanes))
                    for each, total in enumerate(sums):
                        share = self._shares.load((each * _STRETCH + slot) * PAGE + start + step)
                        total.add(values * ir.splat(share, lanes))
            for each, total in enumerate(sums):
                self._outputs.store(each * size + at, total.get())
