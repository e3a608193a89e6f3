"""Reads a call's arguments in their format's syntax, and writes them on as JSON of their schema's types."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from infermux.contract.replies import CallFormat, CustomArguments, LiteralArguments, TaggedArguments
from infermux.text.reading.literals import BARE_KEY, Literals, Sink, escaped, literal_in, verbatim
from infermux.text.reading.scanner import MalformedError, Reading, Scanner, finish
from infermux.text.schemas import type_of, types_of_argument
from infermux.text.spelling import split_argument

_TAGGED_KEY = re.compile(r"[^\n\"<>]*")


class ArgumentReader:
    def __init__(self, scanner: Scanner, format: CallFormat, schema: Mapping[str, Any], write: Sink) -> None:
        self._scanner = scanner
        self._format = format
        self._schema = schema
        self._write = write
        # What may follow the arguments.
        tail = format.call.partition("$arguments")[2].partition("$")[0]
        self._ends = (
            [tail] if tail.strip() else [format.separator + format.call.partition("$")[0], format.closing]
        )
        self._ends = [end for end in self._ends if end.strip()]

    def read(self) -> Reading[None]:
        match self._format.arguments:
            case TaggedArguments() as syntax:
                yield from self._tagged(syntax)
            case LiteralArguments() as syntax:
                yield from self._literal(syntax)
            case CustomArguments() as syntax:
                yield from self._custom(syntax)
            case _:
                yield from self._json()

    def _json(self) -> Reading[None]:
        literals = Literals(self._scanner)
        if (yield from self._scanner.take("null")):
            self._write("{}")
        elif (yield from literals.sees_text()):  # The object inside a string, as OpenAI's protocol has it.
            inner = Scanner((yield from literals.whole_text()).strip() or "{}", is_over=True)
            finish(ArgumentReader(inner, self._format, self._schema, self._write).read())
            if inner.at < len(inner.text):
                raise MalformedError
        else:
            yield from literals.pairs("{}", ":", self._write, lambda key: self._typed(literals, key))

    def _custom(self, syntax: CustomArguments) -> Reading[None]:
        scanner, start = self._scanner, self._scanner.at
        while not (yield from scanner.sees(*self._ends)):
            yield from scanner.next_mark()
            scanner.at += 1
        try:
            given = syntax.read(scanner.text[start : scanner.at].strip())
            typed = {key: self._with_type(key, value) for key, value in given.items()}
            self._write(json.dumps(typed, ensure_ascii=False, allow_nan=False))
        except ValueError:
            raise MalformedError from None

    def _with_type(self, key: str, value: Any) -> Any:
        types = types_of_argument(self._schema, key)
        return (
            _converted(value, types) if isinstance(value, str) and types and "string" not in types else value
        )

    def _literal(self, syntax: LiteralArguments) -> Reading[None]:
        scanner = self._scanner
        # An ordinary quotation mark may stand inside the text too, and has escapes in nested values.
        is_ordinary = syntax.quote in ("'", '"')
        literals = Literals(scanner, "" if is_ordinary else syntax.quote)

        def is_end() -> Reading[bool]:
            start = scanner.at
            if (yield from scanner.take(",")):
                yield from scanner.next_mark()
                found = bool((yield from scanner.run(BARE_KEY))) and (yield from scanner.take(syntax.assign))
            else:
                found = (yield from scanner.take(syntax.brackets[1])) and (
                    yield from scanner.sees(*self._ends)
                )
            scanner.at = start
            return found

        def value(key: str) -> Reading[None]:
            if is_ordinary and (yield from scanner.take(syntax.quote)):
                yield from self._text(key, lambda write: verbatim(scanner, syntax.quote, write, is_end))
            else:
                yield from self._typed(literals, key)

        yield from literals.pairs(syntax.brackets, syntax.assign, self._write, value)

    def _tagged(self, syntax: TaggedArguments) -> Reading[None]:
        scanner, opening = self._scanner, split_argument(syntax.argument)[0]
        self._write("{")
        separator = ""
        while not (yield from scanner.sees(*self._ends)):
            yield from scanner.take(syntax.separator)
            yield from scanner.expect(opening)
            key = yield from self._key(split_argument(syntax.argument)[1])
            self._write(f'{separator}"{escaped(key)}": ')
            yield from self._tagged_value(syntax, key)
            separator = ", "
        self._write("}")

    def _key(self, follower: str) -> Reading[str]:
        scanner = self._scanner
        yield from scanner.next_mark()
        start = scanner.at
        key = (yield from scanner.run(_TAGGED_KEY)).partition((follower.strip() or follower)[0])[0]
        scanner.at = start + len(key)
        if not key:
            raise MalformedError
        return key.strip()

    def _tagged_value(self, syntax: TaggedArguments, key: str) -> Reading[None]:
        scanner = self._scanner
        for markup in (syntax.argument, *syntax.typed):
            opening, middle, closing = split_argument(markup, key)
            if (yield from scanner.take(middle)):
                break
        else:
            raise MalformedError
        yield from scanner.take_exactly(middle[len(middle.rstrip()) :])
        is_marked_text = markup == syntax.argument if syntax.typed else None

        def is_end() -> Reading[bool]:
            return scanner.sees(syntax.separator + opening, *self._ends)

        yield from self._text(key, lambda write: verbatim(scanner, closing, write, is_end), is_marked_text)

    def _typed(self, literals: Literals, key: str) -> Reading[None]:
        if (yield from literals.sees_text()):
            yield from self._text(key, literals.text)
        else:
            yield from literals.value(self._write)

    def _text(
        self, key: str, read: Callable[[Sink], Reading[None]], is_marked_text: bool | None = True
    ) -> Reading[None]:
        """Text streams. What may be another type waits for its end."""
        types = types_of_argument(self._schema, key)
        if types == {"string"} or (is_marked_text and (not types or "string" in types)):
            self._write('"')
            yield from read(lambda text: self._write(escaped(text)))
            self._write('"')
        else:
            pieces: list[str] = []
            yield from read(pieces.append)
            self._write(json.dumps(_converted("".join(pieces), types), ensure_ascii=False))


def _converted(text: str, types: Collection[str]) -> Any:
    value = literal_in(text)
    kind = type_of(value)
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (fits or "string" not in types) else text
