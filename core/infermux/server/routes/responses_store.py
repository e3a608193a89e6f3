"""The latest responses, in memory, for requests that go on from one."""

import sys
from collections.abc import Mapping, Sequence

import attrs

from infermux.server.text.request import Turn

# About what Python takes for a turn, or for a part of one, besides its text.
_PIECE_BYTES = 256


@attrs.frozen(kw_only=True)
class Stored:
    #: The response's JSON.
    body: bytes
    #: The whole conversation before it, without its instructions.
    input: Sequence[Turn]
    #: By each item's id.
    output: Mapping[str, Turn]

    @property
    def turns(self) -> list[Turn]:
        return [*self.input, *self.output.values()]

    def measure(self) -> int:
        pieces = (piece for t in self.turns for piece in (*t.texts(), *t.optional_texts(), *t.images))
        return len(self.body) + sum(max(_PIECE_BYTES, sys.getsizeof(piece)) for piece in pieces)


class Store:
    """Past `max_bytes`, the least recently used go. Its methods are awaited, so that it can be remote."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._responses: dict[str, tuple[Stored, int]] = {}
        self._items: dict[str, Turn] = {}

    async def add(self, id: str, stored: Stored, size: int) -> None:
        if size <= self._max_bytes:
            self._responses[id] = stored, size
            self._items |= stored.output
            self._bytes += size
            while self._bytes > self._max_bytes:
                await self.remove(next(iter(self._responses)))

    async def get(self, id: str) -> Stored | None:
        if id not in self._responses:
            return None
        self._responses[id] = entry = self._responses.pop(id)
        return entry[0]

    async def items(self, ids: Sequence[str]) -> dict[str, Turn]:
        return {id: self._items[id] for id in ids if id in self._items}

    async def remove(self, id: str) -> bool:
        if id not in self._responses:
            return False
        stored, size = self._responses.pop(id)
        for item in stored.output:
            del self._items[item]
        self._bytes -= size
        return True
