"""The history of a chat: always the text of a fresh render, with generated replies as their own ids."""

from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from infermux.contract.errors import InputError
from infermux.contract.results import Message
from infermux.engine.history import History, Reply
from infermux.text.encoding import control_text, encode_escaped, escape
from infermux.text.template import ChatTemplate

# How much of the text before a reply is kept to find the reply in later renders.
_LEAD_CHARACTERS = 8


@attrs.frozen(kw_only=True)
class Turn:
    message: Message
    #: The content as the template gets it, with control tokens hidden.
    escaped: str
    #: Set on a reply that the model generated.
    ids: tuple[int, ...] | None = None
    lead: str = ""
    is_open: bool = False


@attrs.frozen(kw_only=True)
class ChatHistory(History):
    template: ChatTemplate
    turns: tuple[Turn, ...] = ()
    #: Where the generated turns lie in `ids`, by index. One that the template rewrote is absent.
    spans: Mapping[int, tuple[int, int]] = attrs.Factory(dict)
    #: Set while `ids` end with the template's prompt for a reply: the last characters of that text.
    lead: str | None = None

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def open_reply(self) -> Sequence[int]:
        return (self.turns[-1].ids or ()) if self.turns and self.turns[-1].is_open else ()

    def with_message(self, message: Message) -> Self:
        turn = Turn(message=message, escaped=escape(self.tokenizer, message.content))
        return self._built((*self.turns, turn))

    def with_template(self, template: ChatTemplate) -> Self:
        return attrs.evolve(self, template=template)._built(self.turns)

    def awaiting_reply(self) -> Self:
        return self if self.open_reply or self.lead is not None else self._rendered(self.turns, prompt=True)

    def with_reply(self, reply: Reply) -> Self:
        turns, text, lead = self.turns, reply.text, self.lead or ""
        if self.open_reply:
            turns, text, lead = turns[:-1], turns[-1].message.content + text, turns[-1].lead
        turn = self._generated(text, (*self.open_reply, *reply.ids), lead, is_open=not reply.finished)
        ids = [*self.ids, *reply.ids]
        spans = {**self.spans, len(turns): (len(self.ids) - len(self.open_reply), len(ids))}
        return self._with_ids(ids, turns=(*turns, turn), spans=spans, lead=None, settled=len(ids))

    def first_tokens(self, length: int) -> Self:
        kept = self.ids[:length]
        for index, (start, end) in self.spans.items():
            if start < length <= end:
                turn, ids = self.turns[index], tuple(kept[start:])
                if length < end:
                    text = self.tokenizer.decode(ids).rstrip("\ufffd")
                    turn = self._generated(text, ids, turn.lead, is_open=True)
                spans = {i: span for i, span in self.spans.items() if i < index} | {index: (start, length)}
                return self._with_ids(kept, turns=(*self.turns[:index], turn), spans=spans, lead=None)
        nearest = 0
        for count in range(len(self.turns), 0, -1):
            turns = self.turns[:count]
            cuts = [self._built(turns), self._rendered_if_possible(turns, prompt=False)]
            if turns[-1].message.role != "assistant":
                cuts.append(self._rendered_if_possible(turns, prompt=True))
            if cut := next((cut for cut in cuts if cut.ids == kept), None):
                return cut
            if nearest := max((len(cut.ids) for cut in cuts if len(cut.ids) < length), default=0):
                break
        raise InputError(
            f"A chat can be rewound between messages or inside a reply, and token {length} is neither. "
            f"Use rewind({nearest}), or rewind(messages=...)."
        )

    def _keeping(self, indices: Sequence[int]) -> Self:
        return self._built(tuple(self.turns[index] for index in indices))

    def _generated(self, text: str, ids: tuple[int, ...], lead: str, *, is_open: bool) -> Turn:
        message = Message(role="assistant", content=text)
        return Turn(
            message=message, escaped=escape(self.tokenizer, text), ids=ids, lead=lead, is_open=is_open
        )

    def _built(self, turns: tuple[Turn, ...]) -> Self:
        """The history as it stands when `turns` have just been added or generated."""
        if not turns:
            return self._with_ids([], turns=(), spans={}, lead=None)
        last = turns[-1]
        if last.ids is None:
            return self._rendered_if_possible(turns, prompt=last.message.role not in ("assistant", "system"))
        before = self._rendered(turns[:-1], prompt=True)
        ids = [*before.ids, *last.ids]
        spans = {**before.spans, len(turns) - 1: (len(before.ids), len(ids))}
        return self._with_ids(ids, turns=turns, spans=spans, lead=None)

    def _rendered_if_possible(self, turns: tuple[Turn, ...], *, prompt: bool) -> Self:
        try:
            return self._rendered(turns, prompt=prompt)
        except InputError:
            if any(turn.message.role == "user" for turn in turns):
                raise
            # Some templates refuse a chat until its first user turn.
            return self._with_ids([], turns=turns, spans={}, lead=None)

    def _rendered(self, turns: tuple[Turn, ...], *, prompt: bool) -> Self:
        messages = [attrs.evolve(turn.message, content=turn.escaped) for turn in turns]
        text = self.template.render(messages, add_generation_prompt=prompt)
        ids: list[int] = []
        spans = {}
        cursor = passed = 0  # What is encoded, and what is known to belong to earlier turns.

        def encode(piece: str) -> None:
            added = encode_escaped(self.tokenizer, ids[-1] if ids else None, piece)
            ids.extend(added if ids or not added else self._begun(added))

        for index, turn in enumerate(turns):
            if found := self._find_reply(turn, text, max(cursor, passed)):
                start, end, reply_ids = found
                encode(text[cursor:start])
                spans[index] = (len(ids), len(ids) + len(reply_ids))
                ids.extend(reply_ids)
                cursor = end
            elif turn.message.role != "system":  # Some templates move that one.
                at = text.find(content := turn.escaped.strip(), max(cursor, passed))
                # The next reply's lead may reach back into this text.
                passed = max(passed, at + len(content) - _LEAD_CHARACTERS if at >= 0 else 0, at)
        encode(text[cursor:])
        lead = text[-_LEAD_CHARACTERS:] if prompt else None
        return self._with_ids(ids, turns=turns, spans=spans, lead=lead)

    def _find_reply(self, turn: Turn, text: str, cursor: int) -> tuple[int, int, Sequence[int]] | None:
        """Where a generated turn stands unchanged in `text`, and the ids that spell that stretch."""
        if not turn.ids:
            return None
        for space in ("", " "):  # Templates for SentencePiece write the space that decoding strips.
            at = text.find(turn.lead + space + turn.escaped, cursor)
            if at < 0:
                continue
            start = at + len(turn.lead)
            end = start + len(space + turn.escaped)
            if turn.ids[-1] not in self.tokenizer.eos_ids:
                return start, end, turn.ids
            closing = control_text(self.tokenizer, turn.ids[-1])
            if closing and text.startswith(closing, end):
                return start, end + len(closing), turn.ids
            return start, end, turn.ids[:-1]  # The template closes the turn in its own way.
        return None
