"""Lets a history grow in linear time.

A template renders only whole chats, and a tokenizer only whole texts. So small additions to a long history
are checked on their own and set aside, and join it together when it is next needed.
"""

import functools
import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import attrs

from infermux.contract.errors import InputError
from infermux.contract.results import Message
from infermux.engine.history.raw import History
from infermux.engine.limits import Limits

#: Raw text, token ids, or a chat's message.
Addition = str | list[int] | Message

# Shorter histories are simply built again.
_LEAST_MESSAGES, _LEAST_TOKENS = 32, 256
# An addition may take more tokens in its real place than where it was tried.
_MARGIN = 2


@attrs.frozen(eq=False, repr=False)
class _Pending:
    """A list that grows without being copied."""

    earlier: "_Pending | None"
    additions: Sequence[Addition]
    count: int


@attrs.frozen(kw_only=True, slots=False)
class Log:
    """Like a history, it is immutable."""

    base: History
    limits: Limits
    drops_oldest: bool
    pending: _Pending | None = None
    #: At least the tokens that the history cannot do without. Unless it `drops_oldest`, that is all of them.
    least_room: int = 0
    #: The few messages after which the next is tried.
    context: Sequence[Message] = ()

    @functools.cached_property
    def history(self) -> History:
        return self.base if self.pending is None else self._joined(self._additions())

    @property
    def is_empty(self) -> bool:
        return self.pending is None and self.base.is_empty

    def holding(self, history: History) -> "Log":
        return Log(base=history, limits=self.limits, drops_oldest=self.drops_oldest)

    def fitted(self, history: History) -> "Log":
        """`holding`, once the history is known to fit."""
        if self.drops_oldest:
            history = history.shortened_to(self.limits.max_num_tokens)
        self.limits.require_room(history.length)
        self.limits.require_ids(history.ids)
        return self.holding(history)

    def adding(self, additions: Sequence[Addition]) -> "Log":
        if self.pending is not None and "history" in vars(self):
            return self.holding(self.history).adding(additions)
        with suppress(InputError):  # The whole history decides whether it is refused.
            if deferred := self._deferring(additions):
                return deferred
        return self.fitted(_extended(self.base, [*self._additions(), *additions]))

    def first_messages(self, count: int) -> History | None:
        """A start of the chat that ends before its last message, if that needs no render of the rest."""
        additions, known = self._additions(), len(self.base.messages)
        if self.drops_oldest or not known or not 0 < count < known + len(additions):
            return None
        return self._joined(additions[: count - known]) if count > known else self.base.first_messages(count)

    def _deferring(self, additions: Sequence[Addition]) -> "Log | None":
        base, count = self.base, len(additions) + (self.pending.count if self.pending else 0)
        messages = [addition for addition in additions if isinstance(addition, Message)]
        context = self.context if self.pending else _context_of(base.messages)
        if bool(messages) != bool(context) or len(additions) > _LEAST_MESSAGES:
            return None
        if self.pending is None and (
            len(base.messages) < _LEAST_MESSAGES if messages else base.length < _LEAST_TOKENS
        ):
            return None
        if self.drops_oldest and count > base.length:  # Or nothing would bound the memory.
            return None
        before = _extended(base.emptied(), context)
        after = _extended(before, additions)
        self.limits.require_ids(after.ids)
        room = self.least_room if self.pending else base.length
        room += _MARGIN * max(1, after.length - before.length)
        if self.drops_oldest and any(message.role == "user" for message in messages):
            room = after.length
        if room > self.limits.max_num_tokens:
            return None
        pending = _Pending(self.pending, additions, count)
        return attrs.evolve(
            self, pending=pending, least_room=room, context=_context_of([*context, *messages])
        )

    def _additions(self) -> list[Addition]:
        runs, pending = [], self.pending
        while pending is not None:
            runs.append(pending.additions)
            pending = pending.earlier
        return list(itertools.chain.from_iterable(reversed(runs)))

    def _joined(self, additions: Sequence[Addition]) -> History:
        history = _extended(self.base, additions)
        return history.shortened_to(self.limits.max_num_tokens) if self.drops_oldest else history


def _extended(history: History, additions: Sequence[Addition]) -> History:
    for is_chat, run in itertools.groupby(additions, lambda addition: isinstance(addition, Message)):
        alike: list[Any] = list(run)
        history = history.with_messages(alike) if is_chat else history.with_input(alike)
    return history


def _context_of(messages: Sequence[Message]) -> list[Message]:
    """A short chat that ends as this one does: its system message, last question, last reply and end."""
    if not messages:
        return []
    latest = {message.role: at for at, message in enumerate(messages)}
    start = latest.get("user", 0)
    kept = {start, max(start, latest.get("assistant", 0)), len(messages) - 1}
    return [messages[at] for at in sorted(kept | {0} if messages[0].role == "system" else kept)]
