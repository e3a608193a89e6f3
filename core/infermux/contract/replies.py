"""How a model marks thoughts and tool calls. One description gives the parser and the grammar.

Markup is written as the model writes it, though the parser takes any whitespace in its place.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from infermux.contract.errors import ConfigError


def _require_slots(markup: str, *slots: str) -> None:
    places = [markup.find(slot) for slot in slots]
    if min(places) < 0 or places != sorted(places) or markup.count(slots[-1]) > 1:
        raise ConfigError(f"The markup {markup!r} must hold {' and then one '.join(slots)}.")


@attrs.frozen(kw_only=True)
class JsonArguments:
    """A call's arguments as a JSON object."""

    is_indented: bool = False


@attrs.frozen(kw_only=True)
class LiteralArguments:
    """Bare keys with literal values. The defaults are Python's: `(city="Oslo", days=2)`."""

    brackets: str = attrs.field(default="()", validator=attrs.validators.in_(("()", "{}")))
    assign: str = "="
    #: Encloses text that stands as it is. Default: quotation marks, with escapes.
    quote: str = ""


@attrs.frozen(kw_only=True)
class TaggedArguments:
    """Markup around each argument. Text stands as it is, and other values are literals."""

    #: With `$key` and `$value`, such as `<parameter=$key>$value</parameter>`.
    argument: str
    #: The same for values that are not text, where the markup before them differs.
    typed: tuple[str, ...] = ()
    separator: str = ""

    def __attrs_post_init__(self) -> None:
        for markup in (self.argument, *self.typed):
            _require_slots(markup, "$key", "$value")
            if markup.endswith("$value") or "$key$value" in markup:
                raise ConfigError(f"The markup {markup!r} needs something before and after $value.")


@attrs.frozen(kw_only=True)
class CustomArguments:
    """Any other syntax. Such arguments come whole, not streamed, and no grammar can hold them."""

    #: From the text of `$arguments`. It raises `ValueError` if that is malformed.
    read: Callable[[str], Mapping[str, Any]]
    write: Callable[[Mapping[str, Any]], str]


Arguments = JsonArguments | LiteralArguments | TaggedArguments | CustomArguments


@attrs.frozen(kw_only=True)
class CallFormat:
    """A turn's calls are `opening`, each `call` with `separator` between them, and `closing`."""

    #: With `$name` and `$arguments`, and perhaps `$id` or the counter `$index`.
    call: str
    arguments: Arguments = JsonArguments()
    opening: str = ""
    separator: str = ""
    closing: str = ""
    #: Whether arguments come in the order of their names, and not of their schema.
    sorts_keys: bool = False

    def __attrs_post_init__(self) -> None:
        _require_slots(self.call, "$name", "$arguments")


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """What `infermux_reply_formats` gives. What it leaves out is learnt from the chat template."""

    name: str
    #: It is for the models whose chat template holds one of these texts.
    signs: tuple[str, ...] = ()
    #: The markers before and after the reasoning.
    thoughts: tuple[str, str] | None = None
    #: Each way to spell calls. The first is used to write them.
    calls: tuple[CallFormat, ...] = ()
    #: Markup that may stand before the answer.
    answer_opening: str = ""
    #: Markup that is left out of the answer, wherever it stands.
    ignored: tuple[str, ...] = ()

    def __attrs_post_init__(self) -> None:
        if not all(marker.strip() for marker in (*(self.thoughts or ()), *self.ignored)):
            raise ConfigError(f"The reply format '{self.name}' has a marker that is blank.")
