"""Reads a reply from its start: any thoughts, and then the answer with its calls."""

import enum
import re
from collections.abc import Iterable

import attrs

from infermux.contract.results import Message, ToolCall, ToolCallDelta
from infermux.text.reading.calls import CallReader, Found
from infermux.text.reading.markup import Markup
from infermux.text.reading.scanner import Reading, Scanner
from infermux.text.spelling import marker_of

# A call that proves to be none is read again as text. This keeps the work linear in the reply's length.
_MOST_REREADINGS = 16
_LINE_BREAKS = re.compile(r"\n*")


class Kind(enum.Enum):
    REASONING = enum.auto()
    ANSWER = enum.auto()
    #: Left out of the answer, though a stop string may name it.
    IGNORED = enum.auto()
    CALL = enum.auto()


@attrs.frozen
class Span:
    """A stretch of the reply that starts at `start`, or a piece of a call that was read by then."""

    kind: Kind
    start: int
    text: str = ""
    delta: ToolCallDelta | None = None


class ReplyReader:
    def __init__(self, markup: Markup) -> None:
        self.scanner = Scanner()
        #: What has been read. The caller takes them out.
        self.spans: list[Span] = []
        #: Set at the end of a whole reply.
        self.calls: list[ToolCall] = []
        #: Whether the text so far ends inside the thoughts.
        self.is_thinking = markup.is_thinking
        self._markup = markup
        self._formats = markup.format.calls if markup.tools else ()
        self._given = 0  # Where the text starts that is in no span yet.
        self._is_in_calls = self._has_answer = self._is_whole = False
        self._begun = self._reread = 0
        self._reading = self._read()

    @property
    def decided(self) -> int:
        """How much of the text is known to be what it is."""
        return len(self.scanner.text) if self._is_in_calls or self.scanner.is_over else self._given

    def push(self, text: str, *, is_over: bool = False, is_whole: bool = False) -> None:
        """Only a reply that `is_whole` holds calls. In one that was cut short, their markup is text."""
        self.scanner.text += text
        self.scanner.is_over, self._is_whole = is_over, is_whole
        next(self._reading, None)

    def _read(self) -> Reading[None]:
        scanner, format = self.scanner, self._markup.format
        if format.thoughts:
            opening, closing = (marker.strip() for marker in format.thoughts)
            yield from scanner.next_mark()
            if (yield from scanner.take_exactly(opening)) or self.is_thinking:
                yield from self._thoughts(closing)
            scanner.at = self._given
        if format.answer_opening.strip():
            yield from scanner.next_mark()
            if (yield from scanner.take_exactly(format.answer_opening.lstrip())):
                self._given = scanner.at
            scanner.at = self._given
        yield from self._answer()

    def _thoughts(self, closing: str) -> Reading[None]:
        scanner, self.is_thinking, self._given = self.scanner, True, self.scanner.at
        yield from scanner.next_mark()
        self._given = scanner.at
        starts = _starts([closing, *map(marker_of, self._formats)])
        while (yield from self._prose(starts, Kind.REASONING, trims=True)):
            start = scanner.at
            if (yield from scanner.take_exactly(closing)):
                self.is_thinking, self._given = False, scanner.at
                yield from scanner.run(_LINE_BREAKS)
                while (yield from scanner.take_exactly(closing)):  # Small models close them twice.
                    yield from scanner.run(_LINE_BREAKS)
                break
            # Calls that end thoughts which were never closed are meant. Elsewhere in them they are musings.
            found = yield from self._calls(is_announced=False)
            if any(one.call for one in found) and (yield from self._sees_the_end()):
                scanner.at = start
                break
            self._reread += scanner.at - start
            scanner.at = start + 1
        self._given = scanner.at

    def _sees_the_end(self) -> Reading[bool]:
        while (yield from self._calls(is_announced=False)) or (yield from self._take_ignored()):
            pass
        return not (yield from self.scanner.next_mark()) and self._is_whole

    def _answer(self) -> Reading[None]:
        """Up to the first call it streams. What follows that is known to be text only at the end."""
        scanner = self.scanner
        starts = _starts([*map(marker_of, self._formats), *self._markup.format.ignored])
        if self._formats:
            yield from scanner.next_mark()
        may_be_bare = True
        while (may_be_bare and self._formats) or (
            yield from self._prose(starts, Kind.ANSWER, trims=bool(self._formats))
        ):
            start = scanner.at
            found = yield from self._calls(may_be_bare=may_be_bare)
            if any(one.call for one in found):
                yield from self._after_calls(found, starts)
                return
            self._is_in_calls = False
            if (yield from self._take_ignored()):
                self._give(Kind.ANSWER, start)
                self._give(Kind.IGNORED, scanner.at)
            elif not found:
                scanner.at = start + (not (may_be_bare and self._formats))
            may_be_bare = False
        self._give(Kind.ANSWER, len(scanner.text))

    def _after_calls(self, found: list[Found], starts: re.Pattern[str]) -> Reading[None]:
        scanner = self.scanner
        remarks = [(one.start, one.end) for one in found if not one.call]
        calls, text_start = [one.call for one in found if one.call], scanner.at
        while (yield from scanner.next_mark()):
            start = scanner.at
            found = yield from self._calls(may_be_bare=not scanner.text[text_start:start].strip())
            if any(one.call for one in found) or (not found and (yield from self._take_ignored())):
                remarks += [(text_start, start), *((one.start, one.end) for one in found if not one.call)]
                calls, text_start = [*calls, *(one.call for one in found if one.call)], scanner.at
            elif not found:
                later = starts.search(scanner.text, start + 1)
                scanner.at = later.start() if later else len(scanner.text)
        if not self._is_whole:
            self._give(Kind.ANSWER, len(scanner.text))
            return
        self.calls = calls
        for start, end in [*remarks, (text_start, len(scanner.text))]:
            if remark := scanner.text[start:end].strip():
                self.spans.append(Span(Kind.ANSWER, start, "\n" * self._has_answer + remark))
                self._has_answer = True

    def _calls(self, *, may_be_bare: bool = False, is_announced: bool = True) -> Reading[list[Found]]:
        scanner = self.scanner

        def begin(name: str, written_id: str) -> ToolCallDelta:
            index = self._begun
            self._begun += is_announced
            self._is_in_calls |= is_announced
            return ToolCallDelta(index=index, id=self._markup.call_ids.make(index, written_id), name=name)

        def write(delta: ToolCallDelta) -> None:
            if is_announced:
                self.spans.append(Span(Kind.CALL, scanner.at - 1, delta=delta))

        for format in self._formats:
            if (may_be_bare or marker_of(format)) and self._reread <= _MOST_REREADINGS * (scanner.at + 1000):
                reader = CallReader(scanner, format, self._markup.tools, begin, write)
                found = yield from reader.read()
                self._reread += reader.overshoot
                if found:
                    return found
        return []

    def _take_ignored(self) -> Reading[bool]:
        for marker in self._markup.format.ignored:
            if (yield from self.scanner.take_exactly(marker)):
                return True
        return False

    def _prose(self, starts: re.Pattern[str], kind: Kind, *, trims: bool) -> Reading[bool]:
        """Give text up to where markup may start, and say whether it does. Trailing space may wait."""
        scanner = self.scanner
        while True:
            match = starts.search(scanner.text, scanner.at)
            scanner.at = end = match.start() if match else len(scanner.text)
            self._give(kind, self._given + len(scanner.text[self._given : end].rstrip()) if trims else end)
            if match or scanner.is_over:
                return bool(match)
            yield

    def _give(self, kind: Kind, end: int) -> None:
        if end > self._given:
            self.spans.append(Span(kind, self._given, self.scanner.text[self._given : end]))
            self._given = end
            self._has_answer |= kind is Kind.ANSWER


def _starts(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join({re.escape(marker[0]) for marker in markers if marker}) or "(?!)")


def joined(spans: Iterable[Span], kind: Kind) -> str:
    return "".join(span.text for span in spans if span.kind is kind)


def read_reply(markup: Markup, text: str, *, is_whole: bool) -> Message:
    reader = ReplyReader(markup)
    reader.push(text, is_over=True, is_whole=is_whole)
    return Message(
        role="assistant",
        content=joined(reader.spans, Kind.ANSWER),
        reasoning=joined(reader.spans, Kind.REASONING),
        tool_calls=reader.calls,
    )
