"""Runs a model on a sample text while it is being converted, to see what each matrix multiplies."""

from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from infermux.contract.model.graph import Value
from infermux.contract.protocols import Floats

# The text mixes prose, code, a chat, sums and a few languages. A small vocabulary makes more tokens of it.
SAMPLE_TOKENS, BRIEF_TOKENS = 768, 96

#: Gives a value from its inputs.
Compute = Callable[[Value, list[Floats]], Floats]


def sample_tokens(tokenizer: Path, first_token: object, vocab_size: int, count: int) -> list[int]:
    """Prompts start with the model's `first_token`, if it has one, and its activations are unlike others'."""
    text = files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
    tokens = Tokenizer.from_file(str(tokenizer)).encode(text).ids
    if isinstance(first_token, int) and tokens[:1] != [first_token]:
        tokens.insert(0, first_token)
    return [token for token in tokens if 0 <= token < vocab_size][:count]


class SampleRun:
    """It goes only as far as it is asked to, and keeps only the values that later ones read."""

    def __init__(self, order: Sequence[Value], start: Callable[[], Compute]) -> None:
        self._order, self._start = order, start
        self._numbers = {value: number for number, value in enumerate(order)}
        self._steps: Iterator[list[Floats]] = iter(())
        self._reached = len(order)

    def input_of(self, value: Value) -> Floats:
        if self._numbers[value] < self._reached:
            self._steps, self._reached = self._run(), -1
        while self._reached < self._numbers[value]:
            self._inputs, self._reached = next(self._steps), self._reached + 1
        # One overflow would otherwise spoil every weight that is rounded with this sample.
        return np.nan_to_num(self._inputs[0], nan=0, posinf=0, neginf=0)

    def _run(self) -> Iterator[list[Floats]]:
        last_readers = {source: value for value in self._order for source in value.inputs}
        compute, results = self._start(), dict[Value, Floats]()
        for value in self._order:
            yield (inputs := [results[source] for source in value.inputs])
            results[value] = compute(value, inputs)
            for source in {source for source in value.inputs if last_readers[source] is value}:
                del results[source]
