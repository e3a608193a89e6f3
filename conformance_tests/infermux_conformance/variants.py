"""A backend and the `reference` one on the same checkpoint, fed the same tokens."""

import bisect
import functools
import itertools
from pathlib import Path

import attrs
import numpy as np

from infermux import Feature
from infermux.contract.files import read_json
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry
from infermux.models.rope import long_context_after
from infermux.plugin import CacheSpec
from infermux_conformance import every_operation
from infermux_conformance.adapters import write_adapter
from infermux_conformance.runner import Runner, Sequence

RANKS = (2, 4)
# For the mean over the latest rows, since rounding moves a single row by chance.
_KL_LIMITS = {"float32": 0.002, "float16": 0.002, "bfloat16": 0.02, "int8": 0.04, "int4": 0.6}
_KL_ROWS = 16
# Random recurrent layers magnify rounding about this much.
_RECURRENT_KL_FACTOR = 4
# Up to this length the reference starts afresh for each check, so that its own forks and rewinds are checked.
_FRESH_TOKENS = 48
_REFERENCE_STEP = 256
# The ids of b to z, which start no script.
_LETTERS = (65, 90)


@functools.cache
def registry():
    """The installed plugins, and the suite's own family."""
    return Registry.installed(conformance=lambda: every_operation)


def load(model, config=None, **settings):
    return load_engine(read_config(config, {"model": model, **settings}), registry())


class Variant:
    """`engine` holds `checkpoint`. Closing this closes it."""

    def __init__(self, engine, checkpoint: Path, *, tolerance=0.001):
        """`tolerance` is in log-probability, and holds for float32. Otherwise KL is the measure."""
        self.engine, self._checkpoint, self._tolerance = engine, checkpoint, tolerance
        ranks = RANKS if Feature.LORA in engine.info.features else ()
        self._oracle = load(
            checkpoint,
            backend="reference",
            device="cpu",
            weights="float32",
            supported_lora_ranks=ranks,
            threads=1,
        )
        self.runner, self._reference = Runner(engine), Runner(self._oracle, _REFERENCE_STEP)
        self.info, self.most_tokens = self.runner.info, engine.info.max_num_tokens
        self.short_context = long_context_after(read_json(checkpoint / "config.json")) or 2**31
        #: New tokens come from this range of ids.
        self.id_range = _LETTERS
        rounds_keys = self.info.cache_type == "int8" and self.info.weights != "int4"
        self._precision = "int8" if rounds_keys else self.info.weights
        self._open, self._seeds, self._recent = [], itertools.count(), []

    def adapter(self, **options):
        folder = write_adapter(self._checkpoint.parent / "adapter", self._checkpoint, **options)
        return self._oracle._adapters.read(folder)

    def sequence(self, bookmarks=(), **spec):
        self._open.append(
            Sequence(CacheSpec(max_tokens=self.most_tokens, **spec), bookmarks=frozenset(bookmarks))
        )
        return self._open[-1]

    def fork(self, parent):
        child = attrs.evolve(parent, ids=list(parent.ids), rows=dict(parent.rows))
        self._open.append(child)
        for runner in (self.runner, self._reference):
            runner.fork(parent, child)
        return child

    def truncate(self, sequence, length):
        """What the decoder does not keep of that, the next step replays."""
        for runner in (self.runner, self._reference):
            runner.rewind(sequence, length)
        del sequence.ids[length:]
        sequence.rows = {position: row for position, row in sequence.rows.items() if position < length}

    def room(self, sequence):
        """How many more tokens it may take."""
        most = self.most_tokens if sequence.spec.long_context else min(self.most_tokens, self.short_context)
        return most - len(sequence.ids)

    def grow(self, what, *counts, rows=4, only_if_refused=False):
        """Each `(sequence, count)` takes that many new tokens, or those that fit, together where the
        decoder batches. The logits of the last `rows` are checked."""
        counts = {sequence: min(count, self.room(sequence)) for sequence, count in counts}
        wanted = {s: min(count, rows, self.runner.most_rows) for s, count in counts.items() if count > 0}
        for sequence in wanted:
            rng = np.random.default_rng(next(self._seeds))
            sequence.ids += rng.integers(*self.id_range, counts[sequence]).tolist()
        refusals = self.runner.refusals
        results = self.runner.compute(wanted)
        if self.runner.refusals > refusals:
            what += ", tried again after CacheFullError"
        elif only_if_refused:
            return
        for sequence, logits in results.items():
            if logits is not None and (fault := self._fault(sequence, logits)):
                where = f"{what}, with {counts[sequence]} new tokens of {len(sequence.ids)}"
                raise AssertionError(f"{where}: {fault}. {self._in_a_new_cache(sequence)}")

    def grow_to(self, what, sequence, length, **options):
        self.grow(what, (sequence, length - len(sequence.ids)), **options)

    def end(self, sequence):
        self._open.remove(sequence)
        for runner in (self.runner, self._reference):
            runner.drop(sequence)

    def end_sequences(self):
        while self._open:
            self.end(self._open[-1])

    def start_over(self):
        """So that a check gets the same tokens, whichever ran before it."""
        self.end_sequences()
        self._seeds, self._recent = itertools.count(), []

    def close(self):
        self.end_sequences()
        self.engine.close()
        self._oracle.close()

    def _fault(self, sequence, logits):
        if len(sequence.ids) <= _FRESH_TOKENS:
            self._reference.drop(sequence)
        expected = _log_softmax(self._reference.compute({sequence: len(logits)})[sequence])
        actual, first = _log_softmax(logits), len(sequence.ids) - len(logits)
        if self._tolerance and self._precision == "float32":
            errors = np.abs(actual - expected).max(axis=-1)
            row = np.argmin(errors < self._tolerance)
            is_right, measure = (
                errors[row] < self._tolerance,
                f"log-probabilities are off by {errors[row]:.3g}",
            )
        else:
            divergences = (np.exp(expected) * (expected - actual)).sum(axis=-1)
            self._recent = [*self._recent[-max(1, _KL_ROWS - len(logits)) :], *divergences]
            row = np.argmax(divergences)
            limit = _KL_LIMITS[self._precision] * (_RECURRENT_KL_FACTOR if self.info.state_bytes else 1)
            is_right = sum(self._recent) / max(len(self._recent), _KL_ROWS) < limit
            measure = f"KL is {divergences[row]:.3g} in {self._precision}"
        return None if is_right else f"at position {first + row}, {measure}"

    def _in_a_new_cache(self, sequence):
        """Tells a fault of the model's arithmetic, and where it starts, from one in handling caches."""

        def is_wrong_at(position):
            self.start_over()
            self._open.append(start := attrs.evolve(sequence, ids=sequence.ids[: position + 1]))
            return bool(self._fault(start, self.runner.compute({start: 1})[start]))

        last = len(sequence.ids) - 1
        if not is_wrong_at(last):
            return "A new cache that is given the same tokens at once shows no such fault."
        first = bisect.bisect_left(range(last), True, key=is_wrong_at)
        return f"In a new cache, the first wrong position is {first}."


def _log_softmax(logits):
    with np.errstate(invalid="ignore"):  # Logits that are not finite are reported as wrong.
        shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
