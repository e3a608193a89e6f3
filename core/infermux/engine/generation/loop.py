"""The one generation loop. It runs on the worker, and every way of calling reads its reports."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

import attrs

from infermux.contract.results import FinishReason, TokenLogprob, ToolCall
from infermux.contract.settings import Request
from infermux.engine.history.raw import History
from infermux.engine.worker.jobs import Job, Routine, Wanted
from infermux.engine.worker.queries import Query
from infermux.text.replies import ReplyFormat, ReplyReader
from infermux.text.stops import Release, StopGate


@attrs.frozen(kw_only=True)
class Plan:
    """A request with every default settled."""

    history: History
    request: Request
    max_new_tokens: int
    seed: int
    #: How many draws were made earlier under `seed`.
    draws: int
    format: ReplyFormat
    #: In llguidance's terms.
    grammar: str | None


@attrs.define(kw_only=True)
class Delta:
    """What one candidate gained since the last hand-over."""

    index: int
    #: Whole tokens, and their part of the answer.
    text: str = ""
    ids: list[int] = attrs.Factory(list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    #: What `ids` and `remainder_ids` spell, with any markup.
    spelt: str = ""
    #: The text that a stop string left of the next token, and its encoding.
    remainder: str = ""
    remainder_ids: Sequence[int] = ()
    #: `ids`, and at a stop also the tokens that it hid.
    sampled: list[int] = attrs.Factory(list)
    logprobs: list[TokenLogprob] = attrs.Factory(list)
    finish_reason: FinishReason | None = None


@attrs.define(kw_only=True)
class Report:
    """One hand-over. Times are in milliseconds."""

    deltas: list[Delta] = attrs.Factory(list)
    #: Each step's wall time, time in the runtime, and tokens.
    timings: list[tuple[float, float, int]] = attrs.Factory(list)
    detokenization: float = 0.0
    drafted: int = 0
    accepted: int = 0
    #: The rest is set on the first. How much of the prompt the cache held:
    reused: int = 0
    embedding: float = 0.0
    grammar_compile_times: list[float] = attrs.Factory(list)
    grammar_init_times: dict[str, float] = attrs.Factory(dict)

    def add_costs(self, other: "Report") -> None:
        self.timings += other.timings
        self.detokenization += other.detokenization
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.reused += other.reused
        self.embedding += other.embedding
        self.grammar_compile_times += other.grammar_compile_times
        self.grammar_init_times |= other.grammar_init_times


@attrs.frozen
class _Held:
    token: int
    spelt: str
    reasoning: str


class Writer(ABC):
    """One candidate in the making. A subclass says where its tokens come from."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.finished = False
        self.count = self._appended = 0
        self._plan = plan
        self._gate = StopGate(plan.request.stop)
        self._reader = ReplyReader(plan.format, plan.history.open_text)
        self._delta = Delta(index=index)
        # What the gate holds back.
        self._held: list[_Held] = []
        self._held_logprobs: list[TokenLogprob] = []

    def ask(self) -> Wanted:
        """What the next `step` needs from the decoder. After a `Future` it is asked again."""
        return ()

    @abstractmethod
    def step(self, report: Report) -> float:
        """`count` a token, and `_append` it by the next hand-over. Gives the runtime's seconds.

        A candidate that waits for room in the KV cache does nothing.
        """

    @abstractmethod
    def close(self) -> None: ...

    def hand_over(self, report: Report) -> None:
        if self._delta.sampled or self._delta.finish_reason:
            report.deltas.append(self._delta)
            self._delta = Delta(index=self._delta.index)

    def _append(self, token: int, text: str, *, settled: bool = True, is_end: bool = False) -> None:
        self._appended += 1
        is_over = is_end or self._appended == self._plan.max_new_tokens
        parts = self._reader.push(text, is_over=is_over, is_whole=is_end)
        self._held.append(_Held(token, text, parts.reasoning))
        self._take(
            self._gate.push(token, parts.text, settled=settled and not parts.undecided), parts.undecided
        )
        if is_over and not self.finished:
            self._take(self._gate.flush())
            self.finished, self._delta.finish_reason = True, "stop" if is_end else "length"
        if parts.tool_calls:
            self._delta.tool_calls, self._delta.finish_reason = parts.tool_calls, "tool_calls"

    def _take(self, release: Release, undecided: int = 0) -> None:
        delta = self._delta
        delta.text += release.text
        delta.ids += release.token_ids
        whole = len(release.token_ids)
        count = len(self._held) if release.stopped else whole
        for held in self._held[:count]:
            delta.sampled.append(held.token)
            delta.reasoning += held.reasoning
        delta.spelt += "".join(held.spelt for held in self._held[:whole])
        if release.stopped:
            hidden = "".join(held.spelt for held in self._held[whole:])
            kept = hidden[: max(0, len(hidden) - release.dropped - undecided)]
            self.finished, delta.finish_reason, delta.remainder = True, "stop", release.remainder
            delta.spelt += kept
            delta.remainder_ids = self._encode(kept, hidden=count - whole)
        delta.logprobs += self._held_logprobs[:count]
        del self._held[:count], self._held_logprobs[:count]

    def _encode(self, remainder: str, hidden: int) -> Sequence[int]:
        """The ids of what a stop string left of the last `hidden` tokens."""
        return ()


#: The part of a routine that leads to a generation's candidates.
Start = Generator[Wanted, None, Sequence[Writer]]


def generate(job: Job[Report], *, start: Callable[[Report], Start], steps_per_sync: int | None) -> Routine:
    """Without `steps_per_sync` nobody is listening, and the caller is woken once, at the end."""
    report, started = Report(), job.submitted_at
    live = writers = yield from start(report)

    def hand_over() -> None:
        nonlocal report
        for writer in writers:
            writer.hand_over(report)
        job.post(report)
        report = Report()

    try:
        while True:
            queries: list[Query] = []
            for writer in live:
                while isinstance(asked := writer.ask(), Future):
                    yield asked
                queries += asked
            yield queries
            is_first, tokens, in_runtime, unfinished = not live[0].count, 0, 0.0, []
            for writer in live:
                before = writer.count
                in_runtime += writer.step(report)
                tokens += writer.count - before
                if not writer.finished:
                    unfinished.append(writer)
            now = time.perf_counter()
            report.timings.append(((now - started) * 1000, in_runtime * 1000, tokens))
            started = now
            if not (live := unfinished):
                return
            if steps_per_sync and (len(report.timings) == steps_per_sync or is_first):
                hand_over()
            while steps_per_sync and job.is_ahead:
                yield ()
                started = time.perf_counter()  # That wait was the caller's time.
    finally:
        hand_over()
        for writer in writers:
            writer.close()
