"""Cuts text into sentences as it arrives, and a sentence into clauses."""

import re
from collections.abc import Iterable, Iterator

#: Text without a sentence's end is cut at a space before this many characters.
_LONGEST = 1000
_CLOSERS = r"""["'”’»」』)\]]*+"""
_END = re.compile(
    rf"(?P<mark>[.!?…]){_CLOSERS}\s+(?=(?P<next>\S))"
    rf"|[。！？।؟]++{_CLOSERS}(?=.)"  # No space need follow these.
    r"|\n\s*\n"
    r"|\n(?= *(?:\d+[.)]|[-*•]|#+) )"  # Before a list's item or a heading.
)
# An item's number, an initial, or an English abbreviation that a name follows.
_ABBREVIATION = re.compile(r"(\A\s*\d{1,2}|\b([A-HJ-Z]|Mrs?|Ms|Dr|Prof|St|Mt|Gen|Sen|Rev|vs|e\.g|i\.e))\.\Z")
_PAUSE = re.compile(
    rf"([,;:!?]+){_CLOSERS}(?:\s+|\Z)|([，、；：،—])|\s([-–])\s|([.!?…。！？।؟]+){_CLOSERS}\Z"
)
_PLAIN = str.maketrans("，、،—–-；：…。।！？؟", ",,,,,,;:...!??")


def sentences(pieces: Iterable[str]) -> Iterator[str]:
    """Each sentence as soon as the next has begun. How the text is cut into pieces changes nothing."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while length := _first_length(text[start : start + _LONGEST]):
            yield from _unless_blank(text[start : start + length])
            start += length
        text = text[start:]
    yield from _unless_blank(text)


def clauses(sentence: str) -> Iterator[tuple[str, str]]:
    """The words of each clause, and which of `,;:.!?` ends it, if any."""
    start = 0
    for pause in _PAUSE.finditer(sentence):
        yield sentence[start : pause.start()], "".join(pause.groups(""))[0].translate(_PLAIN)
        start = pause.end()
    if start < len(sentence):
        yield sentence[start:], ""


def _first_length(text: str) -> int:
    """The length of the first sentence, or 0 if it may still go on."""
    for end in _END.finditer(text):
        if not end["mark"] or not (end["next"].islower() or _ABBREVIATION.search(text, 0, end.start() + 1)):
            return end.end()
    return 0 if len(text) < _LONGEST else text.rfind(" ") + 1 or _LONGEST


def _unless_blank(text: str) -> Iterator[str]:
    if words := text.split():
        yield " ".join(words)
