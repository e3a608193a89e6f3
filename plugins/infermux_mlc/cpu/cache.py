"""One sequence's pages and recurrent state."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from infermux.plugin import Cache
from infermux_mlc.cpu.machine import Parameters
from infermux_mlc.cpu.memory import address_of, allocate
from infermux_mlc.cpu.pages import Page, PagePool
from infermux_mlc.format.call import PAGE

#: Tokens that a ring keeps beyond its window, so that a wrong draft costs no replay.
RING_MARGIN = 64


class PageList:
    """One group's pages. With a `window` it is a ring, which lets go of those that have slid out."""

    def __init__(self, pool: PagePool, window: int | None) -> None:
        self.pool, self.window = pool, window
        self.pages: list[Page] = []
        #: The number of the first that it still has.
        self.first = 0
        self._owner = object()

    def share(self) -> Self:
        other = copy.copy(self)
        other.pages, other._owner, self._owner = list(self.pages), object(), object()
        return other

    def bytes_to_add(self, length: int, count: int) -> int:
        """At most."""
        is_shared = length % PAGE > 0 and self.pages[-1].owner is not self._owner
        return (_pages(length + count) - _pages(length) + is_shared) * self.pool.page_bytes

    def extend(self, length: int, count: int, addresses: NDArray[np.int64]) -> None:
        start, end = length // PAGE, length + count
        if (
            length % PAGE
            and (last := self.pages[-1]).owner is not self._owner
            and last.filled != length % PAGE
        ):
            self.pages[-1] = self.pool.take(self._owner)
            self.pages[-1].memory[:] = last.memory
        while self.first + len(self.pages) < _pages(end):
            self.pages.append(self.pool.take(self._owner))
        for number, page in enumerate(self.pages[start - self.first :], start):
            addresses[number], page.filled = page.address, min(PAGE, end - number * PAGE)

    def slide(self, length: int) -> None:
        if self.window and (count := (length - self.window - RING_MARGIN) // PAGE - self.first) > 0:
            del self.pages[:count]
            self.first += count

    def truncate(self, length: int) -> None:
        del self.pages[max(0, _pages(length) - self.first) :]
        self.first *= bool(self.pages)

    @property
    def min_length(self) -> int:
        return self.first * PAGE + self.window - 1 if self.window and self.first else 0


class Snapshot(NamedTuple):
    state: NDArray[np.uint8]
    #: By group. They share their pages with the cache.
    rings: dict[int, PageList]


class CpuCache(Cache):
    def __init__(
        self, groups: Sequence[PageList], state_bytes: int, parameters: Parameters, length: int = 0
    ) -> None:
        self.length, self.parameters, self._groups = length, parameters, list(groups)
        (self._state,) = allocate([state_bytes])
        self.state_address = address_of(self._state)
        self._list_pages(length)

    @property
    def min_length(self) -> int:
        return max((group.min_length for group in self._groups), default=0)

    def bytes_to_add(self, count: int) -> int:
        return sum(group.bytes_to_add(self.length, count) for group in self._groups)

    def extend(self, count: int) -> None:
        """Gets pages that this cache may write the next tokens to."""
        if _pages(self.length + count) > len(self._table):
            self._list_pages(self.length + count)
        for number, group in enumerate(self._groups):
            group.extend(self.length, count, self._table[:, number])
        self.length += count

    def slide(self) -> None:
        for group in self._groups:
            group.slide(self.length)

    def fork(self) -> Self:
        groups = [group.share() for group in self._groups]
        other = type(self)(groups, len(self._state), self.parameters, self.length)
        other._state[:] = self._state
        return other

    def truncate(self, length: int) -> int:
        self.length = min(length, self.length) if length >= self.min_length else 0
        for group in self._groups:
            group.truncate(self.length)
        return self.length

    def snapshot(self) -> Snapshot:
        rings = {number: group.share() for number, group in enumerate(self._groups) if group.window}
        return Snapshot(self._state.copy(), rings)

    def restore(self, snapshot: Snapshot, length: int) -> None:
        self.length, self._state[:] = length, snapshot.state
        for number, ring in snapshot.rings.items():
            self._groups[number] = ring.share()
        for group in self._groups:
            group.truncate(length)
        if snapshot.rings:
            self._list_pages(length)

    def close(self) -> None:
        del self._groups, self._state, self.parameters  # A closed cache must not keep the weights alive.

    def _list_pages(self, length: int) -> None:
        """In a new table, with room to grow."""
        self._table = np.zeros((2 * _pages(length), len(self._groups)), np.int64)
        self.table_address = address_of(self._table)
        for number, group in enumerate(self._groups):
            self._table[group.first :, number][: len(group.pages)] = [page.address for page in group.pages]


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
