"""A candidate whose tokens are sampled from a decoder's logits."""

import time

from infermux.contract.protocols import Tokenizer
from infermux.engine.caches import Caches, Query, Slot
from infermux.engine.generation import Plan, Report, Writer
from infermux.sampling.logprobs import token_logprob
from infermux.sampling.sampler import Sampler
from infermux.text.detokenizer import Detokenizer
from infermux.text.encoding import encode_after


def token_writers(plan: Plan, caches: Caches, slot: Slot) -> list[Writer]:
    """The first computes the prompt in the session's own `slot`, and the others fork from there."""
    prompt = Query(slot, plan.history.ids)
    return [_TokenWriter(plan, index, caches, prompt) for index in range(plan.request.num_responses)]


class _TokenWriter(Writer):
    def __init__(self, plan: Plan, index: int, caches: Caches, prompt: Query) -> None:
        super().__init__(plan, index)
        history = plan.history
        self._caches = caches
        self._query = prompt
        self._is_first = index == 0
        self._slot = prompt.slot if self._is_first else Slot()
        self._ids = list(history.ids)
        self._tokenizer: Tokenizer = history.tokenizer
        self._detokenizer = Detokenizer(self._tokenizer.decode, history.text_context)
        self._sampler = Sampler(
            plan.request,
            seed=plan.seed,
            candidate=index,
            draws=plan.draws,
            history=history.ids,
            reply=history.open_reply,
        )

    def ask(self) -> list[Query]:
        if self.count:
            self._query = Query(self._slot, self._ids)
        return [self._query] if self.count or self._is_first else []

    def step(self, report: Report) -> float:
        request, query = self._plan.request, self._query
        if not self.count:
            report.reused = query.reused or 0
            if not self._is_first:
                self._caches.fork(query.slot, self._slot)
        assert query.logits is not None
        token = self._sampler.sample(query.logits[-1])
        self._ids.append(token)
        if request.logprobs is not None:
            self._held_logprobs.append(token_logprob(query.logits[-1], token, request.logprobs))

        started = time.perf_counter()
        is_end = token in self._tokenizer.eos_ids and not request.ignore_eos
        text = self._detokenizer.flush() if is_end else self._detokenizer.push(token)
        self._append(token, text, settled=is_end or self._detokenizer.settled, is_end=is_end)
        report.detokenization += (time.perf_counter() - started) * 1000
        return query.runtime_seconds if query.slot is self._slot else 0.0

    def close(self) -> None:
        if not self._is_first:
            self._caches.release(self._slot)

    def _encode(self, remainder: str, hidden: int) -> list[int]:
        return encode_after(self._tokenizer, self._ids[-hidden - 1], remainder, special=False)
