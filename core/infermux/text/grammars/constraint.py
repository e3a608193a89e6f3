"""Says which tokens a grammar allows next."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ConfigError
from infermux.contract.protocols import Floats
from infermux.text.grammars.trial import in_plain_words

if TYPE_CHECKING:
    import llguidance

#: The CPU time that the grammar may take for one token, while every other reply waits.
MAX_STEP_SECONDS = 0.5


class Constraint:
    """One candidate's place in a grammar.

    A later matcher allows more than an earlier one, and takes over only when the model's own best token needs
    it. So a model that is made to call a tool makes a second call only if it means to.
    """

    def __init__(self, matchers: Sequence[llguidance.LLMatcher], width: int, end_ids: Sequence[int]) -> None:
        self._has_widened = False
        self._matchers = [matcher.deep_copy() for matcher in matchers]
        self._width = width
        self._end_ids = list(end_ids)

    @property
    def is_over(self) -> bool:
        """Whether the grammar is complete, and the model has no end token with which to say so."""
        matcher = self._matchers[0]
        return not self._end_ids and matcher.is_stopped() and not matcher.is_error()

    def copy(self) -> Constraint:
        return Constraint(self._matchers, self._width, self._end_ids)

    def after(self, reply: Sequence[int]) -> Constraint:
        """The place after `reply`, or this one if that does not fit."""
        fitting = [one for one in self.copy()._matchers if reply and one.consume_tokens(list(reply))]
        return Constraint(fitting, self._width, self._end_ids) if fitting else self

    def allowed(self, logits: Floats) -> NDArray[np.bool_]:
        bits = self._mask()
        if len(self._matchers) > 1:
            best = int(logits.argmax())
            if not bits[best] and self._matchers[1].validate_tokens([best]):
                del self._matchers[0]
                self._has_widened = True
                return self._mask()
        elif self._has_widened and bits[self._end_ids].any() and not bits[logits.argmax()]:
            bits[:] = False  # The calls are whole, and the model means to write something else.
            bits[self._end_ids] = True
        return bits

    def takes(self, token: int) -> bool:
        """It may take a token that `allowed` leaves out, where that knows a better spelling of the text."""
        return bool(self._matchers[0].validate_tokens([token]))

    def advance(self, token: int) -> None:
        if token not in self._end_ids:
            for matcher in self._matchers:
                matcher.consume_token(token)

    def _mask(self) -> NDArray[np.bool_]:
        matcher, started = self._matchers[0], time.thread_time()
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise ConfigError(f"The reply's constraint cannot go on: {in_plain_words(matcher.get_error())}.")
        if time.thread_time() - started > MAX_STEP_SECONDS:
            raise ConfigError(
                f"The reply's constraint took over {MAX_STEP_SECONDS} seconds for one token. Make it simpler."
            )
        bits = np.unpackbits(mask, bitorder="little").view(np.bool_)
        bits[self._end_ids] = bits[self._width]
        return bits[: self._width]
