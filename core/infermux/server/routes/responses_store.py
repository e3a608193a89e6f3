"""The latest responses, in memory, for requests that go on from one."""

import sys
from collections.abc import Mapping, Sequence

import attrs

from infermux.server.errors import ApiError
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
    """Past `max_bytes`, the least recently used go."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._responses: dict[str, tuple[Stored, int]] = {}
        self._items: dict[str, Turn] = {}

    def add(self, id: str, stored: Stored, size: int) -> None:
        if size <= self._max_bytes:
            self._responses[id] = stored, size
            self._items |= stored.output
            self._bytes += size
            while self._bytes > self._max_bytes:
                self.remove(next(iter(self._responses)))

    def get(self, id: str, param: str | None = None) -> Stored:
        if id not in self._responses:
            raise _gone("response", id, "previous_response_not_found" if param else "not_found", param)
        self._responses[id] = entry = self._responses.pop(id)
        return entry[0]

    def item(self, id: str) -> Turn:
        if id not in self._items:
            raise _gone("item", id, "not_found", "input")
        return self._items[id]

    def remove(self, id: str) -> None:
        for item in self.get(id).output:
            del self._items[item]
        self._bytes -= self._responses.pop(id)[1]


def _gone(kind: str, id: str, code: str, param: str | None) -> ApiError:
    message = (
        f"The {kind} {id!r:.80} is not stored. Only the latest are, within --max-stored-bytes and until the "
        "server ends. Send the whole conversation."
    )
    return ApiError(404, message, code=code, param=param)
