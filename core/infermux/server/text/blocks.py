"""A reply as a row of blocks, for the protocols in which thoughts, text and each call begin and end."""

from collections.abc import Iterator
from typing import Literal

import attrs

from infermux.contract.results import Candidate, Chunk
from infermux.server.text.calls import CallPieces

Kind = Literal["reasoning", "text", "call"]


@attrs.define(eq=False)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = attrs.Factory(list)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


#: A `delta` is the block's last piece.
Change = tuple[Literal["start", "delta", "stop"], Block]


class Blocks:
    def __init__(self, max_calls: int | None) -> None:
        self.all: list[Block] = []
        self._calls = CallPieces(max_calls)

    @classmethod
    def of(cls, reply: Candidate, max_calls: int | None) -> list[Block]:
        blocks = cls(max_calls)
        list(blocks.changes(reply))
        return blocks.all

    def changes(self, chunk: Chunk | Candidate) -> Iterator[Change]:
        if chunk.reasoning:
            yield from self._add(chunk.reasoning, "reasoning")
        if chunk.text:
            yield from self._add(chunk.text, "text")
        for piece in self._calls.of(chunk):
            yield from self._add(piece.arguments, "call", piece.id, piece.name)
        if chunk.finish_reason:
            if not self.all:  # Clients take a reply without any block for an unfinished one.
                yield from self._add("", "text")
            yield "stop", self.all[-1]

    def _add(self, piece: str, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if not self.all or (self.all[-1].kind, self.all[-1].call_id) != (kind, call_id):
            if self.all:
                yield "stop", self.all[-1]
            self.all.append(Block(kind, len(self.all), call_id, name))
            yield "start", self.all[-1]
        if piece:
            self.all[-1].pieces.append(piece)
            yield "delta", self.all[-1]
