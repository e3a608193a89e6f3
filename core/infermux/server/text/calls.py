"""A reply's tool calls, as pieces of their arguments' JSON."""

from collections.abc import Iterator

import attrs

from infermux.contract.results import Candidate, Chunk
from infermux.server.text.request import as_text


@attrs.frozen
class CallPiece:
    position: int
    is_first: bool
    id: str
    name: str
    arguments: str


@attrs.define
class CallPieces:
    """Follows one candidate."""

    _max_calls: int | None
    #: The ids of the calls that have begun.
    _begun: list[str] = attrs.Factory(list)

    def of(self, chunk: Chunk | Candidate) -> Iterator[CallPiece]:
        for delta in chunk.call_deltas if isinstance(chunk, Chunk) else ():
            yield from self._piece(delta.id, delta.name, delta.arguments)
        for call in chunk.tool_calls:
            if call.id not in self._begun:
                yield from self._piece(call.id, call.name, as_text(call.arguments))

    def _piece(self, id: str, name: str, arguments: str) -> Iterator[CallPiece]:
        if is_first := id not in self._begun:
            self._begun.append(id)
        if id in self._begun[: self._max_calls]:
            yield CallPiece(self._begun.index(id), is_first, id, name, arguments)
