"""Attention within each of several texts that lie end to end, with no cache.

Each lane is one query. So keys and values are read where they lie, the softmax never sums across lanes, and
a text's result does not depend on the texts beside it.
"""

import math

import attrs
from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.compiler.cpu.task import Task, kernel
from infermux_mlc.format.call import Call, Sequence, Tile
from infermux_mlc.format.program import BLOCK, Heads

# Keys whose scores are held at once, and sums that are in registers at once.
_CHUNK, _TOGETHER = 128, 4
_HIDDEN = -1e30
# Shares below this power of e count for nothing, and their products would be denormal.
_LOWEST_POWER = -60.0


@attrs.frozen(kw_only=True)
class _Layer:
    heads: Heads
    scale: float
    window: int | None
    is_causal: bool
    #: Of each head's biases by distance, or 0.
    bias_length: int


@kernel
def self_attention(
    task: Task,
    queries: int,
    keys: int,
    size: int,
    scale: float,
    window: int | None,
    is_causal: int,
    biases: int,
) -> None:
    """A task is one head of a tile, which has up to `BLOCK` queries."""
    heads = Heads(queries=queries, keys=keys, size=size)
    layer = _Layer(
        heads=heads, scale=scale, window=window, is_causal=bool(is_causal), bias_length=biases // queries
    )
    qkv, by_distance, out = task.array(), task.array() if biases else None, task.array()
    head, number = ir.split(task.number, task.count(Call.TILES))
    start, text = task.field(Tile.FIRST_ROW, number), task.field(Tile.SEQUENCE, number)
    stop, first_key = ir.let(start + task.field(Tile.ROWS, number)), task.field(Sequence.FIRST_ROW, text)
    last_key = stop if is_causal else ir.let(first_key + task.field(Sequence.ROWS, text))
    if window:
        first_key, last_key = (
            ir.larger(first_key, start - (window - 1)),
            ir.smaller(last_key, stop + (window - 1)),
        )
    tile = _Tile(layer, qkv, by_distance, head, start, stop)
    with ir.loop(ir.count_of(last_key - first_key, _CHUNK)) as chunk:
        first = ir.let(first_key + chunk * _CHUNK)
        tile.add_keys(first, ir.smaller(last_key - first, _CHUNK))
    tile.write(out)


class _Tile:
    """One head of a block of queries, with its softmax so far. Its arrays are `[values, BLOCK]`."""

    def __init__(
        self, layer: _Layer, qkv: Array, biases: Array | None, head: Expr, start: Expr, stop: Expr
    ) -> None:
        heads = layer.heads
        self._layer, self._heads, self._qkv, self._biases = layer, heads, qkv, biases
        self._head, self._start, self._stop = head, start, stop
        self._stride, size = heads.count * heads.size, heads.size
        self._keys_at = ir.let(
            (heads.queries + tirx.truncdiv(head, ir.index(heads.queries // heads.keys))) * size
        )
        self._queries, self._mixed = ir.local(size * BLOCK), ir.local(size * BLOCK)
        self._scores = ir.local(_CHUNK * BLOCK)
        self._highest, self._total = Register(_all(_HIDDEN)), Register(_all(0.0))
        with ir.loop(BLOCK) as lane:
            query = ir.let(tirx.min(start + lane, stop - 1) * self._stride + head * size)
            with ir.loop(size) as at:
                self._queries.store(at * BLOCK + lane, qkv.load(query + at))
        with ir.loop(size) as at:
            self._queries.store(at * BLOCK, self._queries.load(at * BLOCK, BLOCK) * _all(layer.scale))
            self._mixed.store(at * BLOCK, _all(0.0))

    def add_keys(self, first: Expr, count: Expr) -> None:
        before = ir.let(self._highest.get())
        self._score(first, count)
        kept = _exp(before - self._highest.get())
        self._total.set(self._total.get() * kept)
        with ir.loop(count) as key:
            share = _exp(self._scores.load(key * BLOCK, BLOCK) - self._highest.get())
            self._scores.store(key * BLOCK, share)
            self._total.add(share)
        self._mix(first, count, kept)

    def write(self, out: Array) -> None:
        size, inverse = self._heads.size, ir.let(_all(1.0) / self._total.get())
        with ir.loop(size) as at:
            self._mixed.store(at * BLOCK, self._mixed.load(at * BLOCK, BLOCK) * inverse)
        with ir.loop(self._stop - self._start) as lane:
            row = ir.let((self._start + lane) * (self._heads.queries * size) + self._head * size)
            with ir.loop(size) as at:
                out.store(row + at, self._mixed.load(at * BLOCK + lane))

    def _score(self, first: Expr, count: Expr) -> None:
        with ir.loop(ir.count_of(count, _TOGETHER)) as group:
            # The last group repeats its last key.
            keys = [ir.let(first + tirx.min(group * _TOGETHER + n, count - 1)) for n in range(_TOGETHER)]
            starts = [ir.let(key * self._stride + self._keys_at) for key in keys]
            sums = [Register(_all(0.0)) for _ in keys]
            with ir.loop(self._heads.size) as at:
                queries = ir.let(self._queries.load(at * BLOCK, BLOCK))
                for start, total in zip(starts, sums, strict=True):
                    total.add(queries * _all(self._qkv.load(start + at)))
            for key, total in zip(keys, sums, strict=True):
                score = ir.let(self._by_distance(total.get(), ir.let(self._start - key)))
                self._scores.store((key - first) * BLOCK, score)
                self._highest.set(tirx.max(self._highest.get(), score))

    def _by_distance(self, scores: Expr, behind: Expr) -> Expr:
        """With any bias and mask, for a key that lies so far `behind` the first query."""
        layer = self._layer
        if self._biases:
            length = layer.bias_length
            place = tirx.max(ir.index(0), tirx.min(behind + length // 2, ir.index(length - BLOCK)))
            scores += self._biases.load(ir.let(self._head * length + place), BLOCK)
        distances = tirx.Ramp(ir.cast(behind, "int32"), 1, BLOCK)
        if layer.window:
            scores = tirx.Select(distances < ir.splat(layer.window, BLOCK, "int32"), scores, _all(_HIDDEN))
        if ahead := 1 if layer.is_causal else layer.window:
            scores = tirx.Select(distances > ir.splat(-ahead, BLOCK, "int32"), scores, _all(_HIDDEN))
        return scores

    def _mix(self, first: Expr, count: Expr, kept: Expr) -> None:
        size = self._heads.size
        together = math.gcd(size, _TOGETHER)
        with ir.loop(size // together) as group:
            places = [(group * together + n) * BLOCK for n in range(together)]
            sums = [Register(self._mixed.load(place, BLOCK) * kept) for place in places]
            values_at = ir.let(
                first * self._stride + self._keys_at + self._heads.keys * size + group * together
            )
            with ir.loop(count) as key:
                shares, value = (
                    ir.let(self._scores.load(key * BLOCK, BLOCK)),
                    ir.let(values_at + key * self._stride),
                )
                for n, total in enumerate(sums):
                    total.add(shares * _all(self._qkv.load(value + n)))
            for place, total in zip(places, sums, strict=True):
                self._mixed.store(place, total.get())


def _all(value: Expr) -> Expr:
    return ir.splat(value, BLOCK)


def _exp(x: Expr) -> Expr:
    return ir.exp(tirx.max(x, _all(_LOWEST_POWER)))
