"""A backend and the `reference` one on the same checkpoint, fed the same steps."""

import functools
from pathlib import Path

import attrs
import numpy as np

from infermux import Feature
from infermux.contract.files import read_json
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry
from infermux.models.rope import long_context_after
from infermux.plugin import CacheFullError, CacheSpec, Embeddings, Step
from infermux_conformance import every_operation
from infermux_conformance.adapters import write_adapter
from infermux_conformance.families import SHORT_CONTEXT, SLIDING_WINDOW
from infermux_conformance.probes import Driver

RANKS = (2, 4)
_TOLERANCE = 0.001
_KL_LIMITS = {"float16": 0.004, "bfloat16": 0.04, "int8": 0.08, "int4": 1.0}


@functools.cache
def registry():
    """The installed plugins, and the suite's own family."""
    return Registry.installed(conformance=lambda: every_operation)


def load(model, config=None, **settings):
    return load_engine(read_config(config, {"model": model, **settings}), registry())


class Variant:
    """`engine` holds `checkpoint`. Closing this closes it."""

    def __init__(self, engine, checkpoint: Path):
        self.engine, self._checkpoint = engine, checkpoint
        self._oracle = load(
            checkpoint, backend="reference", device="cpu", weights="float32", supported_lora_ranks=RANKS
        )
        self._driver, self._expected = Driver(engine), Driver(self._oracle)
        self.info, self.most_tokens = self._driver.info, engine.info.max_num_tokens
        self.short_context = long_context_after(read_json(checkpoint / "config.json")) or 2**31
        self._open = []

    def adapter(self, **options):
        folder = write_adapter(self._checkpoint.parent / "adapter", self._checkpoint, **options)
        return self._oracle._adapters.read(folder)

    def sequence(self, **spec):
        spec = CacheSpec(max_tokens=self.most_tokens, **spec)
        sequence = _Sequence(spec, self._driver.call(lambda: self._driver.decoder.new_cache(spec)))
        self._open.append(sequence)
        return sequence

    def fork(self, sequence):
        cache = self._driver.call(sequence.cache.fork)
        self._open.append(attrs.evolve(sequence, cache=cache, rows=dict(sequence.rows)))
        return self._open[-1]

    def truncate(self, sequence, length):
        kept = self._driver.call(lambda: sequence.cache.truncate(length))
        sequence.ids = sequence.ids[:kept]
        sequence.rows = {position: row for position, row in sequence.rows.items() if position < kept}

    def grow(self, what, *counts):
        """Each `(sequence, count)` takes that many new tokens, or those that fit, together where the
        decoder batches."""
        counts = [(s, min(count, self.most_tokens - len(s.ids))) for s, count in counts]
        steps = [(sequence, count) for sequence, count in counts if count]
        width = self.info.max_sequences if Feature.BATCH in self.info.features else 1
        while steps:
            taking = [(sequence, min(count, self._most(sequence))) for sequence, count in steps[:width]]
            self._forward(what, taking)
            left = [(s, count - taken) for (s, count), (_, taken) in zip(steps, taking, strict=False)]
            steps = [step for step in left if step[1]] + steps[width:]

    def end_sequences(self):
        while self._open:
            self._driver.call(self._open.pop().cache.close)

    def close(self):
        self.end_sequences()
        self.engine.close()
        self._oracle.close()

    def _most(self, sequence):
        return 1 if self.info.prefill_from_zero and sequence.ids else self.info.max_step_tokens or 2**31

    def _forward(self, what, counts):
        steps, several = [], Feature.MULTI_ROW_LOGITS in self.info.features
        for sequence, count in counts:
            start = len(sequence.ids)
            rng = np.random.default_rng([start, self._open.index(sequence)])
            sequence.ids += tuple(rng.integers(65, 90, count).tolist())
            steps.append(sequence.step(sequence.cache, start, min(count, 4) if several else 1))
        for (sequence, count), logits in zip(counts, _run(self._driver, steps), strict=True):
            cache = self._expected.call(lambda spec=sequence.spec: self._expected.decoder.new_cache(spec))
            (expected,) = _run(self._expected, [sequence.step(cache, 0, len(logits))])
            where = f"{what}, with {count} new tokens of {len(sequence.ids)}"
            if (weights := self.info.weights) == "float32":
                error = np.abs(logits - expected).max()
                assert error < _TOLERANCE, f"{where}: log-probabilities are off by {error:.3g}"
            else:
                divergence = (np.exp(expected) * (expected - logits)).sum(axis=-1).mean()
                assert divergence < _KL_LIMITS[weights], f"{where}: KL is {divergence:.3g} in {weights}"


@attrs.define(eq=False)
class _Sequence:
    spec: CacheSpec
    cache: object
    ids: tuple[int, ...] = ()
    #: The embeddings that replace tokens', by position. Set them before those tokens come.
    rows: dict = attrs.Factory(dict)

    def step(self, cache, start, logit_rows):
        positions = [position for position in sorted(self.rows) if start <= position < len(self.ids)]
        rows = np.array([self.rows[position] for position in positions], np.float32)
        embeddings = Embeddings(positions=[p - start for p in positions], rows=rows) if positions else None
        return Step(cache=cache, tokens=list(self.ids[start:]), logit_rows=logit_rows, embeddings=embeddings)


def _run(driver, steps):
    results = driver.call(lambda: [np.array(logits) for logits in driver.decoder.forward(steps)])
    assert [len(logits) for logits in results] == [step.logit_rows for step in steps]
    return [logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True) for logits in results]


def check_positions(variant, **spec):
    """Prefill, chunks and decoding, across both of the families' windows."""
    for counts in (
        (3, *[1] * (SLIDING_WINDOW + 2)),
        (SLIDING_WINDOW + 5, 2, 16, *[1] * 4, 7),
        (70, 1, 40, 1),
    ):
        sequence = variant.sequence(**spec)
        for count in counts:
            if spec.get("long_context") or len(sequence.ids) + count <= variant.short_context:
                variant.grow("a new cache", (sequence, count))
        variant.end_sequences()


def check_forks_and_rewinds(variant, **spec):
    sequence, room = variant.sequence(**spec), min(SHORT_CONTEXT, variant.most_tokens)
    variant.grow("before the fork", (sequence, room - 7))
    if Feature.FORK in variant.info.features:
        fork = variant.fork(sequence)
        for count in (1, 3):
            variant.grow("a fork and its parent", (fork, count), (sequence, 1))
    if Feature.REWIND in variant.info.features:
        for length in (room - 9, min(room - 9, SLIDING_WINDOW + 2)):
            variant.truncate(sequence, length)
            for count in (1, 2):
                variant.grow(f"truncated to {length}", (sequence, count))
    variant.end_sequences()


def check_together(variant, *specs):
    """Caches of different kinds, in one batch if there are batches."""
    try:
        sequences = [variant.sequence(**spec) for spec in specs]
        for counts in ((5, 14, 36), (1, 1, 1), (1, 0, 1), (0, 3, 1), (1, 1, 1)):
            variant.grow("unlike caches together", *zip(sequences, counts, strict=False))
    except CacheFullError:
        assert variant.info.prefill_from_zero, "only an NPU may hold a single sequence"
    variant.end_sequences()


def check_long_context(variant):
    check_positions(variant, long_context=True)
    check_forks_and_rewinds(variant, long_context=True)
    check_together(variant, {"long_context": True}, {}, {"long_context": True})
    check_together(variant, {}, {"long_context": True})


def check_adapters(variant):
    assert Feature.LORA in variant.info.features, "it took supported_lora_ranks but does not declare lora"
    full = {"adapter": variant.adapter()}
    partial = {"adapter": variant.adapter(seed=1, r=2, target_modules=["v_proj", "down_proj"])}
    check_positions(variant, **full)
    check_forks_and_rewinds(variant, **partial)
    check_together(variant, full, {}, partial)
    check_together(variant, partial, partial, full)


def check_embeddings(variant):
    assert Feature.INPUT_EMBEDDINGS in variant.info.features, "it does not declare input_embeddings"
    rng = np.random.default_rng(0)
    sequence = variant.sequence()
    sequence.rows = {
        position: rng.normal(0, 1, 64) for position in (0, 2, 3, 4, 8, 9, 10, 12, 13, 14, 15, 20)
    }
    for count in (7, 1, 1, 3, 4, 1):
        variant.grow("replaced rows", (sequence, count))
    if Feature.BATCH in variant.info.features:
        other = variant.sequence()
        other.rows = {position: rng.normal(0, 1, 64) for position in (1, 5)}
        for counts in ((3, 3), (2, 1), (1, 1)):
            variant.grow("replaced rows in a batch", *zip((other, sequence), counts, strict=True))
    variant.end_sequences()
