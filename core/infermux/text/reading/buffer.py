"""The one place where a reply is held back: while it is half a character, or may be markup or a stop."""

import itertools
from collections.abc import Sequence

import attrs

from infermux.contract.results import ToolCall, ToolCallDelta
from infermux.text.reading.markup import Markup
from infermux.text.reading.reader import Kind, ReplyReader, Span, joined

_STOPPABLE = (Kind.ANSWER, Kind.IGNORED)


@attrs.frozen(kw_only=True)
class Release:
    """Whole tokens, and what they add to the reply."""

    ids: list[int]
    #: What `ids` spell, with any markup.
    spelt: str
    text: str
    reasoning: str
    num_reasoning_tokens: int
    call_deltas: list[ToolCallDelta]
    #: At a stop, the tokens that it hid, what it left of their spelling, and the answer's part of that.
    hidden_ids: Sequence[int] = ()
    hidden_spelt: str = ""
    remainder: str = ""


@attrs.frozen
class _Token:
    id: int
    #: Its place in the reply's text.
    start: int
    end: int
    #: False if it ends inside a character.
    is_settled: bool


class ReplyBuffer:
    """`so_far` is the start of the reply, which an earlier call gave out."""

    def __init__(self, markup: Markup, stops: Sequence[str], so_far: str = "") -> None:
        self._reader = ReplyReader(markup)
        self._stops = stops
        self._tokens: list[_Token] = []
        self._spans: list[Span] = []
        self._released = len(so_far)
        self._given = _end_of_parts(markup, so_far)
        self._thoughts = range(0)
        #: Where a stop string starts in the reply's text, once one has come.
        self.stop: int | None = None
        if so_far:
            self._reader.push(so_far)
            self._collect()

    @property
    def calls(self) -> list[ToolCall]:
        return self._reader.calls

    @property
    def is_thinking(self) -> bool:
        return self._reader.is_thinking

    @property
    def undecided(self) -> str:
        """The end of the text, which may yet be markup."""
        return self._reader.scanner.text[self._reader.decided :]

    def push(
        self, token: int, text: str, *, is_settled: bool = True, is_over: bool = False, is_whole: bool = False
    ) -> None:
        """Take a token with the text that it completed."""
        start = len(self._reader.scanner.text)
        self._tokens.append(_Token(token, start, start + len(text), is_settled or is_over))
        self._reader.push(text, is_over=is_over, is_whole=is_whole)
        self._collect()
        if self._stops:
            answer = self._stoppable_text()
            if found := [at for stop in self._stops if (at := answer.find(stop)) >= 0]:
                self._stop_at(min(found))

    def release(self) -> Release:
        """Take out the tokens that nothing more can change."""
        safe = self._safe_end()
        count = max((n for n, t in enumerate(self._tokens, 1) if t.is_settled and t.end <= safe), default=0)
        tokens, self._tokens = self._tokens[:count], self._tokens[count:]
        text, start = self._reader.scanner.text, self._released
        self._released = end = tokens[-1].end if tokens else start
        is_last = self._reader.scanner.is_over and self.stop is None
        spans, self._spans = (self._spans, []) if is_last else _split(self._spans, end)
        if self.stop is None:
            return self._release(tokens, spans, text[start:end])
        hidden, rest = self._tokens, self._spans
        self._tokens, self._spans = [], []
        spans += [span for span in rest if span.kind is not Kind.ANSWER]
        return attrs.evolve(
            self._release([*tokens, *hidden], spans, text[start:end]),
            ids=[token.id for token in tokens],
            hidden_ids=[token.id for token in hidden],
            hidden_spelt=text[end : self.stop],
            remainder=joined(rest, Kind.ANSWER),
        )

    def _release(self, tokens: list[_Token], spans: list[Span], spelt: str) -> Release:
        thoughts = self._thoughts
        return Release(
            ids=[token.id for token in tokens],
            spelt=spelt,
            text=joined(spans, Kind.ANSWER),
            reasoning=joined(spans, Kind.REASONING),
            num_reasoning_tokens=sum(t.start in thoughts or t.start < thoughts.start < t.end for t in tokens),
            call_deltas=_merged([span.delta for span in spans if span.delta]),
        )

    def _collect(self) -> None:
        for span in self._reader.spans:
            if span.kind is Kind.REASONING:
                self._thoughts = range(self._thoughts.start if self._thoughts else span.start, _end(span))
            is_new = span.delta or span.start >= self._given
            self._spans += [span] if is_new else _split([span], self._given)[1]
        self._reader.spans.clear()

    def _stoppable_text(self) -> str:
        return "".join(span.text for span in self._spans if span.kind in _STOPPABLE)

    def _locate(self, position: int) -> tuple[int, int]:
        """Which span holds this position of `_stoppable_text`, and where in it."""
        for index, span in enumerate(self._spans):
            if span.kind in _STOPPABLE:
                if position < len(span.text):
                    return index, position
                position -= len(span.text)
        raise IndexError(position)

    def _stop_at(self, position: int) -> None:
        index, offset = self._locate(position)
        span = self._spans[index]
        self.stop = span.start + offset
        self._spans[index:] = [attrs.evolve(span, text=span.text[:offset])]

    def _safe_end(self) -> int:
        if self.stop is not None:
            return self.stop
        if self._stops and not self._reader.scanner.is_over:
            answer = self._stoppable_text()
            for position in range(max(0, len(answer) - max(map(len, self._stops))), len(answer)):
                if any(stop.startswith(answer[position:]) for stop in self._stops):
                    index, offset = self._locate(position)
                    return self._spans[index].start + offset
        return self._reader.decided


def _end(span: Span) -> int:
    return span.start + len(span.text)


def _end_of_parts(markup: Markup, text: str) -> int:
    """How far the reasoning and the answer of a reply reach, if it is cut short after `text`."""
    reader = ReplyReader(markup)
    reader.push(text, is_over=True)
    return max((_end(span) for span in reader.spans if span.text), default=0)


def _split(spans: list[Span], at: int) -> tuple[list[Span], list[Span]]:
    before = [
        span if _end(span) <= at else attrs.evolve(span, text=span.text[: at - span.start])
        for span in spans
        if span.start < at
    ]
    after = [
        span if span.start >= at else Span(span.kind, at, span.text[at - span.start :])
        for span in spans
        if span.start >= at or _end(span) > at
    ]
    return before, after


def _merged(deltas: list[ToolCallDelta]) -> list[ToolCallDelta]:
    runs = [list(run) for _, run in itertools.groupby(deltas, lambda delta: delta.index)]
    return [attrs.evolve(run[0], arguments="".join(delta.arguments for delta in run)) for run in runs]
