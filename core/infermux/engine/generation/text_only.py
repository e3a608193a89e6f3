"""A candidate of a runtime that hides its tokens."""

import time
from collections.abc import Callable, Generator, Iterator

import attrs

from infermux.contract.backend import Prompt
from infermux.contract.errors import InferenceError, reraised_as
from infermux.engine.generation.loop import Plan, Report, Writer
from infermux.engine.history.text import TextHistory

# An odd step, so that a seed's candidates and later replies all differ.
_SEED_STRIDE = 0x9E3779B1
_MOST_RESPONSES = 128


class TextWriter(Writer):
    def __init__(self, plan: Plan, index: int, stream_text: Callable[[Prompt], Iterator[str]]) -> None:
        super().__init__(plan, index)
        assert isinstance(plan.history, TextHistory)
        offset = plan.draws * _MOST_RESPONSES + index
        seed = (plan.seed + offset * _SEED_STRIDE) % 2**32
        request = attrs.evolve(plan.request, seed=seed, max_new_tokens=plan.max_new_tokens)
        prompt = attrs.evolve(plan.history.prompt, request=request)

        def pieces() -> Generator[str, None, None]:
            with reraised_as(InferenceError, "The backend failed"):
                yield from stream_text(prompt)

        self._pieces = pieces()

    def step(self, report: Report) -> float:
        started = time.perf_counter()
        text = next(self._pieces, None)
        seconds = time.perf_counter() - started
        self.count += 1
        self._append(0, text or "", is_end=text is None)  # The end counts as a token, as on every backend.
        return seconds

    def close(self) -> None:
        self._pieces.close()
