"""Attention within each of several texts that lie end to end, with no cache.

Each lane is one query. So keys and values are read where they lie, the softmax never sums across lanes, and
a text's result does not depend on the texts beside it.
"""

import math

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Array, Expr, Register
from infermux_mlc.format.program import BLOCK, Heads, Node

# Keys whose scores are held at once, and sums that are in registers at once.
_CHUNK, _TOGETHER = 128, 4
_HIDDEN = -1e30
# Shares below this power of e count for nothing, and their products would be denormal.
_LOWEST_POWER = -60.0


@ir.kernel
def self_attention(node: Node, heads: Heads) -> None:
    """A tile is a row of `TextBatch.tiles`, with up to `BLOCK` queries."""
    rows, count = ir.size("rows"), ir.size("tiles")
    qkv, tiles = ir.tensor([1, rows, heads.count * heads.size]), ir.tensor([count, 4], "int32")
    biases = ir.tensor([node.vector_length]) if node.vector_length else None
    out = ir.tensor([1, rows, node.width])
    # Threads take runs of these, so by head they get equal work, however the texts differ.
    with ir.parallel(heads.queries * count) as task:
        head, number = ir.let(tirx.truncdiv(task, count)), ir.let(tirx.truncmod(task, count))
        start, stop, first_key, last_key = (ir.let(ir.index(tiles.load(4 * number + n))) for n in range(4))
        if node.window:
            first_key = ir.let(tirx.max(first_key, start - (node.window - 1)))
            last_key = ir.let(tirx.min(last_key, stop + (node.window - 1)))
        if node.operation == "causal_self_attention":
            last_key = stop
        tile = _Tile(node, heads, qkv, biases, head, start, stop)
        with ir.loop(ir.count_of(last_key - first_key, _CHUNK)) as chunk:
            first = ir.let(first_key + chunk * _CHUNK)
            tile.add_keys(first, ir.let(tirx.min(last_key - first, ir.index(_CHUNK))))
        tile.write(out)


class _Tile:
    """One head of a block of queries, with its softmax so far. Its arrays are `[values, BLOCK]`."""

    def __init__(
        self, node: Node, heads: Heads, qkv: Array, biases: Array | None, head: Expr, start: Expr, stop: Expr
    ) -> None:
        self._node, self._heads, self._qkv, self._biases = node, heads, qkv, biases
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
            self._queries.store(at * BLOCK, self._queries.load(at * BLOCK, BLOCK) * _all(node.scale))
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
            row = ir.let((self._start + lane) * self._node.width + self._head * size)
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
        node = self._node
        if self._biases:
            length = node.vector_length // self._heads.queries
            place = tirx.max(ir.index(0), tirx.min(behind + length // 2, ir.index(length - BLOCK)))
            scores += self._biases.load(ir.let(self._head * length + place), BLOCK)
        distances = tirx.Ramp(ir.cast(behind, "int32"), 1, BLOCK)
        if node.window:
            scores = tirx.Select(distances < ir.splat(node.window, BLOCK, "int32"), scores, _all(_HIDDEN))
        if ahead := 1 if node.operation == "causal_self_attention" else node.window:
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
