"""Which blocks of the pools hold one sequence's keys, values and recurrent state."""

import weakref
from typing import Self

import attrs

from infermux.plugin import Cache, CacheSpec
from infermux_openvino.decode.pool import BlockPool

#: Kept besides a window, so that a wrong draft or a cancel costs no replay.
SPARE_TOKENS = 64


@attrs.define(eq=False)
class Pages:
    """Keys and values. With a `window`, blocks that have left it go back to the pool."""

    pool: BlockPool
    block_size: int
    window: int | None = None
    blocks: list[int] = attrs.Factory(list)
    #: The position of the first block's first token.
    start: int = 0

    @property
    def min_length(self) -> int:
        return self.start + self.window - 1 if self.window and self.start else 0

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def reserve(self, length: int, count: int) -> None:
        """Become the only user of blocks for `count` tokens after the first `length`."""
        pool, blocks = self.pool, self.blocks
        if length % self.block_size and pool.is_shared(blocks[-1]):
            (own,) = pool.allocate(1)
            pool.copy(blocks[-1], own)
            pool.release(blocks[-1:])
            blocks[-1] = own
        if missing := self.blocks_for(length + count - self.start) - len(blocks):
            blocks += pool.allocate(missing)

    def advance(self, length: int) -> None:
        if (
            self.window
            and (old := (length - SPARE_TOKENS - self.window + 1 - self.start) // self.block_size) > 0
        ):
            self.pool.release(self.blocks[:old])
            del self.blocks[:old]
            self.start += old * self.block_size

    def truncate(self, length: int) -> None:
        kept = self.blocks_for(length - self.start)
        self.pool.release(self.blocks[kept:])
        del self.blocks[kept:]

    def fork(self) -> Self:
        self.pool.share(self.blocks)
        return attrs.evolve(self, blocks=list(self.blocks))

    def close(self) -> None:
        self.truncate(self.start)


@attrs.define(eq=False)
class State:
    """Every recurrent layer's. A step reads one block and writes another, so a fork copies nothing."""

    pool: BlockPool
    #: The state's own; during a step on a shared one, also the block that takes its place.
    blocks: list[int]

    def reserve(self, length: int, count: int) -> None:
        if self.pool.is_shared(self.blocks[-1]):
            self.blocks += self.pool.allocate(1)

    def advance(self, length: int) -> None:
        self.pool.release(self.blocks[:-1])
        del self.blocks[:-1]

    def fork(self) -> Self:
        self.pool.share(self.blocks)
        return attrs.evolve(self, blocks=list(self.blocks))

    def close(self) -> None:
        self.pool.release(self.blocks)
        self.blocks.clear()


class Snapshot:
    def __init__(self, rings: list[Pages], states: list[State]) -> None:
        self.rings, self.states = rings, states
        parts: list[Pages | State] = [*rings, *states]
        for part in parts:
            weakref.finalize(self, part.close)


@attrs.define(eq=False)
class PagedCache(Cache):
    spec: CacheSpec
    #: Of the layers that keep every token.
    pages: Pages
    #: One for each size of window.
    rings: list[Pages]
    #: One, if the model has recurrent layers.
    states: list[State]
    length: int = 0

    @property
    def parts(self) -> list[Pages | State]:
        return [self.pages, *self.rings, *self.states]

    @property
    def min_length(self) -> int:
        return max((ring.min_length for ring in self.rings), default=0)

    def reserve(self, count: int) -> None:
        for part in self.parts:
            part.reserve(self.length, count)

    def advance(self, count: int) -> None:
        self.length += count
        for part in self.parts:
            part.advance(self.length)

    def fork(self) -> Self:
        rings, states = [x.fork() for x in self.rings], [x.fork() for x in self.states]
        return attrs.evolve(self, pages=self.pages.fork(), rings=rings, states=states)

    def truncate(self, length: int) -> int:
        for pages in (self.pages, *self.rings):
            pages.truncate(length)
        self.length = length
        return length

    def snapshot(self) -> Snapshot:
        return Snapshot([x.fork() for x in self.rings], [x.fork() for x in self.states])

    def restore(self, snapshot: Snapshot, length: int) -> None:
        for part in self.parts[1:]:
            part.close()
        self.rings, self.states = [x.fork() for x in snapshot.rings], [x.fork() for x in snapshot.states]
        self.truncate(length)

    def close(self) -> None:
        for part in self.parts:
            part.close()
