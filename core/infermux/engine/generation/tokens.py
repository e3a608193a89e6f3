"""A candidate whose tokens are sampled from a decoder's logits."""

import time
from collections.abc import Sequence

import attrs

from infermux.contract.protocols import Floats, Tokenizer
from infermux.engine.generation.drafts import Drafter, Pace
from infermux.engine.generation.loop import Plan, Report, Writer
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.queries import Query, Slot
from infermux.sampling.logprobs import token_logprob
from infermux.sampling.sampler import Sampler
from infermux.text.constraint import Constraint
from infermux.text.detokenizer import Detokenizer
from infermux.text.encoding import decoder_with, encode_after

# A step leaves the CPU's caches cold, so a run of tokens becomes text several times as fast as each alone.
_MOST_UNSPELT = 32


@attrs.frozen
class Speculation:
    drafter: Drafter
    pace: Pace


class TokenWriter(Writer):
    """The first computes the prompt in the session's own slot, and the others fork from there."""

    def __init__(
        self,
        plan: Plan,
        index: int,
        caches: Caches,
        prompt: Query,
        constraint: Constraint | None,
        speculation: Speculation | None,
    ) -> None:
        super().__init__(plan, index)
        history = plan.history
        self._caches = caches
        self._query = prompt
        self._constraint = constraint
        self._speculation = speculation
        self._drafts: Sequence[int] = ()
        self._asked_at = 0.0
        self._unspelt: list[int] = []
        self._end_ids = () if plan.request.ignore_eos else history.tokenizer.eos_ids
        self._is_first = index == 0
        self._slot = prompt.slot if self._is_first else Slot(adapter=prompt.slot.adapter)
        self._ids, self._keys = list(history.ids), list(prompt.ids)
        self._tokenizer: Tokenizer = history.tokenizer
        decode = decoder_with(self._tokenizer, plan.format.markers, is_exact=constraint is not None)
        self._detokenizer = Detokenizer(decode, history.text_context)
        self._sampler = Sampler(
            plan.request,
            seed=plan.seed,
            candidate=index,
            draws=plan.draws,
            history=history.ids,
            reply=history.open_reply,
        )

    def ask(self) -> list[Query]:
        if not self.count:
            return [self._query] if self._is_first else []
        if self._speculation:
            self._asked_at = time.perf_counter()
            self._drafts = self._propose(self._speculation)
        keys = [*self._keys, *self._drafts] if self._drafts else self._keys
        self._query = Query(
            self._slot, keys, rows=len(self._drafts) + 1, is_transient=self._plan.request.num_responses == 1
        )
        return [self._query]

    def step(self, report: Report) -> float:
        query = self._query
        assert query.logits is not None
        if not self.count:
            report.reused = query.reused or 0
            if not self._is_first:
                self._caches.fork(query.slot, self._slot)
        if self._speculation and self.count:
            self._check_drafts(query.logits, self._speculation.pace, report)
        else:
            self._write(query.logits[0], report)
        return query.runtime_seconds if query.slot is self._slot else 0.0

    def hand_over(self, report: Report) -> None:
        self._spell(report)
        super().hand_over(report)

    def close(self) -> None:
        if self._speculation:
            self._speculation.drafter.close()
        if not self._is_first:
            self._caches.release(self._slot)

    def _propose(self, speculation: Speculation) -> Sequence[int]:
        most = min(
            speculation.pace.length,
            self._plan.max_new_tokens - self.count - 1,
            self._caches.room_in_context(len(self._ids)),
        )
        return speculation.drafter.propose(self._ids, self._sampler, most) if most else ()

    def _check_drafts(self, logits: Floats, pace: Pace, report: Report) -> None:
        drafted, accepted = len(self._drafts), 0
        for row, draft in zip(logits, [*self._drafts, None], strict=True):
            is_right = self._write(row, report) == draft
            accepted += is_right
            if self.finished or not is_right:
                break
        report.drafted += drafted
        report.accepted += accepted
        if accepted < drafted:
            self._caches.truncate(self._slot, len(self._keys) - 1)
        pace.record(drafted=drafted, accepted=accepted, seconds=time.perf_counter() - self._asked_at)

    def _write(self, logits: Floats, report: Report) -> int:
        request, constraint = self._plan.request, self._constraint
        token = self._sampler.sample(logits, constraint.allowed() if constraint else None)
        self._ids.append(token)
        self._keys.append(token)
        if request.logprobs is not None:
            self._held_logprobs.append(token_logprob(logits, token, request.logprobs))
        if constraint:
            constraint.advance(token)

        self.count += 1
        self._unspelt.append(token)
        is_end = token in self._end_ids or bool(constraint and constraint.is_over)
        may_end = is_end or request.stop or self.count == self._plan.max_new_tokens
        if may_end or len(self._unspelt) == _MOST_UNSPELT:
            self._spell(report, is_end=is_end)
        return token

    def _spell(self, report: Report, *, is_end: bool = False) -> None:
        """Turn the waiting tokens into text. If `is_end`, the last of them ends the reply."""
        started, detokenizer = time.perf_counter(), self._detokenizer
        tokens, self._unspelt = self._unspelt, []
        for number, token in enumerate(tokens, 1):
            ends = is_end and number == len(tokens)
            text = detokenizer.flush() if token in self._end_ids else detokenizer.push(token)
            self._append(token, text, settled=ends or detokenizer.settled, is_end=ends)
        report.detokenization += (time.perf_counter() - started) * 1000

    def _encode(self, remainder: str, hidden: int) -> list[int]:
        return encode_after(self._tokenizer, self._ids[-hidden - 1], remainder, special=False)
