"""Reads the `response_template` of a tokenizer's config, as transformers defines it, into a `ReplyFormat`."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from infermux.contract.replies import (
    Arguments,
    CallFormat,
    CustomArguments,
    JsonArguments,
    LiteralArguments,
    ReplyFormat,
    TaggedArguments,
)

_SLOTS = {"name": "$name", "id": "$id", "key": "$key", "value": "$value"}
_ANY_SPACE = "\0"
_MOST_SPELLINGS = 4
_PLACEHOLDER = re.compile(r"\{(?:\w+\.)*(\w+)\}")


def stated_format(template: Mapping[str, Any]) -> ReplyFormat:
    """Raises `ValueError`, or another built-in error, for one that is malformed or cannot be followed."""
    if template.get("version", 1) != 1:
        raise ValueError(f"only version 1 is known, and this is {template['version']!r:.20}")
    fields = dict(template["fields"])
    answer, calls = fields.pop("content", {}), fields.pop("tool_calls", None)
    thoughts = next((fields.pop(key) for key in list(fields) if re.search("think|thought|reason", key)), None)
    if fields:
        raise ValueError(f"a message has no place for the field '{next(iter(fields))}'")
    return ReplyFormat(
        name="response_template",
        thoughts=(_anchors(thoughts, "open")[0], _anchors(thoughts, "close")[0]) if thoughts else None,
        calls=tuple(_call_formats(calls)) if calls else (),
        answer_opening=_anchors(answer, "open")[0],
        ignored=tuple(filter(str.strip, _anchors(answer, "close"))),
    )


def _call_formats(field: Mapping[str, Any]) -> Iterator[CallFormat]:
    transform = field.get("transform") or {}
    function = transform.get("function", transform)
    keys = {
        key: found[1] if (found := _PLACEHOLDER.fullmatch(str(function.get(key)))) else key
        for key in ("name", "arguments")
    } if isinstance(function, Mapping) else {"name": "name", "arguments": "arguments"}  # fmt: skip
    slots = _SLOTS | {keys["name"]: "$name"}
    closing = _anchors(field, "close", slots)[0]
    for opening in _anchors(field, "open", slots):
        if "$name" in opening:
            yield CallFormat(call=f"{opening}$arguments{closing}", arguments=_arguments(field))
            continue
        arguments: Arguments = JsonArguments()
        if field.get("content") == "python-call-list":
            call, arguments = "$name$arguments", LiteralArguments()
        elif field.get("content") == "json":
            call = f'{{{json.dumps(keys["name"])}: "$name", {json.dumps(keys["arguments"])}: $arguments}}'
        else:
            raise ValueError("its tool_calls field does not say where a call's name stands")
        if field.get("repeats") and not field.get("transform_each") and arguments == JsonArguments():
            yield CallFormat(call=opening + call + closing)
        else:
            yield CallFormat(
                opening=f"{opening}[", call=call, arguments=arguments, separator=", ", closing=f"]{closing}"
            )


def _arguments(field: Mapping[str, Any]) -> Arguments:
    options = field.get("content_args", {})
    match field.get("content"):
        case "json" if options.get("unquoted_keys") or options.get("string_delims"):
            quote, end = (options.get("string_delims") or [("", "")])[0]
            if isinstance(quote, str) and quote == end:
                return LiteralArguments(brackets="{}", assign=":", quote=quote)
        case "json":
            return JsonArguments()
        case "xml-inline":
            first, *others = (
                re.sub(f"{_ANY_SPACE}(?=\\$value)|(?<=\\$value){_ANY_SPACE}", "\n", text).replace(
                    _ANY_SPACE, ""
                )
                for text in _spellings(options["tag_pattern"], _SLOTS)
            )
            return TaggedArguments(argument=first, typed=tuple(others))
        case "kv-lines":
            separators = options.get("line_sep", "\n"), options.get("kv_sep", ":")
            if all(isinstance(separator, str) and separator for separator in separators):
                return CustomArguments(
                    read=functools.partial(_read_lines, *separators),
                    write=functools.partial(_write_lines, *separators),
                )
    raise ValueError(f"its tool_calls have arguments as {field.get('content')!r:.40} with {options!r:.80}")


def _read_lines(line_end: str, assign: str, text: str) -> dict[str, Any]:
    lines = (line.partition(assign) for line in text.split(line_end))
    return {key.strip(): value.strip() for key, found, value in lines if found}


def _write_lines(line_end: str, assign: str, arguments: Mapping[str, Any]) -> str:
    return "".join(f"{key}{assign}{value}{line_end}" for key, value in arguments.items())


def _anchors(field: Mapping[str, Any], side: str, slots: Mapping[str, str] = _SLOTS) -> list[str]:
    if pattern := field.get(f"{side}_pattern"):
        return [text.replace(_ANY_SPACE, "") for text in _spellings(pattern, slots)]
    literals = field.get(side) or ""
    return [literals] if isinstance(literals, str) else [str(text) for text in literals]


def _spellings(pattern: str, slots: Mapping[str, str]) -> list[str]:
    """The plainest texts that `pattern` matches, with slots for its named groups."""
    parsed = _parser.parse(pattern)
    groups = {number: slots.get(name) for name, number in parsed.state.groupdict.items()}

    def sequence(items: Any) -> list[str]:
        texts = [""]
        for operation, operand in items:
            ends = item(operation.name, operand)
            texts = list(dict.fromkeys(text + end for text in texts for end in ends))[:_MOST_SPELLINGS]
        return texts

    def item(kind: str, operand: Any) -> list[str]:
        if kind == "LITERAL":
            return [chr(operand)]
        if kind == "SUBPATTERN":
            return [slot] if (slot := groups.get(operand[0])) else sequence(operand[3])
        if kind == "BRANCH":
            return [text for branch in operand[1] for text in sequence(branch)]
        if kind == "IN" and "CATEGORY_SPACE" in str(operand):
            return [" "]
        if kind == "IN" and all(member.name == "LITERAL" for member, _ in operand):
            return [chr(code) for _, code in operand]
        if kind.endswith("REPEAT"):
            least, most, body = operand
            if least or most == 1:
                return [""] * (not least) + (["$index"] if "DIGIT" in str(body) else sequence(body))
            return [_ANY_SPACE if "CATEGORY_SPACE" in str(body) else ""]
        if kind == "GROUPREF" and (slot := groups.get(operand)):
            return [slot]
        if kind in ("AT", "ASSERT", "ASSERT_NOT"):
            return [""]
        raise ValueError(f"the pattern {pattern!r:.80} has no fixed spelling")

    return sequence(parsed)
