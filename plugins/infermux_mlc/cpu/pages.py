"""The pages of the KV cache. Caches and snapshots share them, and one is free when the last lets go of it."""

import numpy as np
from numpy.typing import NDArray

from infermux_mlc.cpu.memory import address_of, allocate

# Large enough for huge pages.
_SLAB_BYTES = 8 << 20

Memory = tuple[NDArray[np.uint8], int]


class Page:
    __slots__ = ("_free", "address", "filled", "memory", "owner")

    def __init__(self, memory: Memory, free: list[Memory], owner: object) -> None:
        (self.memory, self.address), self._free = memory, free
        #: Its sole holder, if it was never shared. Any other may only add to its `filled` tokens.
        self.owner, self.filled = owner, 0

    def __del__(self) -> None:
        self._free.append((self.memory, self.address))


class PagePool:
    """Pages of one size. Memory is taken as they are first needed, and kept for later sequences."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._free: list[Memory] = []
        self._made = 0

    @property
    def used_bytes(self) -> int:
        return (self._made - len(self._free)) * self.page_bytes

    def take(self, owner: object) -> Page:
        if not self._free:
            slab = allocate([self.page_bytes] * -(-_SLAB_BYTES // self.page_bytes))
            self._free += [(memory, address_of(memory)) for memory in reversed(slab)]
            self._made += len(slab)
        return Page(self._free.pop(), self._free, owner)
