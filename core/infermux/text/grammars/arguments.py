"""The grammar of a call's arguments, where a format writes them as tags or as literals and not as JSON."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from infermux.contract.errors import ConfigError, UnsupportedFeatureError
from infermux.contract.replies import (
    CallFormat,
    CustomArguments,
    JsonArguments,
    LiteralArguments,
    TaggedArguments,
)
from infermux.text.grammars.lark import ANY_TEXT, LarkWriter, any_of, json_part, quoted
from infermux.text.schemas import Schema, referred
from infermux.text.spelling import split_argument

_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_CONSTANTS = {"boolean": '("true" | "True" | "false" | "False")', "null": '("null" | "None")'}
_OF_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OF_STRINGS = ("minLength", "maxLength", "pattern", "format")
_UNENFORCED = {
    "not",
    "if",
    "contains",
    "uniqueItems",
    "propertyNames",
    "dependentRequired",
    "dependentSchemas",
}
_UNENFORCED |= {"allOf", "minProperties", "maxProperties", "unevaluatedItems", "unevaluatedProperties"}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-][0-2][0-9]:[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P([0-9]+[YMWD])+|P([0-9]+[YMD])*T([0-9]+[HMS])+",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[a-zA-Z0-9._+-]+@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
    "uri": "[a-z][a-z0-9+.-]*:[!#-&(-;=?-Z_a-z~]+",
}
_KEY = "/[a-zA-Z0-9_][a-zA-Z0-9_.-]*/"
_ESCAPABLE = r"\\.|/|\n"
_SINGLE_QUOTED = r"/'([^'\\\n]|\\[\\'nrt])*'/"

#: Gives the grammar of one pair, from the grammar of its key, the key if it is known, and its value's schema.
_Pair = Callable[[str, str | None, Any], str]


def arguments_grammar(writer: LarkWriter, format: CallFormat, schema: Schema) -> str:
    match format.arguments:
        case JsonArguments(is_indented=is_indented):
            if format.sorts_keys and isinstance(properties := schema.get("properties"), Mapping):
                schema = {**schema, "properties": dict(sorted(properties.items()))}
            return writer.refer(json_part(schema, is_indented=is_indented))
        case CustomArguments():
            raise UnsupportedFeatureError(
                "This model's reply format reads arguments with code of its own, so no grammar can hold "
                "them. Use tool_choice='auto' with tools that are not strict."
            )
        case syntax:
            return _Values(writer, syntax, schema, format.sorts_keys).arguments()


class _Values:
    def __init__(
        self, writer: LarkWriter, syntax: LiteralArguments | TaggedArguments, root: Schema, sorts_keys: bool
    ) -> None:
        self._writer = writer
        self._syntax = syntax
        self._root = root
        self._sorts_keys = sorts_keys
        self._quote = syntax.quote if isinstance(syntax, LiteralArguments) else ""
        self._rules: dict[int, tuple[str, Any]] = {}

    def arguments(self) -> str:
        syntax, literal, root = self._syntax, self._writer.literal, self._resolved(self._root)
        if isinstance(syntax, TaggedArguments):
            pair, separator, brackets = self._tagged_pair, syntax.separator, ("", "")
        else:
            pair, separator, brackets = self._literal_pair, ",", (syntax.brackets[0], syntax.brackets[1])
        bodies = [self._members(branch, pair, literal(separator)) for branch in self._branches(root)]
        return f"{literal(brackets[0])} {any_of(bodies)} {literal(brackets[1])}"

    def _literal_pair(self, key: str, name: str | None, schema: Any) -> str:
        assert isinstance(self._syntax, LiteralArguments)
        is_raw = self._quote in ("'", '"')
        values = [
            self._raw_text(branch) if is_raw and kind == "string" else self._one(branch, kind)
            for branch, kind in self._kinds(schema)
        ]
        return f"{key} {self._writer.literal(self._syntax.assign)} {any_of(values)}"

    def _raw_text(self, schema: Schema) -> str:
        """Without escapes, a quotation mark ends the text only where a comma or the bracket follows."""
        assert isinstance(self._syntax, LiteralArguments)
        mark, bracket = self._quote, self._syntax.brackets[1]
        if "const" in schema or _patterns_of(schema):
            return self._text(schema, mark, mark)
        return f"/{mark}([^{mark}]|{mark}+[^{mark},{bracket}])*{mark}+/"

    def _tagged_pair(self, key: str, name: str | None, schema: Any) -> str:
        syntax, literal, choices = self._syntax, self._writer.literal, []
        assert isinstance(syntax, TaggedArguments)
        if name is None and syntax.argument.count("$key") > 1:
            raise ConfigError("this model's format cannot hold arguments whose names are not listed")
        for branch, kind in self._kinds(schema):
            markup = syntax.typed[0] if syntax.typed and kind != "string" else syntax.argument
            opening, middle, closing = split_argument(markup, name or "")
            if kind == "string":
                choices.append(f"{literal(opening)} {key} {self._text(branch, middle, closing)}")
            else:
                value = self._one(branch, kind)
                choices.append(f"{literal(opening)} {key} {literal(middle)} {value} {literal(closing)}")
        return any_of(choices)

    def _nested_pair(self, key: str, name: str | None, schema: Any) -> str:
        text = {"type": "string"} if name is None else {"const": name}
        keys = [self._one(text, "string"), *([key] if len(self._quote) > 1 else [])]
        return f"{any_of(keys)} {self._writer.literal(':')} {self._value(schema)}"

    def _members(self, schema: Schema, pair: _Pair, separator: str) -> str:
        """The listed properties in their order, or where none is listed, any that the schema allows."""
        listed, required = dict(schema.get("properties", {})), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        listed |= {name: others for name in required if name not in listed}
        if not listed:
            if schema.get("patternProperties"):
                raise ConfigError("patternProperties is not supported in this model's format")
            one = "" if others is False else self._writer.rule(pair(_KEY, None, others))
            return f"({one} ({separator} {one})*)?" if one else '""'
        # Built from the end: what may follow an earlier pair, and what may come first.
        later = first = '""'
        for name in reversed(sorted(listed) if self._sorts_keys else listed):
            one = self._writer.rule(pair(self._writer.literal(name), name, listed[name]))
            first = self._writer.rule(f"{one} {later}" + ("" if name in required else f" | {first}"))
            later = self._writer.rule(f"({separator} {one}){'' if name in required else '?'} {later}")
        return first

    def _value(self, schema: Any) -> str:
        schema = self._resolved(schema)
        key = id(schema) if schema else 0
        if key not in self._rules:  # Named first, since a schema may refer to itself.
            self._rules[key] = self._writer.new_name(), schema
            self._writer.define(
                self._rules[key][0], any_of([self._one(*kind) for kind in self._kinds(schema)])
            )
        return self._rules[key][0]

    def _one(self, schema: Schema, kind: str) -> str:
        writer, comma = self._writer, self._writer.literal(",")
        if kind == "string":
            return self._quoted_text(schema)
        if "const" in schema:
            spellings = [json.dumps(schema["const"], ensure_ascii=False), repr(schema["const"])]
            return any_of([writer.literal(spelling) for spelling in spellings])
        if kind in ("integer", "number"):
            return writer.refer(json_part({"type": kind} | _picked(schema, _OF_NUMBERS)))
        if kind == "object":
            return f'"{{" {self._members(schema, self._nested_pair, comma)} "}}"'
        if kind != "array":
            return _CONSTANTS[kind]
        if fixed := schema.get("prefixItems"):
            return f'"[" {f" {comma} ".join(map(self._value, fixed))} "]"'
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item, more = self._value(schema.get("items", {})), "" if most is None else int(most) - 1
        rest = "" if more == 0 else f"({comma} {item}){{{max(least - 1, 0)},{more}}}"
        return f'"[" ({item} {rest}){"" if least else "?"} "]"'

    def _quoted_text(self, schema: Schema) -> str:
        if len(self._quote) > 1:
            return self._text(schema, self._quote, self._quote)
        if "const" in schema:
            return any_of([quoted(quoted(schema["const"])), quoted(repr(schema["const"]))])
        bounds = _picked(schema, _OF_STRINGS)
        in_json = self._writer.refer(json_part({"type": "string"} | bounds))
        return in_json if bounds else any_of([in_json, _SINGLE_QUOTED])

    def _text(self, schema: Schema, opening: str, closing: str) -> str:
        """Text that stands as it is between two markers."""
        writer, marker = self._writer, closing.strip() or closing
        padding, _, after = closing.partition(marker)
        text = ANY_TEXT
        if "const" in schema:
            text = quoted(schema["const"] + padding)
        elif patterns := _patterns_of(schema):
            name = writer.new_name().upper()
            writer.define(name, " & ".join([*patterns, f"~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})"]))
            text = f"{name} {quoted(padding)}" if padding else name
        return f"{writer.literal(opening)} {writer.text_up_to(marker, text)} {writer.literal(after)}"

    def _kinds(self, schema: Any) -> list[tuple[Schema, str]]:
        """Each type that a value may have, with the schema that it then follows."""
        found: list[tuple[Schema, str]] = []
        for branch in self._branches(self._resolved(schema)):
            if "enum" in branch or "const" in branch:
                values = branch["enum"] if "enum" in branch else [branch["const"]]
                found += [({"const": value}, "string" if isinstance(value, str) else "") for value in values]
            else:
                kinds = branch.get("type", _TYPES)
                found += [(branch, kind) for kind in ([kinds] if isinstance(kinds, str) else kinds)]
        if unknown := {kind for _, kind in found} - {*_TYPES, "integer", ""}:
            raise ConfigError(f"'{unknown.pop()}' is not a type")
        if not found:
            raise ConfigError("it has a value that nothing fits")
        return found

    def _branches(self, schema: Schema) -> list[Schema]:
        if named := next((key for key in sorted(_UNENFORCED) if schema.get(key)), None):
            raise ConfigError(f"{named} is not supported in this model's format")
        key = next((key for key in ("anyOf", "oneOf") if key in schema), None)
        if key is None:
            return [schema]
        shared = {name: part for name, part in schema.items() if name != key}
        return [
            one for branch in schema[key] for one in self._branches(shared | dict(self._resolved(branch)))
        ]

    def _resolved(self, schema: Any) -> Schema:
        seen = set()
        while isinstance(schema, Mapping) and ("$ref" in schema or len(schema.get("allOf", ())) == 1):
            target = referred(self._root, schema["$ref"]) if "$ref" in schema else schema["allOf"][0]
            if target is None or id(target) in seen:
                raise ConfigError(f"the $ref {schema.get('$ref')!r:.80} leads to no schema")
            seen.add(id(target))
            beside = {key: part for key, part in schema.items() if key not in ("$ref", "allOf", "$defs")}
            schema = {**target, **beside} if beside else target
        return schema if isinstance(schema, Mapping) else {} if schema else {"enum": []}


def _picked(schema: Schema, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: schema[key] for key in keys if key in schema}


def _patterns_of(schema: Schema) -> list[str]:
    patterns = []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        patterns.append(f"(?s:.){{{int(schema.get('minLength', 0))},{most}}}")
    if format := schema.get("format"):
        if format not in _FORMATS:
            raise ConfigError(f"the format '{format}' is not supported in this model's format")
        patterns.append(_FORMATS[format])
    if pattern := schema.get("pattern"):
        start, end = ("" if is_bound else "(?s:.*)" for is_bound in (pattern[0] == "^", pattern[-1] == "$"))
        patterns.append(f"{start}(?:{pattern.removeprefix('^').removesuffix('$')}){end}")
    escapes = {"/": r"\/", "\n": r"\n"}
    return [f"/{re.sub(_ESCAPABLE, lambda m: escapes.get(m[0], m[0]), pattern)}/" for pattern in patterns]
