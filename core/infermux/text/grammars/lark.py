"""Collects the rules of one grammar, and spells markup in a tokenizer's terms."""

import json
import re
from typing import Any

from infermux.text.reading.markup import Markup
from infermux.text.schemas import Schema

#: A grammar of its own, as llguidance takes it.
Part = dict[str, Any]

ANY_TEXT = "/(?s:.)*/"
# llguidance's lexer is greedy and never goes back, so rival spellings must be cut into the same lexemes.
# These are JSON's, since an answer in JSON may start as a call does.
_LEXEME = re.compile(r'"[\w.-]+"|\$(?:id|index)|[,:] ?|\w+|.', re.DOTALL)
_PATTERNS = {"$id": "/[a-zA-Z0-9]{9}/", "$index": "/[0-9]{1,3}/"}
_PATTERNS |= {",": "/, ?/", ":": "/: ?/"}
# Free whitespace would let a model pad a reply for ever.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_INDENTED = {"whitespace_pattern": r"[ \n]{1,40}"}


def json_part(schema: Schema, *, is_indented: bool = False) -> Part:
    options = (_INDENTED if is_indented else _COMPACT) | {"json_allow_general_unicode_escapes": True}
    return {"json_schema": {**schema, "x-guidance": options}}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def any_of(choices: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


class LarkWriter:
    def __init__(self, markup: Markup) -> None:
        self._controls = markup.controls
        spellings = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._parts: dict[str, Part] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._rules: list[str] = []
        self._count = 0

    def grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts.values()]}, allow_nan=False)

    def refer(self, part: Part) -> str:
        named = self._parts.setdefault(json.dumps(part), part | {"name": f"part_{len(self._parts)}"})
        return f"@{named['name']}"

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name

    def rule(self, body: str, kind: str = "") -> str:
        if (body, kind) not in self._names:
            self._names[body, kind] = name = self.new_name()
            self.define(name + kind, body)
        return self._names[body, kind]

    def literal(self, markup: str) -> str:
        """A format's own text, whose control tokens stand for themselves."""
        items = []
        for piece in self._control.split(markup):
            if piece in self._controls:
                items.append(f"<[{self._controls[piece]}]>")
            else:
                items += [_PATTERNS.get(lexeme) or quoted(lexeme) for lexeme in _LEXEME.findall(piece)]
        return " ".join(items)

    def starts_with_control(self, markup: str) -> bool:
        return bool(self._control.match(markup))

    def text_up_to(self, marker: str, text: str = ANY_TEXT) -> str:
        """`text`, and then `marker`. A lazy lexeme ends at the first one; a control token ends any lexeme."""
        first = self._control.split(marker)[0]
        before = self.rule(f"{text} {quoted(first)}", "[lazy]") if first else text
        return f"{before} {self.literal(marker[len(first) :])}"
