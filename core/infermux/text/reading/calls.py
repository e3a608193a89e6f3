"""Reads a run of tool calls in one `CallFormat`."""

import json
import re
from collections.abc import Callable, Mapping

import attrs

from infermux.contract.replies import CallFormat
from infermux.contract.results import ToolCall, ToolCallDelta
from infermux.text.reading.arguments import ArgumentReader
from infermux.text.reading.literals import Literals
from infermux.text.reading.scanner import MalformedError, Reading, Scanner
from infermux.text.schemas import Schema
from infermux.text.spelling import SLOT, Envelope, envelope_of, marker_of

_SLOTS = {"$name": re.compile(r"[\w.-]*"), "$id": re.compile(r"[\w.:-]*"), "$index": re.compile(r"[0-9]*")}
# Models stray to these, whatever their template says.
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")

#: Announces a call by its name and the id that the model wrote, and gives its first, empty piece.
Begin = Callable[[str, str], ToolCallDelta]


@attrs.frozen
class Found:
    """A well-formed call with its place. One to an unknown tool has no `call`."""

    start: int
    end: int
    call: ToolCall | None


@attrs.define
class CallReader:
    scanner: Scanner
    format: CallFormat
    #: The schema of each tool's arguments, by name.
    tools: Mapping[str, Schema]
    begin: Begin
    write: Callable[[ToolCallDelta], object]
    #: How much text was read in vain.
    overshoot: int = 0

    def read(self) -> Reading[list[Found]]:
        """The calls that start at the cursor, which ends after them."""
        scanner, format, envelope = self.scanner, self.format, envelope_of(self.format)
        found: list[Found] = []
        end = scanner.at
        try:
            # Around JSON objects, a list's brackets may come or not.
            yield from scanner.expect(
                format.opening.rstrip().removesuffix("[") if envelope else format.opening
            )
            while True:
                start = scanner.at
                call = yield from self._object(envelope, bool(found)) if envelope else self._call()
                found.append(Found(start, end := scanner.at, call))
                if not (format.separator.strip() and (yield from scanner.take(format.separator))):
                    _ = (yield from scanner.take(",")) or (yield from scanner.take(";"))
        except MalformedError:
            self.overshoot, scanner.at = scanner.at - end, end
        if found and not (yield from scanner.take(format.closing)) and envelope:
            yield from scanner.take(format.closing.lstrip().removeprefix("]"))
        return found

    def _call(self) -> Reading[ToolCall | None]:
        head, _, tail = self.format.call.partition("$arguments")
        slots = yield from self._markup(head)
        call = yield from self._arguments(slots["$name"], slots.get("$id", ""))
        end = self.scanner.at
        try:
            yield from self._markup(tail)
        except MalformedError:  # Models leave it out.
            self.scanner.at = end
        return call

    def _markup(self, markup: str) -> Reading[dict[str, str]]:
        slots = {}
        for piece in SLOT.split(markup):
            if piece in _SLOTS:
                yield from self.scanner.next_mark()
                slots[piece] = yield from self.scanner.run(_SLOTS[piece])
                if piece == "$name":
                    self._require_plausible(slots[piece])
            else:
                yield from self.scanner.expect(piece)
        return slots

    def _object(self, envelope: Envelope, is_later: bool) -> Reading[ToolCall | None]:
        scanner, literals = self.scanner, Literals(self.scanner)
        if not (yield from scanner.take(envelope.before)) and not is_later:
            raise MalformedError
        yield from scanner.take("[")
        fields: dict[str, str] = {}
        calls: list[ToolCall | None] = []
        early: list[int] = []  # Where arguments stand that came before the name.
        strays: list[str] = []

        def field(key: str) -> Reading[None]:
            is_arguments = key in (envelope.arguments_key, *_ARGUMENTS_KEYS) and not calls
            if key in (envelope.name_key, "name") and "name" not in fields:
                fields["name"] = yield from literals.whole_text()
                self._require_plausible(fields["name"])
            elif is_arguments and "name" in fields:
                calls.append((yield from self._arguments(fields["name"], "")))
            else:
                if is_arguments:
                    early.append(scanner.at)
                elif key not in (*envelope.keys, *_OTHER_KEYS):
                    strays.append(key)
                    self._require_plausible(fields.get("name", "?"))
                yield from literals.value(len)

        yield from literals.pairs("{}", ":", len, field)
        if not calls:
            if "name" not in fields or (strays and not early):
                raise MalformedError
            rest = Scanner(scanner.text[early[0] : scanner.at] if early else "{}", is_over=True)
            calls.append((yield from attrs.evolve(self, scanner=rest)._arguments(fields["name"], "")))
        if "[" not in self.format.opening or not (yield from scanner.sees(self.format.closing)):
            yield from scanner.take("]")
        yield from scanner.take(envelope.after)
        return calls[0]

    def _require_plausible(self, name: str) -> None:
        """Without a marker, only a tool's name tells a call from an answer."""
        if not name or (name not in self.tools and not marker_of(self.format)):
            raise MalformedError

    def _arguments(self, name: str, written_id: str) -> Reading[ToolCall | None]:
        if name not in self.tools:
            yield from ArgumentReader(self.scanner, self.format, {}, len).read()
            return None
        first = self.begin(name, written_id)
        self.write(first)
        pieces = []

        def write(piece: str) -> None:
            if piece:
                pieces.append(piece)
                self.write(attrs.evolve(first, arguments=piece))

        yield from ArgumentReader(self.scanner, self.format, self.tools[name], write).read()
        return ToolCall(id=first.id, name=name, arguments=json.loads("".join(pieces)))
