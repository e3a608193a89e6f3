"""Puts a request's prompt into a session."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from infermux.contract.protocols import Session
from infermux.contract.results import Message, ToolCall
from infermux.contract.vision import Picture
from infermux.media.images import MAX_PIXELS, read_picture
from infermux.server.errors import unsupported
from infermux.server.text.parameters import call_arguments
from infermux.server.text.request import TextRequest, Turn

MAX_IMAGES = 256


def read_pictures(session: Session, request: TextRequest) -> dict[bytes, Picture]:
    """A small body can hold many files that are each huge once decoded."""
    files = [file for turn in request.turns for file in turn.images]
    if len(files) > MAX_IMAGES:
        raise unsupported("messages", f"A request may have {MAX_IMAGES} images.")
    if files:  # A model that sees none says so before any is decoded.
        session.add_message("user", [np.zeros((32, 32, 3), np.uint8)])
        session.rewind(messages=0)
    pictures, pixels = {}, 0
    for file in files:
        picture = pictures[file] = read_picture(file)
        pixels += picture.pixels[..., 0].size
        if pixels > MAX_PIXELS:
            raise unsupported("messages", f"A request's images may have {MAX_PIXELS:,} pixels together.")
    return pictures


def add_prompt(session: Session, request: TextRequest, pictures: dict[bytes, Picture]) -> None:
    if request.turns:
        session.add_messages([_message(turn, pictures.__getitem__) for turn in request.turns])
    elif isinstance(request.prompt, str):
        session.add_query_chunk(request.prompt)
    else:
        session.add_tokens(request.prompt)


def _message(turn: Turn, picture: Callable[[bytes], Picture]) -> Message:
    return Message(
        role=turn.role,
        content=tuple(_content(turn, picture)),
        reasoning="\n".join(turn.thoughts),
        tool_calls=[
            ToolCall(id=c.id, name=c.name, arguments=call_arguments(c.arguments)) for c in turn.calls
        ],
        tool_call_id=turn.call_id,
        name=turn.name,
    )


def _content(turn: Turn, picture: Callable[[bytes], Picture]) -> Iterator[str | Picture]:
    """Clients send separate texts as parts, which a session would glue together."""
    for before, part in itertools.pairwise([b"", *turn.parts]):
        if isinstance(part, bytes):
            yield picture(part)
        else:
            yield f"\n{part}" if isinstance(before, str) else part
