"""A cursor in text that is still being written.

Parsers are generators that yield when they need more of it, so one parser reads whole and streamed text.
"""

import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the parser reads. It never leaves this package."""


class Scanner:
    def __init__(self, text: str = "", *, is_over: bool = False) -> None:
        self.text = text
        self.at = 0
        self.is_over = is_over

    def ahead(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while self.at + count > len(self.text) and not self.is_over:
            yield
        return self.text[self.at : self.at + count]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Pass a run of `characters`, a pattern of the form `[...]*`."""
        start = self.at
        while True:
            match = characters.match(self.text, self.at)
            assert match is not None
            self.at = match.end()
            if self.at < len(self.text) or self.is_over:
                return self.text[start : self.at]
            yield

    def next_mark(self) -> Reading[str]:
        """Pass whitespace, and give the character after it."""
        yield from self.run(_SPACE)
        return self.text[self.at : self.at + 1]

    def take_exactly(self, text: str) -> Reading[bool]:
        while len(rest := self.text[self.at : self.at + len(text)]) < len(text):
            if self.is_over or not text.startswith(rest):
                return False
            yield
        self.at += len(text) * (rest == text)
        return rest == text

    def take(self, markup: str) -> Reading[bool]:
        """Pass `markup` if it comes next, however it is spaced."""
        start = self.at
        for character in "".join(markup.split()):
            if (yield from self.next_mark()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.take(markup)):
            raise MalformedError

    def sees(self, *markups: str) -> Reading[bool]:
        """Whether the text ends here, or one of `markups` comes next. The cursor stays."""
        start = self.at
        found = not (yield from self.next_mark())
        for markup in markups:
            found = found or (yield from self.take(markup))
        self.at = start
        return found


def finish(reading: Reading[T]) -> T:
    """The result of a parser whose text is over."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("The parser waits for text that cannot come.")
