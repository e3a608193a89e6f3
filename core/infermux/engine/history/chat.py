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
from infermux.text.encoding import decoder_with, encode_escaped, escape, escape_all
from infermux.text.reading.markup import Markup
from infermux.text.reading.reader import read_reply
from infermux.text.template import LEAD_CHARACTERS, ChatTemplate
from infermux.text.tools import Tool

# Marks the end of a message in its render. Its space shows whether the template trims.
_END_OF_TEXT = "\ufdd2 "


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

    def markup(self, *, with_calls: bool = True) -> Markup:
        lead = self._open.lead if self._open else self.lead or ""
        return self.template.markup(self.tokenizer, lead, self.tools if with_calls else ())

    def emptied(self) -> Self:
        return self._built(())

    def with_messages(self, messages: Sequence[Message]) -> Self:
        return self._built((*self.turns, *(Turn.of(self.tokenizer, message) for message in messages)))

    def with_template(self, template: ChatTemplate) -> Self:
        return attrs.evolve(self, template=template)._built(self.turns)

    def with_tools(self, tools: tuple[Tool, ...]) -> Self:
        return self if tools == self.tools else attrs.evolve(self, tools=tools)._built(self.turns)

    def with_thinking(self, thinking: bool | None) -> Self:
        if thinking == self.template.thinking or self._open:
            return self
        return self.with_template(attrs.evolve(self.template, thinking=thinking))

    def continued(self) -> Self:
        if self._open:
            return self
        if not self.turns or (last := self.turns[-1]).message.role != "assistant" or last.message.tool_calls:
            return super().continued()
        if not last.message.text.strip():
            return self._thinking_on(last.message.reasoning)
        marked = attrs.evolve(last.escaped, content=last.escaped.text + _END_OF_TEXT)
        text = self._text([*(turn.escaped for turn in self.turns[:-1]), marked], prompt=False)
        text, found, after = text.rpartition(_END_OF_TEXT[0])
        if not found or (start := text.rfind(last.escaped.text.strip())) < 0:
            raise InputError("The chat template rewrites the last message, so it cannot be continued.")
        said, head = last.message.text, text[:start]
        if not after.startswith(" "):
            said, text = said.rstrip(), text.rstrip()
        whole = self._encoded(self.turns[:-1], text, lead=None)
        start = common_prefix(whole.ids, self._encoded(self.turns[:-1], head, lead=None).ids)
        generated = Generated(
            text=said, ids=tuple(whole.ids[start:]), lead=head[-LEAD_CHARACTERS:], is_open=True
        )
        return attrs.evolve(
            whole,
            turns=(*whole.turns, Turn.of(self.tokenizer, last.message, generated)),
            spans={**whole.spans, len(whole.turns): (start, whole.length)},
        )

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
        turns = (*turns, self._turn(generated, reply.markup, self.turns[-1] if self._open else None))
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

    def _thinking_on(self, thoughts: str) -> Self:
        """For a last message that has no answer yet."""
        before = self._rendered(self.turns[:-1], prompt=True)
        markup = before.markup()
        if not (thoughts and markup.format.thoughts):
            return before
        opening = "" if markup.is_thinking else markup.format.thoughts[0]
        ids = encode_escaped(self.tokenizer, before.ids[-1], opening + escape(self.tokenizer, thoughts))
        reply = Reply(text=opening + thoughts, markup=markup, ids=ids, finished=False)
        return attrs.evolve(before.with_reply(reply), settled=before.settled)

    def _turn(self, generated: Generated, markup: Markup, start: Turn | None = None) -> Turn:
        """`start` is the turn that it goes on with, whose reasoning may have been given, not generated."""
        message = read_reply(markup, generated.text, is_whole=not generated.is_open)
        if start is not None:
            reasoning = message.reasoning or start.message.reasoning
            message = attrs.evolve(message, reasoning=reasoning, name=start.message.name)
        return Turn.of(self.tokenizer, message, generated, markup.controls)

    def _cut(self, index: int, ids: list[int]) -> Turn:
        whole = self.turns[index].generated
        assert whole is not None
        markup = self.template.markup(self.tokenizer, whole.lead, self.tools)
        text = decoder_with(self.tokenizer, markup.controls)(ids).rstrip("\ufffd")
        return self._turn(attrs.evolve(whole, text=text, ids=tuple(ids), is_open=True), markup)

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
        text = self._text([turn.escaped for turn in turns], prompt=prompt)
        return self._encoded(turns, text, lead=text[-LEAD_CHARACTERS:] if prompt else None)

    def _text(self, escaped: Sequence[Message], *, prompt: bool) -> str:
        tools = escape_all(self.tokenizer, self.tools)
        return self.template.render(escaped, tools=tools, add_generation_prompt=prompt)

    def _encoded(self, turns: tuple[Turn, ...], text: str, lead: str | None) -> Self:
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
        return self._with_ids(ids, turns=turns, spans=spans, lead=lead)
