"""Writes the grammar of a whole reply in llguidance's terms: free reasoning, then an answer or a call."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from infermux.contract.errors import ConfigError, reraised_as
from infermux.contract.protocols import Tokenizer
from infermux.contract.settings import Request
from infermux.text.calls import CallFormat, Tool, name_of
from infermux.text.encoding import control_id
from infermux.text.replies import END_THINK, THINK, ReplyFormat

MAX_GRAMMAR_CHARACTERS = 1 << 20
# Free whitespace would let a model pad a reply for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

_Part = dict[str, Any]


def answer_grammar(request: Request) -> _Part | None:
    given = [name for name in ("json_schema", "regex", "grammar") if getattr(request, name) is not None]
    if len(given) > 1:
        raise ConfigError(f"A reply takes one constraint, not {' and '.join(given)}.")
    if not given:
        return None
    with reraised_as(ConfigError, f"The {given[0]} is not valid"):
        if request.json_schema is not None:
            return _checked(_json(request.json_schema), "The json_schema")
        kind, text = ("grammar", request.grammar) if request.regex is None else ("regex", request.regex)
        _require_size(text or "", f"The {kind}")
        written = llguidance.grammar_from(kind, text or "")  # type: ignore[arg-type]
        lark = json.loads(written)["grammars"][0]["lark_grammar"] if written.startswith("{") else written
        return _checked({"lark_grammar": lark}, f"The {kind}")


def reply_grammar(
    answer: _Part | None, tools: Sequence[Tool], format: ReplyFormat, tokenizer: Tokenizer
) -> str:
    """A reply is `answer`, or one call to one of `tools`."""
    writer = _LarkWriter(tokenizer, format)
    choices = [writer.refer(answer)] if answer else []
    choices += [writer.call(format.calls, tool) for tool in tools if format.calls]
    rules, start = [], f"({' | '.join(choices)})"
    if format.is_thinking or format.may_think:
        # A lazy lexeme ends at the first marker; a control token ends any lexeme.
        kind = "" if control_id(tokenizer, END_THINK) is not None else "[lazy]"
        rules.append(f"thought{kind}: /(?s:.)*/ {writer.literal(END_THINK)}")
        thought = r"thought /\n{0,2}/"
        start = (
            f"{thought} {start}" if format.is_thinking else f"({writer.literal(THINK)} {thought})? {start}"
        )
    return json.dumps({"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *rules])}, *writer.parts]})


class _LarkWriter:
    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self.parts: list[_Part] = []
        self._controls = {marker: control_id(tokenizer, marker) for marker in format.markers}

    def refer(self, part: _Part) -> str:
        self.parts.append(part | {"name": f"part_{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def literal(self, *texts: str) -> str:
        return " ".join(
            json.dumps(text, ensure_ascii=False)
            if (token := self._controls.get(text)) is None
            else f"<[{token}]>"
            for text in texts
            if text
        )

    def call(self, format: CallFormat, tool: Tool) -> str:
        name = name_of(tool)
        schema = {"type": "object"} | (tool["function"].get("parameters") or _NO_PARAMETERS)
        arguments = self.refer(_checked(_json(schema), f"The schema of the tool '{name}'"))
        if format.arguments_marker:
            return f"{self.literal(format.marker, name, format.arguments_marker)} {arguments}"
        # In JSON's own lexemes, or the greedy lexer would rule out an answer that starts alike.
        head = ("{", '"name"', ": ", f'"{name}"', ", ", f'"{format.arguments_key}"', ": ")
        before = self.literal("" if format.marker_is_optional else format.marker, format.opening, *head)
        return f"{before} {arguments} {self.literal('}', *format.closing.partition(chr(10)))}"


def _json(schema: Mapping[str, Any]) -> _Part:
    return {"json_schema": {**schema, "x-guidance": _JSON_LAYOUT}}


def _checked(part: _Part, what: str) -> _Part:
    text = json.dumps({"grammars": [part]}, allow_nan=False)
    _require_size(text, what)
    if fault := _fault_in(text):
        raise ConfigError(f"{what} cannot be enforced: {fault:.500}")
    return part


def _require_size(text: str, what: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ConfigError(
            f"{what} has {len(text):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}."
        )


@functools.lru_cache(maxsize=64)
def _fault_in(grammar: str) -> str:
    return llguidance.LLMatcher.validate_grammar(grammar).strip()
