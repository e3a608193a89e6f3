"""A candidate whose tokens are sampled from a decoder's logits."""

import time

from infermux.contract.protocols import Floats, Tokenizer
from infermux.engine.generation.feed import Feed
from infermux.engine.generation.loop import Plan, Report, Writer
from infermux.engine.worker.jobs import Wanted
from infermux.sampling.logprobs import token_logprob
from infermux.sampling.processors import processed
from infermux.sampling.rules import RuleKeeper
from infermux.sampling.sampler import Sampler
from infermux.text.detokenizer import Detokenizer
from infermux.text.encoding import controls_in, decoder_with, encode_after
from infermux.text.grammars.constraint import Constraint
from infermux.text.thinking import ThinkingBudget

# A step leaves the CPU's caches cold, so a run of tokens becomes text several times as fast as each alone.
_MOST_UNSPELT = 32


class TokenWriter(Writer):
    def __init__(self, plan: Plan, index: int, feed: Feed, constraint: Constraint | None) -> None:
        super().__init__(plan, index)
        history = plan.history
        self._feed = feed
        self._constraint = constraint
        self._unspelt: list[int] = []
        self._end_ids = () if plan.request.ignore_eos else history.tokenizer.eos_ids
        self._ids = list(history.ids)
        self._tokenizer: Tokenizer = history.tokenizer
        stops = controls_in(self._tokenizer, "\n".join(plan.request.stop)) if plan.request.stop else {}
        decode = decoder_with(
            self._tokenizer, {**plan.markup.controls, **stops}, is_exact=constraint is not None
        )
        self._detokenizer = Detokenizer(decode, history.text_context)
        self._sampler = Sampler(
            plan.request,
            seed=plan.seed,
            candidate=index,
            draws=plan.draws,
            history=history.ids,
            reply=history.open_reply,
        )
        self._processors = [*plan.processors]
        start, end = history.length - len(history.open_reply), history.length + plan.max_new_tokens
        if not (rules := RuleKeeper(plan.rules, self._tokenizer.eos_ids, start, end)).is_idle:
            self._processors.insert(0, rules)
        self._budget = None
        if (most := plan.request.max_thinking_tokens) is not None and (
            thoughts := plan.markup.format.thoughts
        ):
            left = most - len(history.open_reply)
            self._budget = ThinkingBudget(left, thoughts[1], self._tokenizer, self._buffer)

    def ask(self) -> Wanted:
        return self._feed.ask(self._sampler, self._plan.max_new_tokens - self.count)

    def step(self, report: Report) -> float:
        feed, row = self._feed, 0
        if (logits := feed.answer(report)) is None:
            return 0.0
        while feed.append(self._write(logits[row], report)) and not self.finished:
            row += 1
        return feed.end_step(report)

    def hand_over(self, report: Report) -> None:
        self._spell(report)
        super().hand_over(report)

    def close(self) -> None:
        self._feed.close()

    def _write(self, logits: Floats, report: Report) -> int:
        request, constraint = self._plan.request, self._constraint
        token = self._choose(logits)
        self._ids.append(token)
        if request.logprobs is not None:
            self._held_logprobs.append(token_logprob(logits, token, request.logprobs))
        if constraint:
            constraint.advance(token)

        self.count += 1
        self._unspelt.append(token)
        is_end = token in self._end_ids or bool(constraint and constraint.is_over)
        may_end = is_end or request.stop or self._budget or self.count == self._plan.max_new_tokens
        if may_end or len(self._unspelt) == _MOST_UNSPELT:
            self._spell(report, is_end=is_end)
        return token

    def _choose(self, logits: Floats) -> int:
        if self._processors:
            logits = processed(self._processors, self._ids, logits)
        allowed = self._constraint.allowed(logits) if self._constraint else None
        if self._budget:
            forced = self._budget.next_token(self._ids[-1], is_settled=self._detokenizer.settled)
            if forced is not None and (not self._constraint or self._constraint.takes(forced)):
                return self._sampler.take(forced)
        return self._sampler.sample(logits, allowed)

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
