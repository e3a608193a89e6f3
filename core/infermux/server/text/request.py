"""The one request that each text protocol is translated to."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import attrs

from infermux.server.events import Json


@attrs.frozen
class Call:
    id: str
    name: str
    #: Text is parsed only once the request is known to fit.
    arguments: str | Json


@attrs.frozen(kw_only=True)
class Turn:
    """A `Message` before any work has gone into it: its images are still files, its texts not joined."""

    role: str
    parts: Sequence[str | bytes] = ()
    thoughts: Sequence[str] = ()
    calls: Sequence[Call] = ()
    call_id: str | None = None
    name: str | None = None

    @property
    def images(self) -> list[bytes]:
        return [part for part in self.parts if isinstance(part, bytes)]

    def texts(self) -> Iterator[str]:
        """What every template shows."""
        yield from (part for part in self.parts if isinstance(part, str))
        for call in self.calls:
            yield from texts_in([call.name, call.arguments])

    def optional_texts(self) -> Iterator[str]:
        """What a template may leave out."""
        yield from self.thoughts
        yield from (self.call_id or "", self.name or "", *(call.id for call in self.calls))


@attrs.frozen(kw_only=True)
class TextRequest:
    #: A chat, or else a raw `prompt`.
    turns: Sequence[Turn] = ()
    prompt: str | list[int] = ""
    tools: Sequence[Json] = ()
    template_kwargs: Json = attrs.Factory(dict)
    #: The arguments of `Session.predict`.
    options: Json = attrs.Factory(dict)
    #: Later calls of a reply are dropped.
    max_calls: int | None = None
    #: The oldest turns give way where the chat outgrows the window.
    drops_oldest: bool = False
    #: How many prompts share the limits of one HTTP request.
    siblings: int = 1


def texts_in(value: object) -> Iterator[str]:
    """The keys and values of JSON, without the copy that writing it out would take."""
    if isinstance(value, dict | list):
        for item in itertools.chain.from_iterable(value.items()) if isinstance(value, dict) else value:
            yield from texts_in(item)
        if not value:
            yield "[]"
    else:
        yield str(value)


def as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def replies_joined(turns: Iterable[Turn]) -> list[Turn]:
    """For protocols in which one reply's thoughts, text and calls may be separate items."""
    joined: list[Turn] = []
    for role, run in itertools.groupby(turns, lambda turn: turn.role):
        pieces = list(run)
        if role == "assistant":
            parts = [part for piece in pieces for part in piece.parts if part]
            thoughts = [thought for piece in pieces for thought in piece.thoughts if thought]
            calls = [call for piece in pieces for call in piece.calls]
            pieces = [Turn(role=role, parts=parts, thoughts=thoughts, calls=calls)]
        joined += pieces
    return joined
