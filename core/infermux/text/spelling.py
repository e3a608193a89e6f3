"""The parts of a `CallFormat`'s markup, and how a call is written in it."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import attrs

from infermux.contract.replies import (
    Arguments,
    CallFormat,
    CustomArguments,
    LiteralArguments,
    TaggedArguments,
)
from infermux.contract.results import ToolCall

SLOT = re.compile(r"(\$(?:name|arguments|index|id))")
#: What is likely to be one token, such as `<tool_call>`, `<|end|>` or `[TOOL_CALLS]`.
TAG = re.compile(r"<[^<>\s$]+>|\[/?[A-Z][A-Z_ ]+\]")


@attrs.frozen(kw_only=True)
class Envelope:
    """A call that is one JSON object, whose keys a model may write in any order."""

    before: str
    after: str
    name_key: str
    arguments_key: str
    keys: frozenset[str]


@functools.lru_cache(maxsize=64)
def envelope_of(format: CallFormat) -> Envelope | None:
    call = format.call
    start, end = call.rfind("{", 0, call.index("$name")), call.find("}", call.index("$arguments")) + 1
    try:
        fields = json.loads(call[start:end].replace("$arguments", '"$arguments"').replace(": $index", ": 0"))
    except ValueError:
        return None
    keys = {str(value): key for key, value in fields.items()}
    if not {"$name", "$arguments"} <= keys.keys():
        return None
    return Envelope(
        before=call[:start],
        after=call[end:],
        name_key=keys["$name"],
        arguments_key=keys["$arguments"],
        keys=frozenset(fields),
    )


def marker_of(format: CallFormat) -> str:
    """What announces calls in the midst of text. Without one, they can only start an answer."""
    envelope = envelope_of(format)
    start = format.opening + (envelope.before if envelope else SLOT.split(format.call)[0])
    marker = start.strip().rstrip('[{" \n')
    return marker if len(marker) > 1 else ""


def split_argument(markup: str, key: str = "") -> tuple[str, str, str]:
    """What stands before the key, between it and the value, and after the value."""
    opening, _, rest = markup.partition("$key")
    middle, _, closing = rest.partition("$value")
    return opening, middle.replace("$key", key), closing.replace("$key", key)


def markup_of(format: CallFormat) -> list[str]:
    """All the fixed text of the format."""
    texts = [format.opening, format.call, format.separator, format.closing]
    match format.arguments:
        case TaggedArguments() as syntax:
            texts += [syntax.argument, *syntax.typed, syntax.separator]
        case LiteralArguments() as syntax:
            texts += [syntax.assign, syntax.quote]
    return texts


def write_calls(format: CallFormat, calls: Sequence[ToolCall]) -> str:
    def write(index: int, call: ToolCall) -> str:
        arguments = _write_arguments(format.arguments, call.arguments)
        slots = {"$name": call.name, "$arguments": arguments, "$index": str(index), "$id": call.id}
        return SLOT.sub(lambda match: slots[match[0]], format.call)

    return format.opening + format.separator.join(map(write, range(len(calls)), calls)) + format.closing


def _write_arguments(syntax: Arguments, arguments: dict[str, Any]) -> str:
    match syntax:
        case TaggedArguments():
            return syntax.separator.join(_write_tagged(syntax, *pair) for pair in arguments.items())
        case LiteralArguments():
            pairs = (key + syntax.assign + _write_literal(syntax, value) for key, value in arguments.items())
            return syntax.brackets[0] + ", ".join(pairs) + syntax.brackets[1]
        case CustomArguments():
            return syntax.write(arguments)
    return json.dumps(arguments, ensure_ascii=False)


def _write_tagged(syntax: TaggedArguments, key: str, value: Any) -> str:
    is_text = isinstance(value, str)
    markup = syntax.typed[0] if syntax.typed and not is_text else syntax.argument
    opening, middle, closing = split_argument(markup, key)
    return opening + key + middle + (value if is_text else json.dumps(value, ensure_ascii=False)) + closing


def _write_literal(syntax: LiteralArguments, value: Any) -> str:
    if isinstance(value, str) and syntax.quote:
        return syntax.quote + value + syntax.quote
    is_python = syntax.brackets == "()" and not isinstance(value, str)
    return repr(value) if is_python else json.dumps(value, ensure_ascii=False)
