"""What must hold of each parser of text, whatever it is given. Each builds its input from `Choices`."""

import contextlib
import functools
import json
import re
import warnings
from datetime import datetime

import attrs
import numpy as np
from dialects import CHANNELS, DIALECTS, TOOLS

from infermux import InfermuxError, Message, ToolCall
from infermux.contract.fields import parse_fields
from infermux.contract.generation import GenerationRules
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.sampling.rules import RuleKeeper
from infermux.text.assets import _reply_format
from infermux.text.formats.built_in import BUILT_IN
from infermux.text.formats.dialect import Hints
from infermux.text.generation_config import generation_rules, sampling_defaults
from infermux.text.grammars.compiler import _demands
from infermux.text.grammars.reply import reply_grammar
from infermux.text.reading.buffer import ReplyBuffer
from infermux.text.reading.markup import Markup
from infermux.text.reading.reader import read_reply
from infermux.text.spelling import write_calls
from infermux.text.template import ChatTemplate
from infermux.text.tools import name_of, parse_tools, schema_of

_TOOLS = parse_tools(TOOLS)
_SOURCES = [*(dialect.template for dialect in DIALECTS.values()), CHANNELS]
_SAMPLES = [
    *(dialect.several for dialect in DIALECTS.values()),
    " to=functions.clock<|channel|>commentary json<|message|>{}",
]
_MARKS = [*"{}[]()\"':,=\\ \n<>é", "<think>", "</think>", "null", "1e999", "\\ud83d", "\\u00", "-", "[" * 80]
_SCALARS = [None, True, False, 0, 1, 2, -1, 0.5, 10**30, 1e308, float("nan"), "", "a", "\ud800", [], {}]


class Choices:
    """Reads bytes as choices. Past their end it picks the first of anything."""

    def __init__(self, data):
        self._data = iter(data)

    def below(self, count):
        return next(self._data, 0) % count

    def pick(self, items):
        return items[self.below(len(items))]

    def edited(self, text, marks):
        """`text`, with a few of its words dropped, repeated or joined by `marks`."""
        words = re.findall(r"\w+|<[^<>\s]+>|\{[{%]|[%}]\}|.", text, re.DOTALL)
        for _ in range(self.below(8)):
            at = self.below(len(words) + 1)
            start = self.below(len(words) + 1)
            new = self.pick([[], [self.pick(marks)], words[start : start + self.below(12)]])
            words[at : at + self.below(3)] = new
        return "".join(words)

    def value(self, keys, words=(), depth=0):
        """JSON, whose objects have some of `keys`."""
        kind = self.below(6 if depth < 5 else 2)
        if kind < 2:
            return self.pick(words if kind and words else _SCALARS)
        if kind == 2:
            return [self.value(keys, words, depth + 1) for _ in range(self.below(3))]
        return self.table(keys, words, depth + 1)

    def table(self, keys, words=(), depth=0):
        return {self.pick(keys): self.value(keys, words, depth) for _ in range(1 + self.below(3))}


def _template(source):
    return ChatTemplate(source, {}, datetime(2025, 1, 1), hints=Hints(plugged=tuple(BUILT_IN)))


@functools.cache
def _markup(source):
    dialect = _template(source).dialect(with_tools=True)
    format = attrs.evolve(dialect.format, calls=dialect.calling.formats)
    return Markup(format=format, tools={name_of(tool): schema_of(tool) for tool in _TOOLS})


def replies(choices):
    """However a reply is cut into tokens, it reads as it does whole, and no token is lost."""
    index = choices.below(len(_SOURCES))
    markup = attrs.evolve(_markup(_SOURCES[index]), is_thinking=not choices.below(4))
    text, is_whole = choices.edited(_SAMPLES[index], _MARKS), bool(choices.below(8))
    stops, size = choices.pick([(), (), ("a",), ("e\n", "}}")]), 1 + choices.below(7)
    pieces = [*(text[at : at + size] for at in range(0, len(text), size)), ""]
    buffer, releases = ReplyBuffer(markup, stops), []
    for token, piece in enumerate(pieces):
        buffer.push(token, piece, is_over=not piece, is_whole=is_whole and not piece)
        releases.append(buffer.release())
        if buffer.stop is not None:
            break
    assert [id for one in releases for id in (*one.ids, *one.hidden_ids)] == list(range(token + 1))
    answer, whole = (
        "".join(one.text + one.remainder for one in releases),
        read_reply(markup, text, is_whole=is_whole),
    )
    if buffer.stop is not None:
        assert whole.content.startswith(answer), text
        return
    reasoning = "".join(one.reasoning for one in releases)
    assert (answer, reasoning, buffer.calls) == (whole.content, whole.reasoning, whole.tool_calls), text
    for call in buffer.calls:
        spelt = "".join(
            delta.arguments for one in releases for delta in one.call_deltas if delta.id == call.id
        )
        assert json.loads(spelt) == call.arguments, text
        json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()


_JINJA = [
    *"()[]{}|.,'\"*+%~-<> \n",
    "{{",
    "}}",
    "{%",
    "%}",
    "$name",
    "$key",
    "$value",
    "$arguments",
    "9",
    "0",
]
_JINJA += [f"|{name}" for name in ("tojson", "join", "indent(4)", "upper", "list", "items", "string", "trim")]
_JINJA += [
    "{{ m.reasoning_content }}",
    "{{ c.id }}",
    "{{ f.name }}",
    "<think>",
    "</think>",
    "{{ loop.index }}",
]


def templates(choices):
    """Any template renders or is refused, and a format that is learnt from it has a grammar."""
    source = choices.edited(choices.pick(_SOURCES), _JINJA)
    call = ToolCall(id="1", name="note", arguments={"text": "a"})
    chat = [
        Message(role="system", content="s"),
        Message(role="user", content="a"),
        Message(role="assistant", content="", reasoning="r", tool_calls=[call]),
        Message(role="tool", content="b", tool_call_id="1"),
    ]
    with contextlib.suppress(InfermuxError):
        attrs.evolve(_template(source), thinking=False).render(chat, add_generation_prompt=True, tools=_TOOLS)
        markup = _markup.__wrapped__(source)
        read_reply(markup, write_calls(markup.format.calls[0], [call]), is_whole=True)
        reply_grammar(markup, _demands(Request(tools=_TOOLS, tool_choice="required"), markup)[1])


_SCHEMA_KEYS = (
    ["properties"] * 3 + ["type"] * 3 + ["a", "text", "$ref", "$defs", "items", "prefixItems", "enum"]
)
_SCHEMA_KEYS += ["const", "anyOf", "allOf", "oneOf", "required", "additionalProperties", "propertyNames"]
_SCHEMA_KEYS += [
    "format",
    "pattern",
    "minItems",
    "maxItems",
    "minLength",
    "maxLength",
    "minimum",
    "uniqueItems",
]
_SCHEMA_WORDS = [
    "string",
    "object",
    "array",
    "integer",
    "null",
    "#",
    "#/$defs/a",
    "#/anyOf/0",
    "uuid4",
    "^a/",
]


def schemas(choices):
    """Any schema gives a grammar or a typed error, and a call can be read under it."""
    index, schema = choices.below(len(DIALECTS)), choices.table(_SCHEMA_KEYS, _SCHEMA_WORDS)
    schema = choices.pick([schema, {"properties": {"text": schema}}])
    markup = attrs.evolve(_markup(_SOURCES[index]), tools={"note": schema, "clock": {}})
    assert len(read_reply(markup, _SAMPLES[index], is_whole=True).tool_calls) == 2
    with contextlib.suppress(InfermuxError), warnings.catch_warnings(action="ignore"):
        tools = parse_tools([{"name": "note", "parameters": schema, "strict": True}])
        request = Request(tools=tools, json_schema=choices.pick([None, schema]))
        reply_grammar(markup, _demands(request, markup)[1])


_RULES = [*attrs.fields_dict(GenerationRules), "do_sample", "top_k", "temperature", "num_beams", "typical_p"]
_FIELDS = [
    "open",
    "close",
    "open_pattern",
    "close_pattern",
    "content",
    "content_args",
    "transform",
    "repeats",
]
_FIELDS += ["tag_pattern", "string_delims", "unquoted_keys", "function", "name", "kv_sep", "line_sep"]
_STATED = [
    "json",
    "xml-inline",
    "kv-lines",
    "<a>",
    "{name}",
    r"<f (?P<name>\w+)>",
    "(a|b)*(",
    r"\s*[ab]{2,}?",
]
_STATED += [r"<(?P<key>\w+)>(?P<value>.*?)</(?P=key)>", "python-call-list", "\n", "$name", "$arguments"]


def settings(choices):
    """What a model's files or a user set is taken or refused with a typed error, and what is taken works."""
    kind = choices.below(3)
    with contextlib.suppress(InfermuxError), warnings.catch_warnings(action="ignore"):
        if kind == 0:
            config = choices.table(_RULES, [[1], [[1, 2]], [[[1], 2.0]], [1, 1.5]])
            sampling_defaults(config, "model")
            RuleKeeper(generation_rules(config, "model"), [2], 1, 5)([1, 2, 1, 1], np.ones(4, np.float32))
        elif kind == 1:
            cls = choices.pick([EngineSettings, SessionOptions, Request])
            parse_fields(
                cls, choices.table([*attrs.fields_dict(cls)], ["{", "{}", " 1 ", "~", "on", "\0"]), "test"
            )
        else:
            calls = {"open_pattern": _STATED[5], "close": "</f>", "content": "json"} | choices.table(
                _FIELDS, _STATED
            )
            other = (
                {choices.pick(["content", "thinking"]): choices.table(_FIELDS, _STATED)}
                if choices.below(2)
                else {}
            )
            if format := _reply_format(
                {"response_template": {"fields": {"tool_calls": calls} | other}}, "model"
            ):
                markup = Markup(format=format, tools={"note": {}}, may_think=True)
                hash(format)
                said = write_calls(format.calls[0], [ToolCall(id="1", name="note", arguments={"a": "b"})])
                read_reply(markup, said, is_whole=True)
                reply_grammar(markup, _demands(Request(tools=_TOOLS[:1], tool_choice="note"), markup)[1])


TARGETS = {target.__name__: target for target in (replies, templates, schemas, settings)}
