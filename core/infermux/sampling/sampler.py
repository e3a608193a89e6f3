"""Draws one candidate's tokens: bias and penalties, temperature, filters, then Gumbel-max."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ConfigError
from infermux.contract.protocols import Floats
from infermux.contract.settings import SamplingOptions
from infermux.sampling.filters import survivors
from infermux.sampling.logprobs import require_number
from infermux.sampling.noise import gumbel


class Sampler:
    def __init__(
        self,
        options: SamplingOptions,
        *,
        seed: int,
        candidate: int = 0,
        draws: int = 0,
        history: Sequence[int] = (),
        reply: Sequence[int] = (),
    ) -> None:
        """`draws` were made earlier under this seed; `reply` is the part of `history` being continued."""
        self._options = options
        self._key = (seed, candidate)
        self._draws = draws
        self._seen = set(history)
        self._reply_counts = Counter(reply)
        self._repeats = options.repetition_penalty not in (None, 1.0)
        self._counts = bool(options.presence_penalty or options.frequency_penalty)

    def copy(self) -> Self:
        """One that will draw what this one would."""
        other = copy.copy(self)
        other._seen, other._reply_counts = self._seen.copy(), self._reply_counts.copy()
        return other

    def sample(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        token = int(logits.argmax())
        require_number(logits.item(token))
        if self._options.logit_bias or self._repeats or self._counts or allowed is not None:
            logits = self._adjusted(logits if allowed is None else np.where(allowed, logits, -np.inf))
            token = int(logits.argmax())
            if not math.isfinite(logits.item(token)):
                raise ConfigError(
                    "The constraint, logit_bias and the other rules leave no token that may come next."
                )
        if temperature := self._options.temperature:
            token = self._draw(logits, token, temperature)
        return self.take(token)

    def take(self, token: int) -> int:
        """Count `token` as drawn."""
        self._draws += 1
        if self._repeats or self._counts:
            self._seen.add(token)
            self._reply_counts[token] += 1
        return token

    @np.errstate(over="ignore", under="ignore")  # Extreme options reach -inf, which only rules a token out.
    def _draw(self, logits: Floats, best: int, temperature: float) -> int:
        scores = logits - logits[best]
        scores *= min(max(1 / temperature, 1e-30), 1e30)
        ids = survivors(scores, self._options)
        if len(ids) == 1:
            return best
        return int(ids[(scores[ids] + gumbel(*self._key, self._draws, ids)).argmax()])

    @np.errstate(over="ignore", invalid="ignore")
    def _adjusted(self, logits: Floats) -> Floats:
        options = self._options
        logits = logits.copy()
        if options.logit_bias:
            logits[list(options.logit_bias)] += list(options.logit_bias.values())
        if self._repeats and (penalty := options.repetition_penalty):
            ids = np.fromiter(self._seen, np.intp)
            logits[ids] *= np.where(logits[ids] > 0, 1 / penalty, penalty)
        if self._counts:
            ids = np.fromiter(self._reply_counts, np.intp)
            counts = np.fromiter(self._reply_counts.values(), np.float32)
            logits[ids] -= (options.presence_penalty or 0) + (options.frequency_penalty or 0) * counts
        return logits
