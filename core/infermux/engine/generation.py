"""The one generation loop. It runs on the worker, and every way of calling reads its reports."""

import time
from collections.abc import Sequence

import attrs

from infermux.contract.protocols import Floats, Tokenizer
from infermux.contract.results import FinishReason, TokenLogprob
from infermux.contract.settings import Request
from infermux.engine.caches import Caches, Query, Slot
from infermux.engine.history import History
from infermux.engine.jobs import Job, Steps
from infermux.sampling.logprobs import token_logprob
from infermux.sampling.sampler import Sampler
from infermux.text.detokenizer import Detokenizer
from infermux.text.encoding import encode_after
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


@attrs.define(kw_only=True)
class Delta:
    """What one candidate gained since the last hand-over."""

    index: int
    #: Whole tokens and their text.
    text: str = ""
    ids: list[int] = attrs.Factory(list)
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
    steps: list[tuple[float, float, int]] = attrs.Factory(list)
    detokenization: float = 0.0
    #: On the first: how much of the prompt the cache held.
    reused: int = 0


class _Candidate:
    """One reply in the making."""

    def __init__(self, plan: Plan, index: int, slot: Slot) -> None:
        history = plan.history
        self.slot = slot
        self.ids = list(history.ids)
        self.finished = False
        self.detokenization = 0.0
        self._plan = plan
        self._tokenizer: Tokenizer = history.tokenizer
        self._sampler = Sampler(
            plan.request,
            seed=plan.seed,
            candidate=index,
            draws=plan.draws,
            history=history.ids,
            reply=history.open_reply,
        )
        self._detokenizer = Detokenizer(self._tokenizer.decode, history.text_context)
        self._gate = StopGate(plan.request.stop)
        self._delta = Delta(index=index)
        self._released = len(self.ids)
        self._held_logprobs: list[TokenLogprob] = []

    def accept(self, logits: Floats) -> None:
        request = self._plan.request
        token = self._sampler.sample(logits)
        self.ids.append(token)
        if request.logprobs is not None:
            self._held_logprobs.append(token_logprob(logits, token, request.logprobs))

        started = time.perf_counter()
        is_end = token in self._tokenizer.eos_ids and not request.ignore_eos
        text = self._detokenizer.flush() if is_end else self._detokenizer.push(token)
        self._take(self._gate.push(token, text, settled=is_end or self._detokenizer.settled))
        is_last = len(self.ids) - len(self._plan.history.ids) == self._plan.max_new_tokens
        if not self.finished and (is_end or is_last):
            self._take(self._gate.flush())
            self._finish("stop" if is_end else "length")
        self.detokenization += (time.perf_counter() - started) * 1000

    def hand_over(self, report: Report) -> None:
        if self._delta.sampled or self._delta.finish_reason:
            report.deltas.append(self._delta)
            self._delta = Delta(index=self._delta.index)
        report.detokenization += self.detokenization
        self.detokenization = 0.0

    def _take(self, release: Release) -> None:
        delta = self._delta
        delta.text += release.text
        delta.ids += release.token_ids
        kept_end = self._released + len(release.token_ids)
        end = len(self.ids) if release.stopped else kept_end
        delta.sampled += self.ids[self._released : end]
        delta.logprobs += self._held_logprobs[: end - self._released]
        del self._held_logprobs[: end - self._released]
        self._released = end
        if release.stopped:
            delta.remainder = release.remainder
            previous = self.ids[kept_end - 1]
            delta.remainder_ids = encode_after(self._tokenizer, previous, release.remainder, special=False)
            self._finish("stop")

    def _finish(self, reason: FinishReason) -> None:
        self.finished = True
        self._delta.finish_reason = reason


def generate(
    job: Job[Report], *, plan: Plan, caches: Caches, slot: Slot, steps_per_sync: int | None
) -> Steps:
    """Without `steps_per_sync` nobody is listening, and the caller is woken once, at the end."""
    count = plan.request.num_responses
    candidates = [_Candidate(plan, index, Slot() if index else slot) for index in range(count)]
    report, started = Report(), job.submitted_at

    def hand_over() -> None:
        nonlocal report
        for candidate in candidates:
            candidate.hand_over(report)
        job.post(report)
        report = Report()

    try:
        prompt = Query(slot, plan.history.ids)
        yield [prompt]
        report.reused = prompt.reused or 0
        for candidate in candidates[1:]:
            caches.fork(slot, candidate.slot)
        live, queries = candidates, [prompt] * count
        while True:
            for candidate, query in zip(live, queries, strict=True):
                assert query.logits is not None
                candidate.accept(query.logits[-1])
            now = time.perf_counter()
            in_runtime = sum(query.runtime_seconds for query in set(queries))
            report.steps.append(((now - started) * 1000, in_runtime * 1000, len(live)))
            started = now
            if not (live := [candidate for candidate in live if not candidate.finished]):
                return
            if steps_per_sync and (len(report.steps) == steps_per_sync or queries[0] is prompt):
                hand_over()
            while job.is_ahead:
                yield ()
                started = time.perf_counter()  # That wait was the caller's time.
            queries = [Query(candidate.slot, candidate.ids) for candidate in live]
            yield queries
    finally:
        hand_over()
        for candidate in candidates[1:]:
            caches.release(candidate.slot)
