"""Reads the literals of JSON, of Python and of dialects between them, and writes them on as JSON."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from infermux.text.reading.scanner import MalformedError, Reading, Scanner, finish

Sink = Callable[[str], object]

MAX_DEPTH = 64
BARE_KEY = re.compile(r"[^\s\"'<>=:,(){}\[\]]*")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_PLAIN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")


class Literals:
    """`quote` encloses text that has no escapes, as Gemma's `<|"|>` does."""

    def __init__(self, scanner: Scanner, quote: str = "") -> None:
        self._scanner = scanner
        self._quote = quote

    def value(self, write: Sink, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        mark = yield from scanner.next_mark()
        if depth > MAX_DEPTH:
            raise MalformedError
        if mark == "{":
            yield from self.pairs("{}", ":", write, lambda key: self.value(write, depth + 1))
        elif mark in ("[", "("):
            write("[")
            yield from self._items("[]" if mark == "[" else "()", write, lambda: self.value(write, depth + 1))
            write("]")
        elif (yield from self.sees_text()):
            write('"')
            yield from self.text(lambda text: write(escaped(text)))
            write('"')
        else:
            write(_scalar((yield from scanner.run(_WORD))))

    def pairs(
        self, brackets: str, assign: str, write: Sink, read_value: Callable[[str], Reading[None]]
    ) -> Reading[None]:
        def pair() -> Reading[None]:
            is_quoted = yield from self.sees_text()
            key = yield from self.whole_text() if is_quoted else self._scanner.run(BARE_KEY)
            if not (key or is_quoted):
                raise MalformedError
            yield from self._scanner.expect(assign)
            write(f'"{escaped(key)}": ')
            yield from read_value(key)

        yield from self._items(brackets, write, pair, opening="{")
        write("}")

    def sees_text(self) -> Reading[bool]:
        mark = yield from self._scanner.next_mark()
        return mark in _PLAIN or (mark != "" and mark == self._quote[:1])

    def whole_text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self.text(pieces.append)
        return "".join(pieces)

    def text(self, write: Sink) -> Reading[None]:
        """Write a string's characters as they come. Models put raw line breaks in them."""
        scanner = self._scanner
        quote = yield from scanner.next_mark()
        if self._quote and (yield from scanner.take_exactly(self._quote)):
            yield from verbatim(scanner, self._quote, write)
            return
        if quote not in _PLAIN:
            raise MalformedError
        scanner.at += 1
        while (character := (yield from scanner.ahead())) != quote:
            if character == "\\":
                write((yield from self._escape()))
            elif character and (plain := _PLAIN[quote].match(scanner.text, scanner.at)):
                scanner.at = plain.end()
                write(plain[0])
            else:
                raise MalformedError
        scanner.at += 1

    def _items(
        self, brackets: str, write: Sink, item: Callable[[], Reading[None]], opening: str = ""
    ) -> Reading[None]:
        yield from self._scanner.expect(brackets[0])
        write(opening)
        separator = ""
        while not (yield from self._scanner.take(brackets[1])):
            write(separator)
            separator = ", "
            yield from item()
            if not (yield from self._scanner.take(",")):
                yield from self._scanner.expect(brackets[1])
                return

    def _escape(self) -> Reading[str]:
        letter = (yield from self._scanner.ahead(2))[1:]
        if letter in _ESCAPES:
            self._scanner.at += 2
            return _ESCAPES[letter]
        code = yield from self._code_point()
        if code is None:  # As in a pattern or a Windows path, where the backslash was meant.
            self._scanner.at += 1
            return "\\"
        if 0xD800 <= code < 0xDC00 and 0xDC00 <= (low := (yield from self._code_point()) or 0) < 0xE000:
            return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            raise MalformedError
        return chr(code)

    def _code_point(self) -> Reading[int | None]:
        start = yield from self._scanner.ahead(2)
        count = _HEX_DIGITS.get(start[1:], 0) if start.startswith("\\") else 0
        digits = (yield from self._scanner.ahead(2 + count))[2:]
        if len(digits) < count or not _HEX.fullmatch(digits):
            return None
        self._scanner.at += 2 + count
        return int(digits, 16)


def verbatim(
    scanner: Scanner, closing: str, write: Sink, is_end: Callable[[], Reading[bool]] | None = None
) -> Reading[None]:
    """Write the text before the first `closing` after which `is_end`, and pass that."""
    marker = closing.strip() or closing
    padding, written = closing.partition(marker)[0], scanner.at
    while True:
        found = scanner.text.find(marker, scanner.at)
        if found >= 0:
            scanner.at = found + len(marker)
            if is_end is None or (yield from is_end()):
                write(scanner.text[written:found].removesuffix(padding))
                return
            scanner.at = found + 1
        elif scanner.is_over:
            scanner.at = len(scanner.text)
            raise MalformedError
        else:
            sure = max(written, len(scanner.text) - len(closing))
            write(scanner.text[written:sure])
            written, scanner.at = sure, max(scanner.at, sure)
            yield


def escaped(text: str) -> str:
    """`text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal_in(text: str) -> Any:
    """The value that all of `text` spells, or else `text`."""
    scanner = Scanner(text, is_over=True)
    pieces: list[str] = []
    try:
        finish(Literals(scanner).value(pieces.append))
    except MalformedError:
        return text
    return text if text[scanner.at :].strip() else json.loads("".join(pieces))


def _scalar(word: str) -> str:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    if not _NUMBER.fullmatch(word) or math.isinf(float(word)):
        raise MalformedError
    return word
