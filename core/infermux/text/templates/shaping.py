"""Turns messages into what one template takes, so that it drops and refuses as little as it can."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import attrs

from infermux.contract.replies import CallFormat
from infermux.contract.results import Message, ToolCall
from infermux.text.spelling import write_calls
from infermux.text.templates.probing import Turn
from infermux.text.tools import Tool, id_in_prompt

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@attrs.frozen(kw_only=True)
class Habits:
    """How a template wants calls, their results and thoughts."""

    arguments_as_text: bool = False
    #: A turn of calls must have `None` as its content.
    has_null_content: bool = False
    has_strict_ids: bool = False
    #: It writes only one call a turn, though the model may make several.
    is_one_a_turn: bool = False
    #: It takes thoughts or an answer beside calls, but not both.
    thinks_or_speaks: bool = False
    #: Set where it writes no calls, and so gets them in the text.
    calls_in_text: CallFormat | None = None
    #: They open that text. After calls with no thoughts at all, SmolLM3 rarely gets to an answer.
    empty_thoughts: str = ""
    results_as_user: bool = False
    #: For a model that knows no tools, which repeats its call after a result in tags.
    results_in_words: bool = False
    thoughts_as_part: bool = False


def turns_of(messages: Sequence[Message], habits: Habits) -> list[Turn]:
    if habits.results_as_user:
        runs = itertools.groupby(messages, lambda message: message.role == "tool")
        messages = [
            one
            for are_results, run in runs
            for one in ([_as_user(list(run), habits)] if are_results else run)
        ]
    return [_turn(fitted, habits) for message in messages for fitted in _fitted(message, habits)]


def merged(messages: Sequence[Message]) -> list[Message]:
    """With one turn for each run of turns of the same speaker."""
    result: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        turns = list(run)
        result += turns if role == "tool" or len(turns) == 1 else [_joined(turns)]
    return result


def without_system(messages: Sequence[Message], *, keeps_first: bool) -> list[Message]:
    """With system turns as the user's, apart from those that open the chat if it `keeps_first`."""
    first = sum(1 for _ in itertools.takewhile(lambda m: m.role == "system", messages)) if keeps_first else 0
    rest = (attrs.evolve(m, role="user") if m.role == "system" else m for m in messages[first:])
    return merged([*messages[:first], *rest])


def with_tools_described(
    messages: Sequence[Message], tools: Sequence[Tool], format: CallFormat
) -> list[Message]:
    example = write_calls(format, [ToolCall(id="0", name="tool_name", arguments={"argument": "value"})])
    lines = [
        "You can call these tools, whose parameters are JSON schemas:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "",
        "To call a tool, write this and wait for its result:",
        example,
        "When you have the result, or need no tool, answer in plain text.",
    ]
    description = Message(role="system", content="\n".join(lines))
    if messages and messages[0].role == "system":
        return [_joined([messages[0], description]), *messages[1:]]
    return [description, *messages]


def _joined(messages: Sequence[Message], between: str = "\n\n") -> Message:
    content: Any = between.join(filter(None, (message.text for message in messages)))
    if any(message.pictures for message in messages):
        content = tuple(part for message in messages for part in (between, *message.parts))[1:]
    return attrs.evolve(
        messages[0],
        content=content,
        reasoning=between.join(filter(None, (message.reasoning for message in messages))),
        tool_calls=[call for message in messages for call in message.tool_calls],
    )


def _as_user(results: Sequence[Message], habits: Habits) -> Message:
    if habits.results_in_words:
        lines = [
            *(("The tool returned: ", *result.parts) for result in results),
            ("Now answer in plain words.",),
        ]
    else:
        lines = [("<tool_response>\n", *result.parts, "\n</tool_response>") for result in results]
    return _joined([Message(role="user", content=parts) for parts in lines], "\n")


def _fitted(message: Message, habits: Habits) -> list[Message]:
    if not message.tool_calls:
        return [message]
    if habits.calls_in_text:
        calls = [attrs.evolve(call, id=id_in_prompt(call.id, is_strict=True)) for call in message.tool_calls]
        lines = [message.text, write_calls(habits.calls_in_text, calls)]
        content = habits.empty_thoughts + "\n".join(filter(None, lines))
        return [attrs.evolve(message, content=content, tool_calls=[])]
    if habits.thinks_or_speaks and message.reasoning and message.text:
        message = attrs.evolve(message, content="", reasoning=f"{message.reasoning}\n\n{message.text}")
    if not habits.is_one_a_turn:
        return [message]
    first, *others = message.tool_calls
    later = (Message(role=message.role, content="", tool_calls=[call]) for call in others)
    return [attrs.evolve(message, tool_calls=[first]), *later]


def _turn(message: Message, habits: Habits) -> Turn:
    """Templates test for a key's presence, so none is given empty."""
    turn: Turn = {"role": message.role, "content": message.text}
    if message.pictures:
        turn["content"] = [
            _part(part) if isinstance(part, str) else {"type": "image"} for part in message.parts
        ]
    if message.reasoning:
        turn |= dict.fromkeys(_REASONING_KEYS, message.reasoning)
        if habits.thoughts_as_part:
            turn["content"] = [{"type": "thinking", "thinking": message.reasoning}, _part(message.text)]
    if message.tool_calls:
        turn["tool_calls"] = [_call(call, habits) for call in message.tool_calls]
        if habits.has_null_content:
            turn["content"] = None
    if message.tool_call_id is not None:
        turn["tool_call_id"] = id_in_prompt(message.tool_call_id, is_strict=habits.has_strict_ids)
    if message.name:
        turn["name"] = message.name
    return turn


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _call(call: ToolCall, habits: Habits) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False) if habits.arguments_as_text else call.arguments
    return {
        "id": id_in_prompt(call.id, is_strict=habits.has_strict_ids),
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }
