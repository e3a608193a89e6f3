"""Renders a chat through its model's template."""

import functools
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, InputError, UnsupportedFeatureError, reraised_as
from infermux.contract.results import Message
from infermux.contract.vision import Picture, Vision
from infermux.text.calls import CallFormat, Tool, call_format_of, strict_id


@attrs.frozen
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]
    #: Fixed, so that a template which prints the date never rewrites a running chat.
    now: datetime
    #: Replaces `source` in a chat with tools.
    tool_source: str | None = None
    vision: Vision | None = None

    def __attrs_post_init__(self) -> None:
        with reraised_as(ConfigError, "The chat template is not valid Jinja"):
            _renderer(self.source)

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        return call_format_of(self.tool_source or self.source)

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool, tools: Sequence[Tool] = ()
    ) -> str:
        if tools:
            self.require_call_format()
        source = (tools and self.tool_source) or self.source
        tools = [_filled(tool, source) for tool in tools]
        known = {"strftime_now": self.now.strftime, "tools": tools or None, "documents": None}
        turns = [self._turn(fitted) for message in messages for fitted in self._fitted(message, source)]
        with reraised_as(InputError, "The chat template refused these messages"):
            text = _renderer(source)(
                {**known, **self.variables}, messages=turns, add_generation_prompt=add_generation_prompt
            )
        pictures = [picture for message in messages for picture in message.pictures]
        return self._with_pictures(text, pictures) if pictures else text

    def require_call_format(self) -> CallFormat:
        if self.call_format is None:
            raise UnsupportedFeatureError(
                "This model's chat template has no tools in the Hermes, Llama or Mistral call format. "
                "Choose a model that was trained for tools, or set chat_template."
            )
        return self.call_format

    def _fitted(self, message: Message, source: str) -> list[Message]:
        """`message` in a shape whose calls the template writes."""
        if not message.tool_calls:
            return [message]
        format = self.require_call_format()
        if "tool_calls" not in source:  # SmolLM3's expects them in the text.
            lines = [message.text, *map(format.write, message.tool_calls)]
            return [attrs.evolve(message, content="\n".join(filter(None, lines)), tool_calls=[])]
        if not format.is_one_a_turn:
            return [message]
        first, *others = message.tool_calls
        later = (Message(role=message.role, content="", tool_calls=[call]) for call in others)
        return [attrs.evolve(message, tool_calls=[first]), *later]

    def _with_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        assert self.vision is not None
        first, *rest = text.split(self.vision.marker)
        if len(rest) != len(pictures):
            raise InputError(f"The chat template wrote {len(rest)} image markers for {len(pictures)} images.")
        pairs = zip(pictures, rest, strict=True)
        return first + "".join(self.vision.text_for(picture) + after for picture, after in pairs)

    def _turn(self, message: Message) -> dict[str, Any]:
        """Templates test for a key's presence, so none is given empty."""
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.pictures and self.vision is None:
            raise UnsupportedFeatureError(
                "This model does not see images. Load one that does, such as SmolVLM."
            )
        if self.vision is not None:
            turn["content"] = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = [
                {
                    "id": self._id(call.id),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in message.tool_calls
            ]
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._id(message.tool_call_id)
        return turn

    def _id(self, given: str) -> str:
        return strict_id(given) if self.call_format and self.call_format.has_strict_ids else given


def _filled(tool: Tool, source: str) -> Tool:
    """With the optional keys that the template reads, as Hermes's does without looking first."""
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = tool["function"]
    missing = {key: blank for key, blank in blanks.items() if f".{key}" in source and not function.get(key)}
    return {**tool, "function": function | missing}


def _renderer(source: str) -> Callable[..., str]:
    from infermux.text.jinja import compile_template  # Jinja is slow to import, and only a chat needs it.

    return compile_template(source).render
