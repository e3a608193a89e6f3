"""Renders a chat through its model's template."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, InputError, UnsupportedFeatureError, reraised_as
from infermux.contract.protocols import Tokenizer
from infermux.contract.results import Message
from infermux.contract.vision import Picture, Vision
from infermux.text.encoding import controls_in
from infermux.text.formats.dialect import Calling, Dialect, Hints
from infermux.text.formats.learning_calls import TOOLS
from infermux.text.reading.markup import THINK, Markup
from infermux.text.spelling import markup_of
from infermux.text.templates.budget import TemplateLimitError
from infermux.text.templates.probing import USER, Renderer, shows_only_parts
from infermux.text.templates.shaping import Habits, merged, turns_of, with_tools_described, without_system
from infermux.text.tools import Tool, name_of, schema_of

#: Enough of a prompt's end to see whether it opens or closes the thoughts.
LEAD_CHARACTERS = 64


@attrs.frozen
class ChatTemplate:
    source: str
    variables: Mapping[str, Any]
    #: Fixed, so that a template which prints the date never rewrites a running chat.
    now: datetime
    #: Replaces `source` in a chat with tools.
    tool_source: str | None = None
    vision: Vision | None = None
    hints: Hints = Hints()
    thinking: bool | None = None

    def __attrs_post_init__(self) -> None:
        from infermux.text.templates.jinja import compile_template  # It is slow to import.

        with reraised_as(ConfigError, "The chat template is not valid Jinja"):
            compile_template(self.source)

    def dialect(self, *, with_tools: bool) -> Dialect:
        renderer = self._renderer(with_tools=with_tools)
        key = (renderer.source, repr(self.variables), renderer.takes_parts, self.hints)
        return _dialect(_Subject(key, renderer, self.hints))

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool, tools: Sequence[Tool] = ()
    ) -> str:
        pictures = [picture for message in messages for picture in message.pictures]
        if pictures and self.vision is None:
            raise UnsupportedFeatureError(
                "This model does not see images. Load one that does, such as SmolVLM."
            )
        renderer, dialect = self._renderer(with_tools=bool(tools)), self.dialect(with_tools=bool(tools))
        if tools and (calling := self.require_calling()).needs_description:
            messages, tools = with_tools_described(messages, tools, calling.formats[0]), ()
        tools = [_filled(tool, renderer.source) for tool in tools]
        switch = {} if self.thinking is None else dialect.switch[self.thinking]
        habits, refusals = _habits_for(messages, dialect), []
        write = functools.partial(renderer.render, tools=tools, prompt=add_generation_prompt, **switch)
        for shape in _shapes(messages, dialect):
            try:
                text = write(turns=turns_of(shape, habits))
                if habits.empty_thoughts and 2 * habits.empty_thoughts in text:  # The template added its own.
                    text = write(turns=turns_of(shape, attrs.evolve(habits, empty_thoughts="")))
            except TemplateLimitError:
                raise
            except InputError as refusal:
                refusals.append(refusal)
                continue
            if add_generation_prompt and self.thinking is False and not switch:
                text = _with_thoughts_closed(text, dialect)
            return self._with_pictures(text, pictures) if pictures else text
        raise refusals[0]

    def markup(self, tokenizer: Tokenizer, lead: str, tools: Sequence[Tool]) -> Markup:
        """For the reply to a prompt that ends with `lead`, which may call `tools`."""
        dialect = self.dialect(with_tools=bool(tools))
        calling = self.require_calling() if tools else None
        format = attrs.evolve(dialect.format, calls=calling.formats if calling else ())
        opening, closing = (marker.strip() for marker in dialect.thoughts or THINK)
        texts = [opening, closing, format.answer_opening, *format.ignored]
        texts += [text for one in format.calls for text in markup_of(one)]
        controls = controls_in(tokenizer, "\n".join(texts))
        is_reasoner = dialect.thoughts is not None or len(tokenizer.encode(closing)) == 1
        return Markup(
            format=format,
            is_thinking=lead.rstrip().endswith(opening),
            may_think=is_reasoner and not _closes_thoughts(lead, dialect),
            tools={name_of(tool): schema_of(tool) for tool in tools},
            is_prompted=bool(calling and calling.is_prompted),
            controls={text: token for text, token in controls.items() if token not in tokenizer.eos_ids},
        )

    def require_calling(self) -> Calling:
        calling = self.dialect(with_tools=True).calling
        if calling.is_prompted and "tool_calls" in (renderer := self._renderer(with_tools=True)).source:
            _require_rendering(renderer)
        if not calling.formats:
            raise UnsupportedFeatureError(
                "This model's chat template writes tool calls in a format that infermux cannot read back. "
                "Set chat_template, or install a plugin that describes it with infermux_reply_formats."
            )
        return calling

    def _renderer(self, *, with_tools: bool) -> Renderer:
        source = (with_tools and self.tool_source) or self.source
        takes_parts = self.vision is not None or shows_only_parts(source)
        return Renderer(source=source, variables=self.variables, now=self.now, takes_parts=takes_parts)

    def _with_pictures(self, text: str, pictures: Sequence[Picture]) -> str:
        assert self.vision is not None
        first, *rest = text.split(self.vision.marker)
        if len(rest) != len(pictures):
            raise InputError(f"The chat template wrote {len(rest)} image markers for {len(pictures)} images.")
        pairs = zip(pictures, rest, strict=True)
        return first + "".join(self.vision.text_for(picture) + after for picture, after in pairs)


@attrs.frozen
class _Subject:
    key: object
    renderer: Renderer = attrs.field(eq=False)
    hints: Hints = attrs.field(eq=False)


@functools.lru_cache(maxsize=16)
def _dialect(subject: _Subject) -> Dialect:
    return Dialect(subject.renderer, subject.hints)


def _require_rendering(renderer: Renderer) -> None:
    """A template that has tools but fails on them must not pass for one that has none."""
    try:
        renderer.render([USER], TOOLS, prompt=True)
    except TemplateLimitError:
        raise
    except InputError as error:
        raise UnsupportedFeatureError(
            f"This model's chat template fails with tools: {error.__cause__}. Give what it lacks in "
            "template_kwargs, or set chat_template."
        ) from None


def _habits_for(messages: Sequence[Message], dialect: Dialect) -> Habits:
    if any(message.tool_calls or message.role == "tool" for message in messages):
        return dialect.calling.habits
    return dialect.habits if any(message.reasoning for message in messages) else Habits()


def _shapes(messages: Sequence[Message], dialect: Dialect) -> Iterator[Sequence[Message]]:
    """The chat in each shape that is worth trying, from the least changed."""
    roles = [message.role for message in messages]
    if "user" not in roles:
        yield messages
        return
    if "system" in roles and not dialect.shows_first_system:
        messages = without_system(messages, keeps_first=False)
    elif "system" in roles[1:] and not dialect.shows_later_system:
        messages = without_system(messages, keeps_first=True)
    yield messages
    if len(fewer := merged(messages)) < len(messages):
        yield fewer
    if "system" in roles[1:]:
        yield without_system(messages, keeps_first=True)


def _with_thoughts_closed(prompt: str, dialect: Dialect) -> str:
    """For a template that has no switch: the model finds its thoughts already over."""
    opening, closing = dialect.thoughts or THINK
    if prompt.rstrip().endswith(opening.strip()):
        return prompt + closing
    is_needed = dialect.thoughts and not _closes_thoughts(prompt[-LEAD_CHARACTERS:], dialect)
    return prompt + opening + closing if is_needed else prompt


def _closes_thoughts(lead: str, dialect: Dialect) -> bool:
    opening, closing = (marker.strip() for marker in dialect.thoughts or THINK)
    # Where a channel's name opens the answer, what closes thoughts may end any turn.
    return lead.rstrip().endswith(closing) and (opening in lead or not dialect.format.answer_opening.strip())


def _filled(tool: Tool, source: str) -> Tool:
    """With the optional keys that the template reads, as Hermes's does without looking first."""
    blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = tool["function"]
    missing = {key: blank for key, blank in blanks.items() if f".{key}" in source and not function.get(key)}
    return {**tool, "function": function | missing}
