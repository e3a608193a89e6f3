"""Attention over pages. A task is one key head, for a tile of rows or for a slice of a lone row's pages.

The softmax is rescaled as it goes, so no whole row of scores is stored. A query's result does not depend on
the queries beside it.
"""

import math

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.pages import Head, Pages
from infermux_mlc.compiler.cpu.streams import CACHE_LINE, fetch_in_streams
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import MOST_SLICES, PAGE, Call, Row, Sequence, Tile

_HIDDEN, _NO_SCORE_YET = -1e30, -1e29
# Shares below this power of e count for nothing, and their products would be denormal.
_LOWEST_POWER = -60.0
# Queries that share each load of keys and values, and that share each page while it is in the cache.
_TALL, _TOGETHER = 6, 48
_STREAMS = 4


@kernel
def attention(task: Task, queries: int, keys: int, size: int) -> None:
    """Slices leave their sums, highest score and total in `partial`, for `merge_slices`."""
    key_head, tile = ir.split(task.number, task.count(Call.TILES))
    first_row, rows, sequence, part = (task.field(field, tile) for field in Tile)
    x, stride, out, partial = task.array(), task.integer(), task.array(), task.array()
    pages, window, sinks = Pages(task, sequence, size), task.integer(), task.integer()
    slices, position = task.field(Sequence.SLICES, sequence), task.field(Row.POSITION, first_row)
    group = queries // keys
    with ir.loop(ir.count_of(rows * group, _TOGETHER)) as chunk:
        count = ir.smaller(rows * group - chunk * _TOGETHER, _TOGETHER)
        block = _Queries(task, size, count)

        def row_and_head(query: Expr) -> tuple[Expr, Expr]:
            row, member = ir.split(chunk * _TOGETHER + ir.smaller(query, count - 1), group)
            return row, ir.let(key_head * group + member)

        with ir.loop(count + _TALL - 1) as query:  # The last tile repeats the last query.
            row, head = row_and_head(query)
            end = ir.let(position + row + 1)
            start = tirx.Select(window > 0, ir.larger(end - window, 0), ir.index(0))
            block.set(query, x, (first_row + row) * stride + head * size, start, end)
            with ir.when(tirx.all(sinks != 0, part == 0)):
                block.add_sink(query, ir.memory(sinks).load(head))
        first, last = block.pages()
        first, last = (ir.let(first + ir.split((last - first) * (part + n), slices)[0]) for n in range(2))
        with ir.loop(last - first) as number:
            page = ir.let(first + number)
            this, following = (pages.head(ir.smaller(page + n, last - 1), key_head) for n in range(2))
            short = math.ceil(group / math.ceil(group / _TALL))
            for height, applies in ((short, rows == 1), (_TALL, rows > 1)):
                with ir.when(applies), ir.loop(ir.count_of(count, height)) as step:
                    block.add_page(this, following, ir.let(page * PAGE), ir.let(step * height), height)
        with ir.loop(count) as query:
            row, head = row_and_head(query)
            with ir.when(slices == 1):
                block.write(query, out, ((first_row + row) * queries + head) * size)
            with ir.when(slices > 1):
                block.write_partial(query, partial, _partial_at(queries, size, sequence, part, head))


@kernel
def merge_slices(task: Task, queries: int, size: int) -> None:
    partial, out, sequence = task.array(), task.row(queries * size), task.field(Row.SEQUENCE, task.number)
    slices, weights = task.field(Sequence.SLICES, sequence), ir.local(MOST_SLICES)
    with ir.when(slices > 1), ir.loop(queries) as head:
        highest, total = Register(ir.splat(_HIDDEN, 1)), Register(ir.splat(0.0, 1))

        def load(part: Expr, at: Expr, lanes: int = 1) -> Expr:
            return partial.load(_partial_at(queries, size, sequence, part, head) + at, lanes)

        with ir.loop(slices) as part:
            highest.set(tirx.max(highest.get(), load(part, size)))
        with ir.loop(slices) as part:
            weights.store(part, _share(load(part, size) - highest.get()))
            total.add(weights.load(part) * load(part, size + 1))
        with ir.vectors(size) as (at, lanes):
            mixed = Register(ir.splat(0.0, lanes))
            with ir.loop(slices) as part:
                mixed.add(load(part, at, lanes) * ir.splat(weights.load(part), lanes))
            out.store(head * size + at, mixed.get() / ir.splat(total.get(), lanes))


class _Queries:
    """Some queries of one key head, with their softmax so far."""

    def __init__(self, task: Task, size: int, count: Expr) -> None:
        most, self._size, self._count, self._tuning = _TOGETHER + _TALL, size, count, task.tuning
        self._queries, self._mixed = ir.local(most * size), ir.local(most * size)
        #: The tokens that each sees.
        self._starts, self._ends = ir.local(most, "int64"), ir.local(most, "int64")
        # A total is summed across its lanes only at the end.
        self._highest, self._totals = ir.local(most), ir.local(most * 16)
        self._shares = ir.local(_TALL * PAGE)

    def set(self, query: Expr, x: Array, at: Expr, start: Expr, end: Expr) -> None:
        ir.copy(x, ir.let(at), self._queries, query * self._size, self._size)
        with ir.vectors(self._size) as (at, lanes):
            self._mixed.store(query * self._size + at, ir.splat(0.0, lanes))
        self._starts.store(query, start)
        self._ends.store(query, end)
        self._highest.store(query, ir.splat(_NO_SCORE_YET, 1))
        self._totals.store(query * 16, ir.splat(0.0, 16))

    def add_sink(self, query: Expr, score: Expr) -> None:
        self._highest.store(query, score)
        self._totals.store(query * 16, ir.splat(1.0, 1))

    def pages(self) -> tuple[Expr, Expr]:
        end = ir.count_of(self._ends.load(self._count - 1), PAGE)
        return ir.split(self._starts.load(0), PAGE)[0], ir.let(end)

    def add_page(self, head: Head, following: Head, first_token: Expr, first: Expr, height: int) -> None:
        self._score(head, following, first, height)
        with ir.loop(height) as number:
            self._exponentiate(head, first_token, ir.let(first + number), number * PAGE)
        start = ir.larger(self._starts.load(first) - first_token, 0)
        end = ir.smaller(self._ends.load(first + height - 1) - first_token, PAGE)
        self._mix(head, following, start, end, first, height)

    def write(self, query: Expr, out: Array, start: Expr) -> None:
        inverse = ir.let(1.0 / ir.total(self._totals.load(query * 16, 16)))
        with ir.vectors(self._size) as (at, lanes):
            out.store(start + at, self._mixed.load(query * self._size + at, lanes) * ir.splat(inverse, lanes))

    def write_partial(self, query: Expr, partial: Array, start: Expr) -> None:
        ir.copy(self._mixed, query * self._size, partial, start, self._size)
        partial.store(start + self._size, self._highest.load(query))
        partial.store(start + self._size + 1, ir.total(self._totals.load(query * 16, 16)))

    def _lanes(self, height: int) -> int:
        """Fewer queries leave registers for wider sums."""
        return min(
            PAGE, self._tuning.lanes * self._tuning.vectors * (1 << (_TALL // height).bit_length() - 1)
        )

    def _prefetch(self, head: Head, following: Head, at: Expr, count: int, *, is_mixing: bool) -> None:
        """In decoding, pages come from main memory. `at` is how many keys or values have been read."""
        item, half = int(self._tuning.cache_type.lstrip("floatin")) // 8, head.first_value
        lines = -(-count * item // CACHE_LINE)
        if self._tuning.fetches_in_streams:
            progress = (at + is_mixing * half) * item
            fetch_in_streams(following.address, 2 * half * item, _STREAMS, progress, lines)
            return
        items, start = (following.items, at) if is_mixing else (head.items, half + at)
        for line in range(lines):
            items.prefetch(start, line * CACHE_LINE, cache_level=2)

    def _score(self, head: Head, following: Head, first: Expr, height: int) -> None:
        size = self._size
        with ir.vectors(PAGE, self._lanes(height)) as (token, lanes):
            sums = [Register(ir.splat(0.0, lanes)) for _ in range(height)]
            with ir.loop(size) as at:
                keys = ir.let(ir.cast(head.items.load(at * PAGE + token, lanes), "float32"))
                self._prefetch(head, following, token * size + at * lanes, lanes, is_mixing=False)
                for number, total in enumerate(sums):
                    total.add(keys * ir.splat(self._queries.load((first + number) * size + at), lanes))
            for number, total in enumerate(sums):
                self._shares.store(number * PAGE + token, total.get())

    def _exponentiate(self, head: Head, first_token: Expr, query: Expr, place: Expr) -> None:
        shares, places = self._shares, range(0, PAGE, 16)
        if head.scales:
            shares.store(place, shares.load(place, PAGE) * head.scales.load(0, PAGE))
        start, end = (ir.let(bounds.load(query) - first_token) for bounds in (self._starts, self._ends))
        # The rest of a page may hold anything, even NaN.
        with ir.when(tirx.any(start > 0, end < PAGE)), ir.vectors(PAGE) as (at, lanes):
            tokens = tirx.Ramp(ir.cast(at, "int32"), 1, lanes)
            low, high = (ir.splat(ir.cast(bound, "int32"), lanes) for bound in (start, end))
            is_seen, hidden = tirx.And(tokens >= low, tokens < high), ir.splat(_HIDDEN, lanes)
            shares.store(place + at, tirx.Select(is_seen, shares.load(place + at, lanes), hidden))
        scores = [shares.load(place + at, 16) for at in places]
        largest = ir.let(tirx.max(tirx.max(*scores[:2]), tirx.max(*scores[2:])))
        with ir.when(ir.any_of(largest > ir.splat(self._highest.load(query), 16))):
            self._rescale(query, ir.reduce(largest, tirx.max))
        highest, total = (
            ir.let(ir.splat(self._highest.load(query), 16)),
            Register(self._totals.load(query * 16, 16)),
        )
        with ir.vectors(PAGE) as (at, lanes):
            share = _share(shares.load(place + at, lanes) - highest)
            total.add(share)
            shares.store(place + at, share * head.scales.load(PAGE + at, lanes) if head.scales else share)
        self._totals.store(query * 16, total.get())

    def _rescale(self, query: Expr, highest: Expr) -> None:
        fade = _share(self._highest.load(query) - highest)
        self._highest.store(query, highest)
        for sums, count in ((self._totals, 16), (self._mixed, self._size)):
            with ir.vectors(count) as (at, lanes):
                sums.store(query * count + at, sums.load(query * count + at, lanes) * ir.splat(fade, lanes))

    def _mix(self, head: Head, following: Head, start: Expr, end: Expr, first: Expr, height: int) -> None:
        size = self._size
        with ir.vectors(size, self._lanes(height)) as (at, lanes):
            places = [(first + number) * size + at for number in range(height)]
            sums = [Register(self._mixed.load(place, lanes)) for place in places]
            with ir.loop(end - start) as step:
                token = ir.let(start + step)
                values = head.items.load(head.first_value + token * size + at, lanes)
                values = ir.let(ir.cast(values, "float32"))
                self._prefetch(head, following, at * PAGE + token * lanes, lanes, is_mixing=True)
                for number, total in enumerate(sums):
                    total.add(values * ir.splat(self._shares.load(number * PAGE + token), lanes))
            for place, total in zip(places, sums, strict=True):
                self._mixed.store(place, total.get())


def _partial_at(queries: int, size: int, sequence: Expr, part: Expr, head: Expr) -> Expr:
    return ((sequence * MOST_SLICES + part) * queries + head) * (size + 2)


def _share(power: Expr) -> Expr:
    lanes, power = ir.lanes_of(power), ir.let(power)
    return ir.let(tirx.Select(power < ir.splat(_LOWEST_POWER, lanes), ir.splat(0.0, lanes), ir.exp(power)))
