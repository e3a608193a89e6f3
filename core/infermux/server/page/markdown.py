"""A reply's Markdown as HTML, in which whatever HTML the reply held is text."""

import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pydantic import Field

from infermux.contract.errors import InputError
from infermux.server.bodies import Body
from infermux.server.events import Json

MAX_CHARACTERS = 1 << 15
# That much prose takes about 5,000. Deep quotes and wide tables can take millions.
_MOST_STEPS = 20_000


class MarkdownBody(Body):
    text: str = Field(max_length=MAX_CHARACTERS)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(re.match(r"https?://|mailto:", url, re.IGNORECASE))


def _count_step(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that is tried at every line and at every mark within one, and matches nothing."""
    state.env["steps"] += 1
    if state.env["steps"] + len(state.tokens) > _MOST_STEPS:
        raise InputError(f"The Markdown takes over the limit of {_MOST_STEPS:,} steps to read.")
    return False


# An image stays a link, so that a reply cannot make the browser call anybody. A reference could change
# text that came long before it, so it stays as it is written.
_PARSER = _Parser("js-default", {"breaks": True, "maxNesting": 32}).disable(["image", "reference"])
_PARSER.block.ruler.before("table", "count", _count_step, {"alt": ["paragraph", "blockquote", "list"]})
_PARSER.inline.ruler.before("text", "count", _count_step)


def render(text: str) -> Json:
    """`settled` is the first `settled_lines`, which no later text can change and the page drops."""
    tokens = _PARSER.parse(text, {"steps": 0})
    for token in tokens:
        if style := token.attrs.pop("style", None):  # The page's policy forbids inline styles.
            token.attrs["class"] = str(style).removeprefix("text-align:")
    starts = [(i, token.map[0]) for i, token in enumerate(tokens) if token.level == 0 and token.map]
    # The last block may yet join the one before it, as "2" does when it becomes "2. Next".
    index, line = starts[-2] if len(starts) > 1 else (0, 0)
    return {"settled": _html(tokens[:index]), "settled_lines": line, "open": _html(tokens[index:])}


def _html(tokens: Sequence[Token]) -> str:
    html: str = _PARSER.renderer.render(tokens, _PARSER.options, {})
    return html
