"""Refuses input that cannot fit, without tokenizing much more of it than could."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs

from infermux.contract.errors import ContextOverflowError
from infermux.contract.results import Message
from infermux.engine.limits import Limits

# A tokenizer takes a few hundred bytes of memory for each character that it is given at once.
_SLICE_CHARACTERS = 1 << 16
# Less text than this is cheap enough to count exactly.
_ALWAYS_COUNTED = 1 << 17
# Slices, and JSON in place of what a template writes, may overstate the count. Near misses go on.
_MARGIN = 2


@attrs.frozen
class Sizer:
    limits: Limits
    count_tokens: Callable[[str], int]

    def require_fit(self, texts: Sequence[str]) -> None:
        characters, most = sum(map(len, texts)), _MARGIN * self.limits.max_num_tokens
        self.limits.require_characters(characters)
        if characters > _ALWAYS_COUNTED and (tokens := self._count("".join(texts), most)) > most:
            raise ContextOverflowError(tokens, self.limits.max_num_tokens)

    def require_json_fit(self, *values: object) -> None:
        """Of tools, and other values that a template writes out."""
        self.require_fit([_json(value) for value in values if value])

    def require_chat_fit(self, messages: Sequence[Message]) -> None:
        if len(messages) > _MARGIN * self.limits.max_num_tokens:
            raise ContextOverflowError(len(messages), self.limits.max_num_tokens)
        texts = list(_texts(messages))
        # Many templates leave out earlier reasoning, so its tokens may never be needed.
        self.limits.require_characters(sum(map(len, texts)) + sum(len(m.reasoning) for m in messages))
        self.require_fit(texts)

    def newest_that_may_fit(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Without the oldest exchanges that `drop_oldest` is sure to drop. The last one must fit."""
        limits = self.limits
        starts = [0, *[at for at, message in enumerate(messages) if message.role == "user"][1:]]
        kept = starts.pop()
        self.require_chat_fit(_without_exchanges_before(kept, messages))
        tokens = characters = 0
        for start in reversed(starts):
            exchange = [message for message in messages[start:kept] if message.role != "system"]
            text = "".join(_texts(exchange))
            characters += len(text) + sum(len(message.reasoning) for message in exchange)
            if characters > limits.max_characters:
                break
            tokens += len(exchange) + self._count(text, _MARGIN * limits.max_num_tokens - tokens)
            if tokens > _MARGIN * limits.max_num_tokens:
                break
            kept = start
        return _without_exchanges_before(kept, messages)

    def _count(self, text: str, most: int) -> int:
        """The tokens of `text`. Past `most` the rest is only estimated."""
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            end = min(start + _SLICE_CHARACTERS, len(text))
            tokens += self.count_tokens(text[start:end])
            if tokens > most:
                return tokens * len(text) // end
        return tokens


def _without_exchanges_before(start: int, messages: Sequence[Message]) -> list[Message]:
    return [*(message for message in messages[:start] if message.role == "system"), *messages[start:]]


def _texts(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        yield from (part for part in message.parts if isinstance(part, str))
        yield from (call.id + call.name + _json(call.arguments) for call in message.tool_calls)
        yield (message.tool_call_id or "") + (message.name or "")


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str, skipkeys=True)
    except (ValueError, RecursionError):  # It is refused where it is parsed.
        return ""
