"""Refuses a request that cannot fit, at a cost that depends on the model's window and not on the request."""

import itertools
from collections.abc import Iterable, Iterator

from infermux.contract.errors import ContextOverflowError
from infermux.contract.protocols import Engine
from infermux.server.errors import unsupported
from infermux.server.text.request import TextRequest, texts_in

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
#: In all of a request's choices, alternatives included.
MAX_LOGPROBS = 250_000
# What a template or `drop_oldest` leaves out may fill a second window, or this many tokens if that is more.
_MOST_TOKENS = 1 << 18
_MOST_CHARACTERS = 1 << 20
_MOST_CHARACTERS_A_TOKEN = 32
_PIECE_CHARACTERS = 1 << 14
# A text that is cut into pieces can have a few more tokens at each end.
_SLACK_TOKENS = 4


def require_few_characters(engine: Engine, request: TextRequest) -> int:
    """Gives their count."""
    window, characters = engine.info.max_num_tokens, 0
    if len(request.turns) > MAX_MESSAGES:
        raise unsupported("messages", f"A conversation may have {MAX_MESSAGES:,} messages.")
    if isinstance(request.prompt, list) and len(request.prompt) > window:
        raise ContextOverflowError(len(request.prompt), window)
    for text in itertools.chain(_shown_texts(request), _optional_texts(request)):
        characters += len(text) + 1
        if characters > max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * window):
            raise ContextOverflowError(characters // _MOST_CHARACTERS_A_TOKEN + 1, window)
    return characters


def require_few_tokens(engine: Engine, request: TextRequest, may_overflow: bool) -> None:
    """Counts in small pieces, and stops at the limit. The session has the last word on what passes."""
    window, tokens = engine.info.max_num_tokens, 0
    with engine.create_session() as session:
        for texts, are_shown in (
            (_shown_texts(request), not may_overflow),
            (_optional_texts(request), False),
        ):
            for piece in _pieces(texts):
                tokens += session.size_in_tokens(piece) - _SLACK_TOKENS
                if tokens > (window if are_shown else max(2 * window, _MOST_TOKENS)):
                    raise ContextOverflowError(tokens, window)


def _shown_texts(request: TextRequest) -> Iterator[str]:
    if isinstance(request.prompt, str):
        yield request.prompt
    for turn in request.turns:
        yield from turn.texts()
    for tool in request.tools:
        yield tool["function"].get("description", "")


def _optional_texts(request: TextRequest) -> Iterator[str]:
    for turn in request.turns:
        yield from turn.optional_texts()
    for tool in request.tools:
        yield from texts_in({**tool["function"], "description": ""})


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """A line break stands for what a template puts between two texts."""
    piece = ""
    for text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece += "\n" * (not start) + text[start : start + _PIECE_CHARACTERS]
            if len(piece) >= _PIECE_CHARACTERS:
                yield piece
                piece = ""
    yield piece
