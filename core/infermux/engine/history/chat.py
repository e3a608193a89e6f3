"""The history of a chat: always the text of a fresh render, with generated replies as their own ids."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from infermux.contract.errors import InputError
from infermux.contract.results import Message
from infermux.contract.vision import Picture
from infermux.engine.common_prefix import common_prefix
from infermux.engine.history.raw import History, Reply
from infermux.engine.history.turns import Generated, Turn
from infermux.text.calls import Tool, name_of
from infermux.text.encoding import decoder_with, encode_escaped, escape_all
from infermux.text.replies import END_THINK, THINK, ReplyFormat
from infermux.text.template import ChatTemplate

# Enough of a prompt's end to see whether it opens or closes the reasoning.
_LEAD_CHARACTERS = 24


@attrs.frozen(kw_only=True)
class ChatHistory(History):
    template: ChatTemplate
    tools: tuple[Tool, ...] = ()
    turns: tuple[Turn, ...] = ()
    #: Where the generated turns lie in `ids`, by index. One that the template rewrote is absent.
    spans: Mapping[int, tuple[int, int]] = attrs.Factory(dict)
    #: Set while `ids` end with the template's prompt for a reply: the last characters of that text.
    lead: str | None = None

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def pictures(self) -> list[Picture]:
        return [picture for turn in self.turns for picture in turn.message.pictures]

    @property
    def image_positions(self) -> list[int]:
        """Where in `ids` the pictures' rows stand."""
        token = self.template.vision.token_id if self.template.vision else None
        found = (at for at, other in enumerate(self.ids) if other == token)
        return [at for at in found if not any(start <= at < end for start, end in self.spans.values())]

    @property
    def open_reply(self) -> Sequence[int]:
        return self._open.ids if self._open else ()

    @property
    def open_text(self) -> str:
        return self._open.text if self._open else ""

    @property
    def reply_format(self) -> ReplyFormat:
        if self._open:
            return self.format_after(self._open.lead, len(self.turns) - 1)
        return self.format_after(self.lead or "", len(self.turns))

    def format_after(self, lead: str, position: int) -> ReplyFormat:
        is_reasoner = END_THINK in self.template.source or len(self.tokenizer.encode(END_THINK)) == 1
        return ReplyFormat(
            reads_thoughts=True,
            is_thinking=lead.rstrip().endswith(THINK),
            may_think=is_reasoner and not lead.rstrip().endswith(END_THINK),
            calls=self.template.call_format if self.tools else None,
            tool_names=[name_of(tool) for tool in self.tools],
            position=position,
        )

    def emptied(self) -> Self:
        return self._built(())

    def with_messages(self, messages: Sequence[Message]) -> Self:
        return self._built((*self.turns, *(Turn.of(self.tokenizer, message) for message in messages)))

    def with_template(self, template: ChatTemplate) -> Self:
        return attrs.evolve(self, template=template)._built(self.turns)

    def with_tools(self, tools: tuple[Tool, ...]) -> Self:
        return self if tools == self.tools else attrs.evolve(self, tools=tools)._built(self.turns)

    def awaiting_reply(self) -> Self:
        return self if self.open_reply or self.lead is not None else self._rendered(self.turns, prompt=True)

    def with_reply(self, reply: Reply) -> Self:
        turns, lead = (self.turns[:-1], self._open.lead) if self._open else (self.turns, self.lead or "")
        generated = Generated(
            text=self.open_text + reply.text,
            ids=(*self.open_reply, *reply.ids),
            lead=lead,
            is_open=not reply.finished,
        )
        ids = [*self.ids, *reply.ids]
        spans = {**self.spans, len(turns): (len(self.ids) - len(self.open_reply), len(ids))}
        turns = (*turns, self._turn(generated, reply.format))
        return self._with_ids(ids, turns=turns, spans=spans, lead=None, settled=len(ids))

    def first_tokens(self, length: int) -> Self:
        kept = self.ids[:length]
        for index, (start, end) in self.spans.items():
            if start < length <= end:
                turn = self.turns[index] if length == end else self._cut(index, kept[start:])
                spans = {i: span for i, span in self.spans.items() if i < index} | {index: (start, length)}
                return self._with_ids(kept, turns=(*self.turns[:index], turn), spans=spans, lead=None)
        nearest = 0
        for count in range(self._turns_past(length), 0, -1):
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

    @property
    def _open(self) -> Generated | None:
        generated = self.turns[-1].generated if self.turns else None
        return generated if generated and generated.is_open and generated.ids else None

    def _turns_past(self, length: int) -> int:
        """A number of turns that spell more than the first `length` ids, and few more. Failing that, all."""

        def is_past(count: int) -> bool:
            start = self._rendered_if_possible(self.turns[:count], prompt=False)
            return common_prefix(start.ids, self.ids) > length

        counts = range(len(self.turns))
        return bisect.bisect_left(counts, True, min(1, len(counts)), key=is_past)

    def _keeping(self, indices: Sequence[int]) -> Self:
        return self._built(tuple(self.turns[index] for index in indices))

    def _turn(self, generated: Generated, format: ReplyFormat) -> Turn:
        message = format.message(generated.text, is_whole=not generated.is_open)
        return Turn.of(self.tokenizer, message, generated, format.markers)

    def _cut(self, index: int, ids: list[int]) -> Turn:
        whole = self.turns[index].generated
        assert whole is not None
        format = self.format_after(whole.lead, index)
        text = decoder_with(self.tokenizer, format.markers)(ids).rstrip("\ufffd")
        return self._turn(attrs.evolve(whole, text=text, ids=tuple(ids), is_open=True), format)

    def _built(self, turns: tuple[Turn, ...]) -> Self:
        """The history as it stands when `turns` have just been added or generated."""
        if not turns:
            return self._with_ids([], turns=(), spans={}, lead=None)
        last = turns[-1]
        if last.generated is None:
            return self._rendered_if_possible(turns, prompt=last.message.role not in ("assistant", "system"))
        before = self._rendered(turns[:-1], prompt=True)
        ids = [*before.ids, *last.generated.ids]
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
        text = self.template.render(
            [turn.escaped for turn in turns],
            tools=escape_all(self.tokenizer, self.tools),
            add_generation_prompt=prompt,
        )
        ids: list[int] = []
        spans = {}
        cursor = passed = 0  # What is encoded, and what is known to belong to earlier turns.

        def encode(piece: str) -> None:
            added = encode_escaped(self.tokenizer, ids[-1] if ids else None, piece)
            ids.extend(added if ids or not added else self._begun(added))

        for index, turn in enumerate(turns):
            if found := turn.find_reply(self.tokenizer, text, passed):
                start, end, reply_ids = found
                encode(text[cursor:start])
                spans[index] = (len(ids), len(ids) + len(reply_ids))
                ids.extend(reply_ids)
                cursor = passed = end
            else:
                passed = turn.skip(text, passed)
        encode(text[cursor:])
        lead = text[-_LEAD_CHARACTERS:] if prompt else None
        return self._with_ids(ids, turns=turns, spans=spans, lead=lead)
