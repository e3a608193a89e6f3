"""The rules of a model's `generation_config.json`, applied to logits as transformers applies them."""

import math
from collections.abc import Collection, Sequence

import attrs
import numpy as np

from infermux.contract.generation import GenerationRules
from infermux.contract.protocols import Floats


class RuleKeeper:
    """For one candidate. `start` is where the reply starts in the ids, and `end` where it must end."""

    def __init__(self, rules: GenerationRules, end_ids: Collection[int], start: int, end: int) -> None:
        self._rules = rules
        self._end_ids = list(end_ids)
        self._start = start
        self._end = end
        # What has followed each run of `no_repeat_ngram_size - 1` tokens.
        self._followers: dict[tuple[int, ...], set[int]] = {}
        self._indexed = 0

    @property
    def is_idle(self) -> bool:
        return (
            attrs.evolve(self._rules, stop_strings=(), max_new_tokens=None, max_length=None)
            == GenerationRules()
        )

    def __call__(self, ids: Sequence[int], logits: Floats) -> Floats:
        rules, logits, count = self._rules, logits.copy(), len(ids) - self._start
        bad_words = [
            (word, -math.inf) for word in rules.bad_words_ids if [*word[1:]] or word[0] not in self._end_ids
        ]
        for (*before, last), bias in (*rules.sequence_bias, *bad_words):
            if last < len(logits) and list(ids[max(0, len(ids) - len(before)) :]) == before:
                logits[last] += bias
        banned = [
            *self._repeats(ids),
            *rules.suppress_tokens,
            *(() if count else rules.begin_suppress_tokens),
        ]
        if len(ids) < rules.min_length or count < rules.min_new_tokens:
            banned += self._end_ids
        forced = rules.forced_bos_token_id if len(ids) == 1 else ()
        if forced := (len(ids) + 1 == self._end and rules.forced_eos_token_id) or forced:
            logits[:] = -np.inf
            logits[[token for token in forced if token < len(logits)]] = 0
        else:
            logits[[token for token in banned if token < len(logits)]] = -np.inf
        if rules.exponential_decay_length_penalty:
            self._favour_the_end(logits, count, *rules.exponential_decay_length_penalty)
        return logits

    @np.errstate(over="ignore")
    def _favour_the_end(self, logits: Floats, count: int, after: int, factor: float) -> None:
        ends = [token for token in self._end_ids if token < len(logits) and math.isfinite(logits[token])]
        if count > after:
            logits[ends] += np.abs(logits[ends]) * min(np.float64(factor) ** (count - after) - 1, 1e30)

    def _repeats(self, ids: Sequence[int]) -> set[int]:
        size = self._rules.no_repeat_ngram_size
        if not size or len(ids) < size - 1:
            return set()
        for end in range(max(self._indexed, size - 1), len(ids)):
            self._followers.setdefault(tuple(ids[end - size + 1 : end]), set()).add(ids[end])
        self._indexed = len(ids)
        return self._followers.get(tuple(ids[len(ids) - size + 1 :]), set())
