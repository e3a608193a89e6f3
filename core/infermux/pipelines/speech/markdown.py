"""Turns Markdown into the words that a person would read out, as it arrives."""

import html
import re
from collections.abc import Iterable, Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

_PARSER = MarkdownIt("commonmark").enable("strikethrough")
_FENCE = re.compile(r"[\s>]*(`{3,}(?!.*`)|~{3,})")
_TABLE_RULE = re.compile(r"[\s:|-]+")
_TASK_BOX = re.compile(r"^\[[ xX]\] ")
_SENTENCE_END = re.compile(r"[^\d\s][.!?] (?=\S)|[。！？]")
# Past this, a line is spoken though its emphasis or link is still open.
_LONGEST_HELD = 2000


def spoken_words(pieces: Iterable[str]) -> Iterator[str]:
    """Code blocks and the addresses of links are left out. A heading, an item or a row ends a sentence."""
    fence = ""
    for text, begins_line, ends_line in _parts(pieces):
        mark = _FENCE.match(text) if begins_line else None
        if fence:
            fence = "" if mark and mark[1].startswith(fence) else fence
        elif mark:
            fence = mark[1]
            yield "\n\n"
        elif not begins_line:
            yield _inline(_PARSER.parseInline(text)) + " "
        elif text.lstrip().startswith("|"):
            cells = (_inline(_PARSER.parseInline(cell.strip())) for cell in text.split("|"))
            yield "" if _TABLE_RULE.fullmatch(text) else f"\n\n{', '.join(filter(None, cells))}\n\n"
        else:
            yield _line(text.strip(), ends_line)


def _line(text: str, is_whole: bool) -> str:
    tokens = _PARSER.parse(text)
    kinds = {token.type for token in tokens}
    numbers = "".join(f"{token.info}. " for token in tokens if token.type == "list_item_open" and token.info)
    words = numbers + _TASK_BOX.sub("", _inline(tokens))
    before = "\n\n" if not words or kinds & {"heading_open", "list_item_open"} else ""
    return before + words + ("\n\n" if is_whole and "heading_open" in kinds else " ")


def _inline(tokens: Iterable[Token]) -> str:
    words = []
    for token in tokens:
        if token.children:
            words.append(_inline(token.children))
        elif token.type in ("text", "code_inline"):
            words.append(token.content)
        elif token.type.startswith("html"):
            words.append(html.unescape(re.sub("<[^<>]*>", " ", token.content)))
    return "".join(words)


def _parts(pieces: Iterable[str]) -> Iterator[tuple[str, bool, bool]]:
    """Lines, cut after each sentence that leaves no markup open; whether each begins and ends its line."""
    held, begins_line = "", True
    for piece in pieces:
        for line in re.split("(?<=\n)", piece):
            held += line
            while cut := _first_cut(held):
                yield held[:cut], begins_line, False
                held, begins_line = held[cut:], False
            if held.endswith("\n"):
                yield held.rstrip(), begins_line, True
                held, begins_line = "", True
    yield held, begins_line, True


def _first_cut(text: str) -> int:
    if not text.lstrip().startswith(("|", "#")):
        for end in _SENTENCE_END.finditer(text, 0, _LONGEST_HELD):
            before = text[: end.end()].lstrip().removeprefix("* ")
            runs = re.findall(r"\*+|`+|~~|\b_+|_+\b", before)
            if len(runs) % 2 == 0 and before.count("[") == before.count("]"):
                return end.end()
    return 0 if len(text) <= _LONGEST_HELD else text.rfind(" ", 0, _LONGEST_HELD) + 1 or _LONGEST_HELD
