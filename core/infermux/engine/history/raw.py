"""What a session holds. Histories are immutable, so a clone shares one and a failed call changes none."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

import attrs

from infermux.contract.errors import InputError
from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Message
from infermux.engine.common_prefix import common_prefix
from infermux.text.encoding import encode_after
from infermux.text.reading.markup import Markup
from infermux.text.tools import Tool

# About what a template adds to a message.
_TURN_CHARACTERS = 16
MIXED = "A session is raw or a chat, and this one is {}. Use another session, or rewind(0)."


@attrs.frozen(kw_only=True)
class Reply:
    """What a generation delivered."""

    #: With its reasoning and its markup, which `markup` tells apart.
    text: str
    markup: Markup
    ids: Sequence[int]
    #: False if `length` or a cancel cut it short, so that the next call goes on with it.
    finished: bool


@attrs.frozen(kw_only=True)
class History(ABC):
    tokenizer: Tokenizer
    #: The begin token, where every prompt must start with it.
    bos_id: int | None
    #: Never changed in place.
    ids: list[int] = attrs.Factory(list)
    #: How many of `ids` were there when the last reply ended.
    settled: int = 0

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    def is_empty(self) -> bool:
        return not self.length and not self.messages

    @property
    def messages(self) -> list[Message]:
        return []

    @abstractmethod
    def emptied(self) -> Self:
        """Of the same kind, with nothing in it."""

    def with_input(self, pieces: Sequence[str | list[int]]) -> Self:
        """With more raw text and token ids."""
        raise InputError(MIXED.format("a chat"))

    def with_messages(self, messages: Sequence[Message]) -> Self:
        raise InputError(MIXED.format("raw"))

    def with_tools(self, tools: tuple[Tool, ...]) -> Self:
        if tools:
            raise InputError("Tools need a chat, and this session is raw. Use add_message.")
        return self

    def with_thinking(self, thinking: bool | None) -> Self:
        return self

    def continued(self) -> Self:
        """With its last message as a reply that was cut short."""
        raise InputError("continue_final_message needs a chat that ends with the assistant's text.")

    def first_messages(self, count: int) -> Self:
        return self._keeping(range(count))

    @property
    def open_reply(self) -> Sequence[int]:
        """The trailing ids, if they are a reply that was cut short."""
        return ()

    @property
    def open_text(self) -> str:
        """In a chat, the text of `open_reply`."""
        return ""

    def markup(self, *, with_calls: bool = True) -> Markup:
        """What the next reply may hold."""
        return Markup()

    @property
    def text_context(self) -> Sequence[int]:
        """The ids whose text the next reply continues."""
        return self.open_reply

    def awaiting_reply(self) -> Self:
        """With whatever must stand before a reply."""
        return self

    @abstractmethod
    def with_reply(self, reply: Reply) -> Self: ...

    @abstractmethod
    def first_tokens(self, length: int) -> Self: ...

    def shortened_to(self, length: int) -> Self:
        """Without as many of the oldest exchanges as it takes, and as can go. System messages stay."""
        if self.length <= length:
            return self
        messages = self.messages
        starts = [at for at, message in enumerate(messages) if message.role == "user"][1:]
        if not starts:
            return self
        tried: dict[int, Self] = {}

        def fits(index: int) -> bool:
            kept = [
                at for at, message in enumerate(messages) if message.role == "system" or at >= starts[index]
            ]
            tried[index] = self._keeping(kept)
            return tried[index].length <= length

        # Each try is a render, so the first goes by the messages' characters.
        sizes = [0, *itertools.accumulate(len(message.text) + _TURN_CHARACTERS for message in messages)]
        excess = sizes[-1] * (1 - length / self.length)
        guess = bisect.bisect_left(starts, excess, hi=len(starts) - 1, key=sizes.__getitem__)
        return tried[_first_true(fits, guess, len(starts) - 1)]

    def _keeping(self, indices: Sequence[int]) -> Self:
        """With only these messages."""
        raise InputError(MIXED.format("raw"))

    def _with_ids(self, ids: list[int], **changes: object) -> Self:
        settled = min(self.settled, common_prefix(self.ids, ids))
        return attrs.evolve(self, ids=ids, **{"settled": settled, **changes})  # type: ignore[arg-type]

    def _begun(self, ids: list[int]) -> list[int]:
        return ids if self.bos_id is None or ids[:1] == [self.bos_id] else [self.bos_id, *ids]


@attrs.frozen(kw_only=True)
class RawHistory(History):
    #: The text added since the last ids were given or generated, and where its tokens start.
    tail: str = ""
    tail_start: int = 0
    #: The `(start, end)` of each reply in `ids`.
    replies: tuple[tuple[int, int], ...] = ()
    is_open: bool = False

    @property
    def open_reply(self) -> Sequence[int]:
        return self.ids[self.replies[-1][0] :] if self.is_open else ()

    @property
    def text_context(self) -> Sequence[int]:
        return self.ids

    def emptied(self) -> Self:
        return type(self)(tokenizer=self.tokenizer, bos_id=self.bos_id)

    def with_input(self, pieces: Sequence[str | list[int]]) -> Self:
        ids, tail, start = list(self.ids), self.tail, self.tail_start
        for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                tail += "".join(map(str, run))
                del ids[start:]
                added = encode_after(self.tokenizer, ids[-1] if ids else None, tail)
                ids += added if ids else self._begun(added)
            else:
                ids += itertools.chain.from_iterable(run)  # type: ignore[arg-type]
                tail, start = "", len(ids)
        return self._with_ids(ids, tail=tail, tail_start=start, is_open=False)

    def with_reply(self, reply: Reply) -> Self:
        ids = [*self.ids, *reply.ids]
        earlier = self.replies[:-1] if self.is_open else self.replies
        span = (len(self.ids) - len(self.open_reply), len(ids))
        return self._fixed(ids, replies=(*earlier, span), is_open=not reply.finished, settled=len(ids))

    def first_tokens(self, length: int) -> Self:
        replies = tuple((start, min(end, length)) for start, end in self.replies if start < length)
        inside = any(start < length < end for start, end in self.replies)
        return self._fixed(self.ids[:length], replies=replies, is_open=inside)

    def _fixed(self, ids: list[int], **changes: object) -> Self:
        return self._with_ids(ids, tail="", tail_start=len(ids), **changes)


def _first_true(is_true: Callable[[int], bool], guess: int, last: int) -> int:
    """The first index up to `last` that is true, or else `last`. It has been tried, as have few others."""
    low, high, stride = -1, last + 1, 1
    while high - low > 1:
        if is_true(guess):
            high, guess = guess, guess - stride
        else:
            low, guess = guess, guess + stride
        stride *= 2
        if not low < guess < high:
            guess = (low + high) // 2
    return min(high, last)


def require_position(value: object, name: str, limit: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= value.__index__() <= limit:
        raise InputError(f"Cannot rewind to {value!r} {name}: the session holds {limit}.")
    return int(value.__index__())
