"""Chat templates, in the dialect of Jinja that Hugging Face models ship, in a sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from infermux.contract.errors import ConfigError, InputError, reraised_as
from infermux.contract.results import Message


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], now: datetime) -> None:
        """`now` is fixed, so that a template which prints the date never rewrites a running chat."""
        with reraised_as(ConfigError, "The chat template is not valid Jinja"):
            self._template = _compile(source)
        self._variables = {"strftime_now": now.strftime, "tools": None, "documents": None, **variables}

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        with reraised_as(InputError, "The chat template refused these messages"):
            return self._template.render(
                self._variables, messages=turns, add_generation_prompt=add_generation_prompt
            )


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    # Jinja's own filter escapes for HTML and sorts keys.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(source, {"raise_exception": _raise_exception})
