"""Learns how a model spells calls, from how its chat template spells known ones."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from infermux.contract.errors import ConfigError
from infermux.contract.replies import (
    Arguments,
    CallFormat,
    JsonArguments,
    LiteralArguments,
    ReplyFormat,
    TaggedArguments,
)
from infermux.contract.results import ToolCall
from infermux.text.formats.atoms import common_end, common_start
from infermux.text.reading.markup import Markup
from infermux.text.reading.reader import read_reply
from infermux.text.tools import name_of, schema_of

#: Gives a turn of these calls as the model would write it, or no text if the template cannot.
Spell = Callable[[Sequence[ToolCall]], str]

NAMES, _IDS = ("qz_first", "qz_second"), ("qzid0000a", "qzid0000b")
# Out of alphabetical order, which shows whether the template sorts them.
_KEYS, _VALUES, _NUMBER = ("qzkey_z", "qzkey_a"), ("Qzvalue", "Qzother"), 4817
_HARD_ARGUMENTS = {
    _KEYS[0]: 'A "quoted" it\'s <b> é\\d,\n  indented: {x}',
    _KEYS[1]: "007",
    "qzcount": -3,
    "qzshare": 0.5,
    "qzflag": True,
    "qzlist": ["a b", "c"],
    "qztable": {"inner": [1, False]},
}
_SCHEMAS: list[dict[str, Any]] = [
    *({"type": kind} for kind in ("string", "string", "integer", "number", "boolean")),
    {"type": "array", "items": {"type": "string"}},
    {"type": "object", "properties": {}, "additionalProperties": {"type": "string"}},
]
_PROPERTIES = {key: s | {"description": "A value"} for key, s in zip(_HARD_ARGUMENTS, _SCHEMAS, strict=True)}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in NAMES
]
_PAIR = r'\s*"(?:{}|{})"\s*:\s*"(?:{}|{})"\s*'.format(*_KEYS, *_VALUES)
_JSON_ARGUMENTS = re.compile(rf"\{{{_PAIR},{_PAIR}\}}")
_COUNTER = re.compile(r"\b[012]\b")


def known_calls(count: int, arguments: dict[str, Any] | None = None) -> list[ToolCall]:
    given = dict(zip(_KEYS, _VALUES, strict=True)) if arguments is None else arguments
    return [ToolCall(id=_IDS[i], name=NAMES[i], arguments=given) for i in range(count)]


def learn_calls(spell: Spell, count: int) -> CallFormat | None:
    """A format that reads back what the template writes, where that is up to `count` calls a turn."""
    try:
        return next((format for format in _guesses(spell, count) if reads_back([format], spell, count)), None)
    except ConfigError:  # The guess is no format at all.
        return None


def reads_back(formats: Sequence[CallFormat], spell: Spell, count: int) -> bool:
    samples = [known_calls(1), known_calls(count, _HARD_ARGUMENTS), known_calls(1, {})]
    return all(reads(formats, spell(calls), calls) for calls in samples)


def reads(formats: Sequence[CallFormat], text: str, calls: Sequence[ToolCall], answer: str = "") -> bool:
    format = ReplyFormat(name="guess", calls=tuple(formats))
    markup = Markup(format=format, tools={name_of(tool): schema_of(tool) for tool in TOOLS})
    read = read_reply(markup, text, is_whole=True)
    found, meant = ([(call.name, call.arguments) for call in some] for some in (read.tool_calls, calls))
    return (read.text, found) == (answer, meant)


def _guesses(spell: Spell, count: int) -> Iterator[CallFormat]:
    text = spell(known_calls(count))
    sorts_keys = text.find(_KEYS[1]) < text.find(_KEYS[0])
    for arguments, pattern in _syntaxes(spell):
        skeleton = _COUNTER.sub("$index", pattern.sub("$arguments", text))
        skeleton = re.sub("|".join(_IDS), "$id", re.sub("|".join(NAMES), "$name", skeleton))
        if len(pieces := skeleton.split("$arguments")) != count + 1:
            continue
        format = _around(*pieces) if count > 1 else CallFormat(call=skeleton)
        yield attrs.evolve(format, arguments=arguments, sorts_keys=sorts_keys)


def _around(before: str, between: str, after: str) -> CallFormat:
    """What repeats around both calls' arguments belongs to a call, and the rest to the list of them."""
    head = common_end(before, between)
    tail = common_start(between := between.removesuffix(head), after)
    return CallFormat(
        opening=before.removesuffix(head),
        call=f"{head}$arguments{tail}",
        separator=between.removeprefix(tail),
        closing=after.removeprefix(tail),
    )


def _syntaxes(spell: Spell) -> Iterator[tuple[Arguments, re.Pattern[str]]]:
    """Guesses at the arguments' syntax, each with a pattern that finds the known arguments."""
    text = spell(known_calls(1))
    if found := _JSON_ARGUMENTS.search(text):
        yield JsonArguments(is_indented="\n" in found[0]), _JSON_ARGUMENTS
        return
    if len(pieces := _with_slots(text).split("$value")) != 3 or not all("$key" in p for p in pieces[:2]):
        return
    before, _, middle = pieces[0].partition("$key")
    between, after = pieces[1].removesuffix(f"$key{middle}"), pieces[2]
    closing = common_start(between, after)
    opening = common_end(before, between.removeprefix(closing))
    separator = between.removeprefix(closing).removesuffix(opening)
    argument = f"{opening}$key{middle}$value{closing}"
    both = argument + separator + argument
    if not opening and (brackets := before[-1:] + after[len(closing) :][:1]) in ("()", "{}"):
        assign, pattern = middle.removesuffix(closing), _pattern(brackets[0] + both + brackets[1])
        for quote in ("", closing):
            yield LiteralArguments(brackets=brackets, assign=assign, quote=quote), pattern
        return
    numeric = _with_slots(spell(known_calls(1, {_KEYS[0]: _NUMBER}))).partition(str(_NUMBER))[0]
    typed = f"{opening}$key{numeric.partition('$key')[2]}$value{closing}"
    yield (
        TaggedArguments(argument=argument, typed=(typed,) * (typed != argument), separator=separator),
        _pattern(both),
    )


def _with_slots(text: str) -> str:
    return re.sub("|".join(_VALUES), "$value", re.sub("|".join(_KEYS), "$key", text))


def _pattern(markup: str) -> re.Pattern[str]:
    pattern = re.escape(markup).replace(r"\$key", f"(?:{'|'.join(_KEYS)})")
    return re.compile(pattern.replace(r"\$value", f"(?:{'|'.join(_VALUES)})"))
