"""One message of a chat, with what it takes to render it and to find it again."""

from collections.abc import Collection, Sequence

import attrs

from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Message, ToolCall
from infermux.text.encoding import control_text, escape, escape_all

# How much of the text before a reply must match to find the reply in a later render.
_MATCHED_LEAD = 8


@attrs.frozen(kw_only=True)
class Generated:
    """A reply as the model wrote it."""

    #: With its reasoning and its markup.
    text: str
    ids: tuple[int, ...]
    #: The last characters of the prompt.
    lead: str
    is_open: bool


@attrs.frozen(kw_only=True)
class Turn:
    message: Message
    #: As the template gets it, with control tokens hidden.
    escaped: Message
    generated: Generated | None = None
    #: `generated.text` as a template that keeps it would write it.
    spelling: str = ""

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        message: Message,
        generated: Generated | None = None,
        markers: Collection[str] = (),
    ) -> "Turn":
        content = escape_all(tokenizer, message.content)
        escaped = attrs.evolve(
            message,
            content=content if isinstance(content, str) else tuple(content),
            reasoning=escape(tokenizer, message.reasoning),
            tool_calls=[ToolCall(**escape_all(tokenizer, attrs.asdict(call))) for call in message.tool_calls],
            tool_call_id=escape_all(tokenizer, message.tool_call_id),
            name=escape_all(tokenizer, message.name),
        )
        spelling = escape(tokenizer, generated.text, keep=markers) if generated else ""
        return cls(message=message, escaped=escaped, generated=generated, spelling=spelling)

    def find_reply(
        self, tokenizer: Tokenizer, text: str, cursor: int
    ) -> tuple[int, int, Sequence[int]] | None:
        """Where a generated turn stands unchanged in `text`, and the ids that spell that stretch."""
        if not self.generated or not (ids := self.generated.ids):
            return None
        lead = self.generated.lead[-_MATCHED_LEAD:]
        for space in ("", " "):  # Templates for SentencePiece write the space that decoding strips.
            at = text.find(lead + space + self.spelling, cursor)
            if at < 0:
                continue
            start = at + len(lead)
            end = start + len(space + self.spelling)
            if ids[-1] not in tokenizer.eos_ids:
                return start, end, ids
            closing = control_text(tokenizer, ids[-1])
            if closing and text.startswith(closing, end):
                return start, end + len(closing), ids
            return start, end, ids[:-1]  # The template closes the turn in its own way.
        return None

    def skip(self, text: str, cursor: int) -> int:
        """How much of `text` comes before the next reply's lead, which may reach into this turn."""
        if self.message.role == "system":  # Some templates move that one.
            return cursor
        last = self.escaped.parts[-1]
        at = text.find(content := last.strip() if isinstance(last, str) else "", cursor)
        return cursor if at < 0 else max(at, at + len(content) - _MATCHED_LEAD)
