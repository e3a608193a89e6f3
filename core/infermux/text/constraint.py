"""Says which tokens a grammar allows next."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ConfigError, InferenceError, reraised_as
from infermux.contract.protocols import Tokenizer
from infermux.text.encoding import encode_after

if TYPE_CHECKING:
    import llguidance

ENGINE = "llguidance"
_GRAMMARS_KEPT = 32


class Constraint:
    """One candidate's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, width: int, end_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._width = width
        self._end_ids = list(end_ids)

    @property
    def is_over(self) -> bool:
        """Whether the grammar is complete, and the model has no end token with which to say so."""
        return not self._end_ids and self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._width, self._end_ids)

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InferenceError(f"The reply's constraint cannot go on: {_first_line(self._matcher)}")
        bits = np.unpackbits(mask, bitorder="little").view(np.bool_)
        bits[self._end_ids] = bits[self._width]
        return bits[: self._width]

    def advance(self, token: int) -> None:
        if token not in self._end_ids:
            self._matcher.consume_token(token)


class GrammarCompiler:
    """An engine's grammars. It is set up on first use, and runs on the worker."""

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        self._width = width
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._matchers: dict[str, llguidance.LLMatcher] = {}  # Least recently used first.
        #: Milliseconds.
        self.init_time = 0.0

    def start(self, grammar: str, reply: Sequence[int]) -> tuple[Constraint, float]:
        """Inside the unfinished `reply` if that fits, and the milliseconds that compiling took."""
        vocabulary = self._vocabulary or self._set_up()
        started = time.perf_counter()
        compiled = self._matchers.pop(grammar, None) or _compile(vocabulary, grammar)
        self._matchers[grammar] = compiled
        if len(self._matchers) > _GRAMMARS_KEPT:
            del self._matchers[next(iter(self._matchers))]
        matcher = compiled.deep_copy()
        if reply and not matcher.consume_tokens(list(reply)):
            matcher = compiled.deep_copy()
        end_ids = [token for token in self._tokenizer.eos_ids if token < self._width]
        return Constraint(matcher, self._width, end_ids), (time.perf_counter() - started) * 1000

    def _set_up(self) -> llguidance.LLTokenizer:
        started = time.perf_counter()
        import llguidance  # It is slow to import, and most replies have no grammar.

        with reraised_as(InferenceError, f"{ENGINE} cannot read this model's tokenizer"):
            wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._width))
            self._vocabulary = llguidance.LLTokenizer(wrapper)
        self.init_time = (time.perf_counter() - started) * 1000
        return self._vocabulary


class _Vocabulary:
    """A tokenizer as llguidance reads one. One more id stands for all the model's end tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = width
        self.tokens = [b"<none>"] * (width + 1)
        self.special_token_ids = [*range(min(tokenizer.vocab_size, width), width + 1)]
        for token in range(min(tokenizer.vocab_size, width)):
            self.tokens[token] = tokenizer.token_bytes(token) or b"<none>"
            if token in tokenizer.eos_ids or not tokenizer.decode([token, token]):
                self.special_token_ids.append(token)

    def __call__(self, text: bytes | str) -> list[int]:
        """How the model would spell what a grammar forces."""
        text = text if isinstance(text, str) else text.decode()
        ids = encode_after(self._tokenizer, 0, text, special=False)
        if b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return [self._single_bytes[bytes([byte])] for byte in text.encode()]  # The tokenizer normalised it.

    @functools.cached_property
    def _single_bytes(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}


def _compile(vocabulary: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    import llguidance

    refusal = "The reply's constraint cannot be enforced"
    with reraised_as(ConfigError, refusal):
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise ConfigError(f"{refusal}: {_first_line(matcher)}")
    return matcher


def _first_line(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:500]
