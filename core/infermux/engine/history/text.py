"""The history of a runtime that hides its tokens. It keeps text, and each reply replays that."""

from collections.abc import Callable, Sequence
from typing import Self

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.errors import InferenceError, UnsupportedFeatureError, reraised_as
from infermux.contract.results import Message
from infermux.engine.history.raw import History, Reply
from infermux.text.reading.markup import THOUGHTS_ONLY, Markup
from infermux.text.reading.reader import read_reply


def hidden(what: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(f"This backend hides its tokens and logits, so it has no {what}.")


class HiddenTokenizer:
    vocab_size = 0
    bos_id = None
    eos_ids = ()

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        raise hidden("encode")

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        if ids:
            raise hidden("decode")
        return ""

    def token_bytes(self, id: int) -> bytes:
        raise hidden("token_bytes")


@attrs.frozen(kw_only=True)
class TextHistory(History):
    measure: Callable[[Prompt], int]
    prompt: Prompt = attrs.Factory(Prompt)
    size: int = 0

    @property
    def length(self) -> int:
        return self.size

    @property
    def messages(self) -> list[Message]:
        unfinished = [read_reply(self.markup(), self.open_text, is_whole=False)] if self.open_text else []
        return [*self.prompt.messages, *unfinished]

    @property
    def open_text(self) -> str:
        return self.prompt.reply

    def markup(self, *, with_calls: bool = True) -> Markup:
        return THOUGHTS_ONLY if self.prompt.messages else Markup()

    def continued(self) -> Self:
        if self.open_text:
            return self
        if not (messages := self.prompt.messages) or messages[-1].role != "assistant":
            return super().continued()
        return self.with_prompt(Prompt(messages=messages[:-1], reply=messages[-1].text))

    def emptied(self) -> Self:
        return attrs.evolve(self, prompt=Prompt(), size=0, settled=0)

    def with_input(self, pieces: Sequence[str | list[int]]) -> Self:
        if self.messages:
            return super().with_input(pieces)
        return self.with_prompt(Prompt(text=self.prompt.text + "".join(map(str, pieces))))

    def with_messages(self, messages: Sequence[Message]) -> Self:
        if self.prompt.text:
            return super().with_messages(messages)
        if any(message.pictures or message.tool_calls for message in messages):
            raise hidden("images or tool calls")
        return self.with_prompt(Prompt(messages=(*self.messages, *messages)))

    def with_reply(self, reply: Reply) -> Self:
        prompt, text = self.prompt, self.prompt.reply + reply.text
        if prompt.text:
            prompt = Prompt(text=prompt.text + text)
        elif reply.finished:
            prompt = Prompt(messages=(*prompt.messages, read_reply(reply.markup, text, is_whole=True)))
        else:
            prompt = Prompt(messages=prompt.messages, reply=text)
        history = self.with_prompt(prompt)
        return attrs.evolve(history, settled=history.size)

    def first_tokens(self, length: int) -> Self:
        raise hidden("rewind by tokens; rewind(messages=...) and rewind(0) work")

    def _keeping(self, indices: Sequence[int]) -> Self:
        return self.with_prompt(Prompt(messages=tuple(map(self.messages.__getitem__, indices))))

    def with_prompt(self, prompt: Prompt) -> Self:
        with reraised_as(InferenceError, "The backend failed to count tokens"):
            size = self.measure(prompt)
        return attrs.evolve(self, prompt=prompt, size=size, settled=min(self.settled, size))
