"""The caller's side of a generation: reports become chunks, and only what is delivered counts."""

import collections
from collections.abc import Callable

import attrs

from infermux.contract.metrics import GenerationMetrics, VLMPerfMetrics
from infermux.contract.protocols import Streamer
from infermux.contract.results import Candidate, Chunk, FinishReason, Response, TokenLogprob, ToolCall
from infermux.engine.generation.loop import Delta, Plan, Report
from infermux.engine.history.raw import Reply
from infermux.engine.worker.jobs import End, Job
from infermux.text.detokenizer import CONTEXT_TOKENS


@attrs.define
class _Delivered:
    texts: list[str] = attrs.Factory(list)
    reasonings: list[str] = attrs.Factory(list)
    spellings: list[str] = attrs.Factory(list)
    tool_calls: list[ToolCall] = attrs.Factory(list)
    ids: list[int] = attrs.Factory(list)
    sampled: list[int] = attrs.Factory(list)
    logprobs: list[TokenLogprob] = attrs.Factory(list)
    num_reasoning_tokens: int = 0
    finish_reason: FinishReason | None = None


@attrs.define(kw_only=True, eq=False)
class Delivery:
    """Not thread-safe: the session lets one caller at a time use it."""

    plan: Plan
    job: Job[Report]
    streamer: Streamer | None
    #: Whether the caller sees the reply as it comes. If not, a cancel keeps all that was generated.
    is_live: bool
    #: False where the backend hides its tokens, and the ids in the reports only count them.
    has_ids: bool
    metrics_type: type[GenerationMetrics]
    load_time: float
    tokenization: float
    submit: Callable[[Job[Report]], None]
    #: Called however the generation ends, and again if Ctrl-C cuts that short.
    on_end: Callable[["Delivery"], None]

    ended: bool = attrs.field(init=False, default=False)
    _started: bool = attrs.field(init=False, default=False)
    _deltas: collections.deque[Delta] = attrs.field(init=False, factory=collections.deque)
    _totals: Report = attrs.field(init=False, factory=Report)
    _delivered: list[_Delivered] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self._delivered = [_Delivered() for _ in range(self.plan.request.num_responses)]

    @property
    def reply(self) -> Reply | None:
        """What has been delivered of the first candidate, if anything."""
        first = self._delivered[0]
        if not first.sampled:
            return None
        finished = first.finish_reason in ("stop", "tool_calls")
        return Reply(text="".join(first.spellings), markup=self.plan.markup, ids=first.ids, finished=finished)

    @property
    def draws(self) -> int:
        return len(self._delivered[0].sampled)

    def poll(self, *, block: bool) -> Chunk | None:
        """The next chunk. Unless `block`, `None` where that would mean waiting for `job`."""
        try:
            if not self._started:
                self._start()
            while not self._deltas or (self.is_live and self.job.cancelled):
                if self.is_live and self.job.cancelled:
                    return self._deliver(self._cancellations()[0])
                if not block and not self.job.has_result:
                    return None
                self._receive(self.job.take())
            return self._deliver(self._deltas.popleft())
        except BaseException:
            if not self.is_live:
                self._delivered[0] = _Delivered()  # The caller has seen none of it.
            self.end()
            raise

    def end(self) -> None:
        if self.ended:
            return
        self.job.cancel()
        try:
            self.on_end(self)
        finally:
            was_ended, self.ended = self.ended, True
            if self.streamer is not None and not was_ended:
                self.streamer.end()

    def _start(self) -> None:
        self._started = True
        if self.streamer is not None:
            history = self.plan.history
            if put_context := getattr(self.streamer, "put_context", None):
                put_context(list(history.text_context[-CONTEXT_TOKENS:]))
            self.streamer.put(history.ids[history.settled :])
        self.submit(self.job)

    def _receive(self, result: Report | End) -> None:
        if isinstance(result, Report):
            self._deltas += result.deltas
            self._totals.add_costs(result)
        elif result.error is not None:
            raise result.error
        else:
            self._deltas += self._cancellations()

    def _cancellations(self) -> list[Delta]:
        unfinished = [index for index, seen in enumerate(self._delivered) if seen.finish_reason is None]
        return [Delta(index=index, finish_reason="cancelled") for index in unfinished]

    def _deliver(self, delta: Delta) -> Chunk:
        text, ids = delta.text + delta.remainder, [*delta.ids, *delta.remainder_ids]
        seen = self._delivered[delta.index]
        # No calls, between which Ctrl-C could leave half a chunk in the history.
        seen.texts += [text]
        seen.reasonings += [delta.reasoning]
        seen.spellings += [delta.spelt]
        seen.tool_calls += delta.tool_calls
        seen.num_reasoning_tokens += delta.num_reasoning_tokens
        seen.ids += ids
        seen.sampled += delta.sampled
        seen.logprobs += delta.logprobs
        seen.finish_reason = delta.finish_reason
        if self.streamer is not None and self.has_ids and delta.ids:
            self.streamer.put(delta.ids)
        tokenless = delta.remainder if self.has_ids else text
        if tokenless and (put_text := getattr(self.streamer, "put_text", None)):
            put_text(tokenless)
        response = None
        if all(candidate.finish_reason for candidate in self._delivered):
            response = self._response()
            self.end()
        return Chunk(
            text=text,
            token_ids=ids if self.has_ids else None,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
            call_deltas=delta.call_deltas,
            logprobs=None if self.plan.request.logprobs is None else delta.logprobs,
            index=delta.index,
            finish_reason=delta.finish_reason,
            done=response is not None,
            response=response,
        )

    def _metrics(self) -> GenerationMetrics:
        history, totals = self.plan.history, self._totals
        metrics = self.metrics_type.of_call(
            totals.timings,
            load_time=self.load_time,
            num_input_tokens=history.length - history.settled,
            num_cached_tokens=max(0, totals.reused - history.settled),
            num_drafted_tokens=totals.drafted,
            num_accepted_tokens=totals.accepted,
            grammar_compiler_init_times=totals.grammar_init_times,
        )
        metrics.raw.grammar_compile_times += totals.grammar_compile_times
        metrics.raw.tokenization_durations.append(self.tokenization)
        metrics.raw.detokenization_durations.append(totals.detokenization)
        if isinstance(metrics, VLMPerfMetrics):
            metrics.raw.prepare_embeddings_durations.append(totals.embedding)
        return metrics

    def _response(self) -> Response:
        candidates = [
            Candidate(
                text="".join(seen.texts),
                reasoning="".join(seen.reasonings),
                num_reasoning_tokens=seen.num_reasoning_tokens,
                tool_calls=seen.tool_calls,
                token_ids=seen.sampled if self.has_ids else None,
                finish_reason=seen.finish_reason or "cancelled",
                logprobs=None if self.plan.request.logprobs is None else seen.logprobs,
            )
            for seen in self._delivered
        ]
        first = attrs.asdict(candidates[0], recurse=False)
        return Response(**first, seed=self.plan.seed, metrics=self._metrics(), candidates=candidates)
