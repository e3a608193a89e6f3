"""Renders made-up chats through a template, to see what it does with them."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from infermux.contract.errors import InputError, reraised_as
from infermux.text.templates.budget import TemplateLimitError
from infermux.text.tools import Tool

#: A message as a template gets it.
Turn = dict[str, Any]

# Words that no template holds.
QUESTION, ANSWER, THOUGHT = "Qzquestion", "Qzanswer", "Qzthought"
USER: Turn = {"role": "user", "content": QUESTION}


@attrs.frozen(kw_only=True)
class Renderer:
    source: str
    variables: Mapping[str, Any]
    now: datetime = datetime(2025, 1, 1)
    #: Templates for vision-language models take every message as a list of parts.
    takes_parts: bool = False

    def render(self, turns: Sequence[Turn], tools: Sequence[Tool], *, prompt: bool, **more: Any) -> str:
        from infermux.text.templates.jinja import render  # Jinja is slow to import, and only a chat needs it.

        known = {"strftime_now": self.now.strftime, "tools": list(tools) or None, "documents": None}
        messages = [_with_parts(turn) for turn in turns] if self.takes_parts else list(turns)
        chat = {"messages": messages, "add_generation_prompt": prompt}
        with reraised_as(InputError, "The chat template refused these messages"):
            return render(self.source, {**known, **self.variables, **more, **chat})

    def attempt(self, turns: Sequence[Turn], tools: Sequence[Tool] = (), **more: Any) -> str:
        """The text, or none if the template refuses. A prompt ends it unless the assistant spoke last."""
        try:
            return self.render(turns, tools, prompt=turns[-1]["role"] != "assistant", **more)
        except TemplateLimitError:
            raise
        except InputError:
            return ""

    def after_question(self, *turns: Turn, tools: Sequence[Tool] = (), **more: Any) -> str:
        """What follows a user's question."""
        return self.attempt([USER, *turns], tools, **more).rpartition(QUESTION)[2]


@functools.lru_cache(maxsize=16)
def shows_only_parts(source: str) -> bool:
    """Whether the template loses a message whose content is plain text."""

    def shows(takes_parts: bool) -> bool:
        return QUESTION in Renderer(source=source, variables={}, takes_parts=takes_parts).attempt([USER])

    return "type" in source and not shows(False) and shows(True)


def _with_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn
