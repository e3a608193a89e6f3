"""Calls a decoder as the toolkit may: within its declared limits, evicting and replaying where it must."""

import attrs
import numpy as np

from infermux import Feature
from infermux.plugin import CacheFullError, CacheSpec, Embeddings, Step
from infermux_conformance.probes import decoder_of

# A decoder that prefills only from position zero starts again rather than take more tokens one by one.
_MOST_SINGLE_STEPS = 16


@attrs.define(eq=False)
class Sequence:
    """The tokens that a cache should hold."""

    spec: CacheSpec
    ids: list[int] = attrs.Factory(list)
    #: The embeddings that replace tokens', by position. Set them before those tokens come.
    rows: dict = attrs.Factory(dict)
    #: The lengths at which a decoder with recurrent state or rings takes snapshots. Likewise.
    bookmarks: frozenset[int] = frozenset()


@attrs.define
class _Held:
    cache: object
    length: int = 0
    snapshots: dict = attrs.Factory(dict)


def require(is_right, message):
    """An `assert` that `python -O` keeps."""
    if not is_right:
        raise AssertionError(message)


class Runner:
    def __init__(self, engine, step_tokens=None):
        self.decoder, self.call = decoder_of(engine), engine._worker.call
        self.info = info = self.decoder.info
        #: How often the decoder has raised `CacheFullError`.
        self.refusals = 0
        self.step_tokens = step_tokens or info.max_step_tokens or 2**31
        self.most_steps = min(info.max_sequences, self.step_tokens) if Feature.BATCH in info.features else 1
        has_rows = Feature.MULTI_ROW_LOGITS in info.features and not info.prefill_from_zero
        self.most_rows = self.step_tokens if has_rows else 1
        self._takes_snapshots = Feature.REWIND in info.features and bool(info.state_bytes or info.ring_bytes)
        self._held = {}

    def compute(self, wanted):
        """Bring each sequence's cache up to date. `wanted` and the result map it to its trailing rows."""
        return self.call(lambda: self._compute(wanted))

    def fork(self, parent, child):
        self.call(lambda: self._fork(parent, child))

    def rewind(self, sequence, length):
        self.call(lambda: self._rewind(sequence, length))

    def drop(self, sequence):
        self.call(lambda: self._drop(sequence))

    def cache_of(self, sequence):
        return self._held[sequence].cache

    def _compute(self, wanted):
        results, most_steps = {}, self.most_steps
        while len(results) < len(wanted):
            plan = self._plan({s: rows for s, rows in wanted.items() if s not in results}, most_steps)
            try:
                steps = [self._step(sequence, *share) for sequence, share in plan.items()]
                outputs = self.decoder.forward(steps)
            except CacheFullError:
                if not self._evict_other_than(plan):
                    alone = f"a lone sequence of {len(next(iter(plan)).ids)} tokens"
                    require(
                        len(plan) > 1, f"it has no room for {alone}, though every other cache has been closed"
                    )
                    most_steps = len(plan) // 2
                continue
            require(len(outputs) == len(steps), f"{len(steps)} steps gave {len(outputs)} results")
            for sequence, step, logits in zip(plan, steps, outputs, strict=True):
                self._held[sequence].length += len(step.tokens)
                if step.logit_rows:
                    shape = (step.logit_rows, self.info.vocab_size)
                    require(logits.shape == shape, f"it gave logits of shape {logits.shape}, not {shape}")
                    results[sequence] = np.array(logits, np.float32)
                else:
                    require(len(logits) == 0, f"a step that wanted no logits got {len(logits)} rows")
                    if self._length(sequence) == len(sequence.ids):
                        results[sequence] = None
        return results

    def _plan(self, wanted, most_steps):
        """Each sequence's count of tokens, and of rows, in the next `forward`."""
        plan, room = {}, self.step_tokens
        for sequence, rows in list(wanted.items())[:most_steps]:
            held, length = self._length(sequence), len(sequence.ids)
            most = room
            if self.info.prefill_from_zero and min(length, self.step_tokens) - held > _MOST_SINGLE_STEPS:
                self._drop(sequence)
                held = 0
            elif self.info.prefill_from_zero and held:
                most = min(room, 1)
            elif self._takes_snapshots:
                most = min([room, *(at - held for at in sequence.bookmarks if held < at <= length - rows)])
            count = length - held if length - held <= most else min(most, length - held - rows)
            if count:
                plan[sequence] = count, rows if held + count == length else 0
                room -= count
        return plan

    def _step(self, sequence, count, logit_rows):
        if sequence not in self._held:
            self._held[sequence] = _Held(self.decoder.new_cache(sequence.spec))
        held = self._held[sequence]
        start = held.length
        if self._takes_snapshots and start and start in sequence.bookmarks and start not in held.snapshots:
            held.snapshots[start] = held.cache.snapshot()
        positions = [position for position in sorted(sequence.rows) if start <= position < start + count]
        rows = np.array([sequence.rows[position] for position in positions], np.float32)
        embeddings = Embeddings(positions=[p - start for p in positions], rows=rows) if positions else None
        tokens = sequence.ids[start : start + count]
        return Step(cache=held.cache, tokens=tokens, logit_rows=logit_rows, embeddings=embeddings)

    def _fork(self, parent, child):
        while Feature.FORK in self.info.features and (held := self._held.get(parent)) and held.length:
            try:
                self._held[child] = _Held(held.cache.fork(), held.length, dict(held.snapshots))
                return
            except CacheFullError:
                if not self._evict_other_than([parent]):
                    return

    def _rewind(self, sequence, length):
        if length >= self._length(sequence):
            return
        held, info, kept = self._held[sequence], self.info, 0
        can_cut = Feature.REWIND in info.features and not info.state_bytes and length
        if can_cut and (not info.ring_bytes or length >= held.cache.min_length):
            kept = held.cache.truncate(length)
            require(0 <= kept <= length, f"truncate({length}) says that it kept {kept} tokens")
        elif kept := max((at for at in held.snapshots if at <= length), default=0):
            held.cache.restore(held.snapshots[kept], kept)
        held.length, held.snapshots = kept, {at: state for at, state in held.snapshots.items() if at <= kept}
        if not kept:
            self._drop(sequence)

    def _evict_other_than(self, spared):
        self.refusals += 1
        victim = next((sequence for sequence in self._held if sequence not in spared), None)
        self._drop(victim)
        return victim is not None

    def _drop(self, sequence):
        if held := self._held.pop(sequence, None):
            held.cache.close()

    def _length(self, sequence):
        return self._held[sequence].length if sequence in self._held else 0
