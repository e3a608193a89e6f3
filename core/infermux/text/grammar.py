"""Writes the grammar of a whole reply in llguidance's terms: free reasoning, then an answer or a call."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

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
_ANY_TEXT, _BLANK_LINE = "/(?s:.)*/", r"/\n{0,2}/"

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
        import llguidance  # It is slow to import, and most replies have no grammar.

        written = llguidance.grammar_from(kind, text or "")  # type: ignore[arg-type]
        lark = json.loads(written)["grammars"][0]["lark_grammar"] if written.startswith("{") else written
        return _checked({"lark_grammar": lark}, f"The {kind}")


def reply_grammar(
    answer: _Part | None, tools: Sequence[Tool], format: ReplyFormat, tokenizer: Tokenizer, *, is_free: bool
) -> str:
    """A reply is `answer` or one call to one of `tools`; or if it `is_free`, any text with such calls."""
    writer = _LarkWriter(tokenizer, format)
    choices = [writer.refer(answer)] if answer else []
    if tools and (calls := format.calls):
        call, marker = " | ".join(writer.call(calls, tool) for tool in tools), writer.literal(calls.marker)
        if calls.marker_is_optional:
            choices += [f"({marker})? ({call})", *([r"/\s*([^{\s](?s:.)*)?/"] if is_free else [])]
        elif is_free:
            choices.append(f"({writer.text_up_to(calls.marker)} ({call}))* {_ANY_TEXT}")
        else:
            choices.append(f"{marker} ({call})")
    start = f"({' | '.join(choices)})"
    if format.is_thinking:
        start = f"{writer.text_up_to(END_THINK)} {_BLANK_LINE} {start}"
    elif format.may_think:
        start = f"({writer.literal(THINK)} {writer.text_up_to(END_THINK)} {_BLANK_LINE})? {start}"
    return json.dumps({"grammars": [{"lark_grammar": f"start: {start}\n{writer.rules}"}, *writer.parts]})


class _LarkWriter:
    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat) -> None:
        self.parts: list[_Part] = []
        self.rules = ""
        self._controls = {marker: control_id(tokenizer, marker) for marker in format.markers}

    def refer(self, part: _Part) -> str:
        self.parts.append(part | {"name": f"part_{len(self.parts)}"})
        return f"@{self.parts[-1]['name']}"

    def literal(self, *texts: str) -> str:
        return " ".join(
            json.dumps(text, ensure_ascii=False)
            if self._controls.get(text) is None
            else f"<[{self._controls[text]}]>"
            for text in texts
            if text
        )

    def text_up_to(self, marker: str) -> str:
        # A lazy lexeme ends at the first marker; a control token ends any lexeme.
        name, kind = f"up_to_{len(self.rules)}", "[lazy]" if self._controls[marker] is None else ""
        self.rules += f"{name}{kind}: {_ANY_TEXT} {self.literal(marker)}\n"
        return name

    def call(self, format: CallFormat, tool: Tool) -> str:
        """What follows the marker."""
        name = name_of(tool)
        schema = {"type": "object"} | (tool["function"].get("parameters") or _NO_PARAMETERS)
        arguments = self.refer(_checked(_json(schema), f"The schema of the tool '{name}'"))
        if format.arguments_marker:
            return f"{self.literal(name, format.arguments_marker)} {arguments}"
        # In JSON's own lexemes, or the greedy lexer would rule out an answer that starts alike.
        head = (format.opening, "{", '"name"', ": ", f'"{name}"', ", ", f'"{format.arguments_key}"', ": ")
        tail = ("}", *format.closing.partition("\n"))
        return f"{self.literal(*head)} {arguments} {self.literal(*tail)}"


def _json(schema: Mapping[str, Any]) -> _Part:
    return {"json_schema": {**schema, "x-guidance": _JSON_LAYOUT}}


def _checked(part: _Part, what: str) -> _Part:
    with reraised_as(ConfigError, f"{what} is not valid"):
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
    import llguidance

    return llguidance.LLMatcher.validate_grammar(grammar).strip()
