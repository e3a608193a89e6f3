"""Checks a chat message as a user gives it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from infermux.contract.errors import InputError, reraised_as
from infermux.contract.results import Message, ToolCall
from infermux.contract.vision import Picture
from infermux.engine.limits import Limits
from infermux.media.images import read_picture


def parse_message(
    limits: Limits,
    role: object,
    content: Any,
    tool_calls: Iterable[ToolCall | Mapping[str, Any]] | None,
    tool_call_id: str | None,
    reasoning: str | None,
    name: str | None = None,
) -> Message:
    if not (isinstance(role, str) and role.isidentifier() and role.islower()):
        raise InputError(f"{role!r:.80} is not a role. Use 'system', 'user', 'assistant' or 'tool'.")
    with reraised_as(InputError, "tool_calls must be a list of ToolCall, with JSON objects as arguments"):
        calls = [_parse_call(limits, call) for call in tool_calls or ()]
    if (calls or reasoning) and role != "assistant":
        raise InputError(f"Only the assistant has tool_calls and reasoning, and this role is '{role}'.")
    if tool_call_id is not None and role != "tool":
        raise InputError(f"Only a 'tool' message has a tool_call_id, and this role is '{role}'.")
    return Message(
        role=role,
        content=_parse_content(limits, "" if content is None and calls else content),
        reasoning=limits.require_text(reasoning or ""),
        tool_calls=calls,
        tool_call_id=None if tool_call_id is None else limits.require_text(tool_call_id),
        name=None if name is None else limits.require_text(name),
    )


def _parse_content(limits: Limits, content: Any) -> str | tuple[str | Picture, ...]:
    if not isinstance(content, list | tuple):
        return limits.require_text(content)
    texts = [part for part in content if isinstance(part, str)]
    text = limits.require_text("".join(texts))
    if len(texts) == len(content):
        return text
    return tuple(part if isinstance(part, str) else read_picture(part) for part in content)


def _parse_call(limits: Limits, call: ToolCall | Mapping[str, Any]) -> ToolCall:
    """A mapping may have `ToolCall`'s keys, or OpenAI's."""
    if not isinstance(call, ToolCall):
        function = call.get("function", call)
        call = ToolCall(id=call["id"], name=function["name"], arguments=function["arguments"])
    given: Any = call.arguments or {}  # As clients send a call without any.
    arguments = json.loads(limits.require_text(given if isinstance(given, str) else json.dumps(given)))
    return ToolCall(
        id=limits.require_text(call.id), name=limits.require_text(call.name), arguments={**arguments}
    )
