"""Writes the grammar of a whole reply: free reasoning, then an answer or calls."""

import json
import re
from collections.abc import Mapping

import attrs

from infermux.contract.errors import ConfigError, reraised_as
from infermux.contract.replies import CallFormat
from infermux.contract.settings import Request
from infermux.text.grammars.arguments import arguments_grammar
from infermux.text.grammars.lark import ANY_TEXT, LarkWriter, Part, any_of, json_part
from infermux.text.grammars.trial import require_size
from infermux.text.reading.markup import Markup
from infermux.text.schemas import Schema, fitted
from infermux.text.spelling import TAG, marker_of

_SPACE = r'(" " | "\n"){0,2}'
_OWN_PART = re.compile(r'"?\$name|\$arguments')


@attrs.frozen(kw_only=True)
class Demands:
    """What a reply must be: `answer`, or calls of `tools`; or if it `is_free`, any text with such calls."""

    answer: Part | None = None
    #: The schema to which each tool's arguments are held.
    tools: Mapping[str, Schema] = attrs.Factory(dict)
    is_free: bool = False
    is_one_call: bool = False


def answer_grammar(request: Request) -> tuple[str, Part | None]:
    """The request's constraint, with the name of its option."""
    given = [name for name in ("json_schema", "regex", "grammar") if getattr(request, name) is not None]
    if len(given) > 1:
        raise ConfigError(f"A reply takes one constraint, not {' and '.join(given)}.")
    if not given:
        return "", None
    (kind,) = given
    with reraised_as(ConfigError, f"The {kind} is not valid"):
        if request.json_schema is not None:
            require_size(json.dumps(request.json_schema, allow_nan=False), f"The {kind}")
            return kind, json_part(fitted(request.json_schema))
        require_size(text := getattr(request, kind), f"The {kind}")
        return kind, {kind: text}


def reply_grammar(markup: Markup, demands: Demands) -> str:
    writer, format = LarkWriter(markup), markup.format
    calls = (
        [_Calls(writer, one, demands, _closing(writer, markup)) for one in format.calls]
        if demands.tools
        else []
    )
    if demands.is_free:
        choices = _free(writer, markup, calls)
    else:
        choices = [f"{_SPACE} {one.whole}" for one in calls]
        if demands.answer:
            choices.append(_opened(writer, markup, writer.refer(demands.answer)))
    start = any_of(choices)
    if format.thoughts and (markup.is_thinking or markup.may_think):
        opening, closing = (marker.strip() for marker in format.thoughts)
        thoughts = rf'{writer.text_up_to(closing)} "\n"{{0,2}}'
        if markup.is_thinking:  # Some models call at once, and leave their thoughts open.
            at_once = [one.after(r"/[ \n]{0,2}/") for one in calls if one.marker]
            start = any_of([f"{thoughts} {start}", *at_once])
        else:
            start = f'("\\n"? {writer.literal(opening)} {thoughts})? {start}'
    return writer.grammar(start)


def _opened(writer: LarkWriter, markup: Markup, answer: str) -> str:
    """With the markup that a model puts around its answer."""
    format = markup.format
    if not format.answer_opening.strip():
        return answer
    return f"({writer.literal(format.answer_opening)})? {answer} {_closing(writer, markup)}"


def _closing(writer: LarkWriter, markup: Markup) -> str:
    tags = [writer.literal(text) for text in markup.format.ignored if TAG.fullmatch(text)]
    return f"{any_of(tags)}?" if tags else ""


def _free(writer: LarkWriter, markup: Markup, calls: "list[_Calls]") -> list[str]:
    format = markup.format
    asides = [text for text in (format.answer_opening, *format.ignored) if writer.starts_with_control(text)]
    steps = [*map(writer.text_up_to, asides), *(one.after(ANY_TEXT) for one in calls if one.marker)]
    more = f"{writer.rule(any_of(steps))}* {ANY_TEXT}" if steps else ANY_TEXT
    bare = [one for one in calls if not one.marker]
    if not bare:
        return [more]
    # A call without a marker is known by its start, so an answer must start otherwise.
    starts = "".join(sorted({re.escape(one.start[0]) for one in bare}))
    if format.answer_opening.strip():
        answer = f"{writer.literal(format.answer_opening)} {more}"
    else:
        answer = rf"/[^{starts}\s](?s:.)*/?"
    return [f"{_SPACE} {any_of([answer, *(one.whole for one in calls)])}"]


class _Calls:
    """A turn's calls in one format."""

    def __init__(self, writer: LarkWriter, format: CallFormat, demands: Demands, closing: str) -> None:
        self._writer = writer
        literal = writer.literal
        own = _OWN_PART.search(format.call)
        assert own is not None
        shared, rest = format.call[: own.start()], format.call[own.start() :]
        choices = []
        for name, schema in demands.tools.items():
            before, _, after = rest.replace("$name", name).partition("$arguments")
            with reraised_as(ConfigError, "it is not a valid schema"):
                arguments = arguments_grammar(writer, format, schema)
            choices.append(f"{literal(before)} {arguments} {literal(after)}")
        call = writer.rule(any_of(choices))
        separator = literal(format.separator) if format.separator.strip() else _SPACE
        more = "" if demands.is_one_call else f"({separator} {literal(shared)} {call})*"
        # Or a line break or a tag that ends the turn would have to be the start of another call.
        end = "" if demands.is_one_call or demands.is_free else f"{_SPACE} {closing}"
        self._rest = writer.rule(f"{call} {more} {literal(format.closing)} {end}")
        self._shared = (format.opening + shared).lstrip()
        self.start = self._shared + rest
        self.whole = f"{literal(self._shared)} {self._rest}"
        marker = marker_of(format)
        tag = TAG.match(marker)
        #: Once the model has written this, the rest of a call must follow.
        self.marker = tag[0] if tag and marker[tag.end() :][:1].isspace() else marker

    def after(self, text: str) -> str:
        rest = self._writer.literal(self._shared[len(self.marker) :])
        return f"{self._writer.text_up_to(self.marker, text)} {rest} {self._rest}"
