"""The one generation loop. It runs on the worker, and every way of calling reads its reports."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

import attrs

from infermux.contract.generation import GenerationRules
from infermux.contract.protocols import LogitsProcessor
from infermux.contract.results import FinishReason, TokenLogprob, ToolCall, ToolCallDelta
from infermux.contract.settings import Request
from infermux.engine.history.raw import History
from infermux.engine.worker.jobs import Job, Routine, Wanted
from infermux.engine.worker.queries import Query
from infermux.text.grammars.compiler import Compiled
from infermux.text.reading.buffer import ReplyBuffer
from infermux.text.reading.markup import Markup


@attrs.frozen(kw_only=True)
class Plan:
    """A request with every default settled."""

    history: History
    request: Request
    max_new_tokens: int
    seed: int
    #: How many draws were made earlier under `seed`.
    draws: int
    markup: Markup
    grammar: Compiled | None
    rules: GenerationRules
    processors: Sequence[LogitsProcessor]


@attrs.define(kw_only=True)
class Delta:
    """What one candidate gained since the last hand-over."""

    index: int
    #: Whole tokens, and their part of the answer.
    text: str = ""
    ids: list[int] = attrs.Factory(list)
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    call_deltas: list[ToolCallDelta] = attrs.Factory(list)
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


class Writer(ABC):
    """One candidate in the making. A subclass says where its tokens come from."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.finished = False
        self.count = self._appended = 0
        self._plan = plan
        markup = attrs.evolve(plan.markup, call_ids=plan.markup.call_ids.of_candidate(index))
        self._buffer = ReplyBuffer(markup, plan.request.stop, plan.history.open_text)
        self._delta = Delta(index=index)
        # Of the tokens in the buffer.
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
        if not self.finished:
            self._release()
        if self._delta.sampled or self._delta.finish_reason:
            report.deltas.append(self._delta)
            self._delta = Delta(index=self._delta.index)

    def _append(self, token: int, text: str, *, settled: bool = True, is_end: bool = False) -> None:
        self._appended += 1
        is_over = is_end or self._appended == self._plan.max_new_tokens
        buffer = self._buffer
        buffer.push(token, text, is_settled=settled, is_over=is_over, is_whole=is_end)
        self.finished = is_over or buffer.stop is not None
        if self.finished or self._plan.request.stop:  # Stops are searched for in all that the buffer holds.
            self._release()
        if self.finished:
            reason: FinishReason = "stop" if is_end or buffer.stop is not None else "length"
            self._delta.tool_calls = buffer.calls
            self._delta.finish_reason = "tool_calls" if buffer.calls else reason

    def _release(self) -> None:
        release, delta = self._buffer.release(), self._delta
        count = len(release.ids) + len(release.hidden_ids)
        delta.text += release.text
        delta.reasoning += release.reasoning
        delta.num_reasoning_tokens += release.num_reasoning_tokens
        delta.call_deltas += release.call_deltas
        delta.ids += release.ids
        delta.sampled += (*release.ids, *release.hidden_ids)
        delta.spelt += release.spelt + release.hidden_spelt
        delta.logprobs += self._held_logprobs[:count]
        del self._held_logprobs[:count]
        if release.hidden_ids:
            delta.remainder = release.remainder
            delta.remainder_ids = self._encode(release.hidden_spelt, hidden=len(release.hidden_ids))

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
