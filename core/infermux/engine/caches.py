"""Keeps KV caches in step with histories. A cache is only a shortcut: any may be dropped and replayed."""

import itertools
import time
from collections.abc import Collection, Sequence
from typing import Any

import attrs
import numpy as np

from infermux.contract.decoder import Cache, CacheSpec, Decoder, Step
from infermux.contract.errors import CacheFullError, InferenceError, reraised_as
from infermux.contract.protocols import Floats
from infermux.contract.results import Feature
from infermux.engine.history import common_prefix


@attrs.define(eq=False)
class Slot:
    """The worker's view of one sequence."""

    cache: Cache | None = None
    ids: list[int] = attrs.Factory(list)
    #: `[1, vocabulary]` after the last of `ids`, if it is known.
    logits: Floats | None = None
    last_used: int = 0


@attrs.define(eq=False)
class Query:
    """Asks for the logits after each of the last `rows` of `ids`."""

    slot: Slot
    ids: list[int]
    rows: int = 1
    logits: Floats | None = None
    #: How many of `ids` the cache already held.
    reused: int | None = None
    runtime_seconds: float = 0.0


class Caches:
    """Every method runs on the worker."""

    def __init__(self, decoder: Decoder[Any], *, backend: str, max_tokens: int, max_bytes: int) -> None:
        self.info = decoder.info
        self.max_tokens = max_tokens
        self.decoder = decoder
        self._failure = f"The {backend} backend failed"
        self._token_budget = max_bytes // max(1, self.info.cache_bytes_per_token)
        self._slots: set[Slot] = set()  # Those with a cache.
        self._clock = itertools.count(1)

    def align(self, query: Query) -> None:
        """Cut the slot back to what `query` can use, or answer it if nothing is left to compute."""
        slot = query.slot
        slot.last_used = next(self._clock)
        if query.rows == 1 and slot.logits is not None and slot.ids == query.ids:
            query.logits = slot.logits
        elif (usable := min(common_prefix(slot.ids, query.ids), len(query.ids) - query.rows)) < len(slot.ids):
            self._truncate(slot, usable)
        if query.reused is None:
            if self.info.prefill_from_zero and self._restart_pays(query):
                self.release(slot)
            query.reused = len(slot.ids)

    def make_room(self, tokens: int, protected: Collection[Slot]) -> bool:
        """Evict others until `tokens` more fit the budget, or say that they cannot."""
        if sum(len(slot.ids) for slot in protected) + tokens > self._token_budget:
            return False
        while sum(len(slot.ids) for slot in self._slots) + tokens > self._token_budget:
            self.evict_one(protected)
        return True

    def evict_one(self, protected: Collection[Slot]) -> bool:
        victim = min(self._slots.difference(protected), key=lambda slot: slot.last_used, default=None)
        if victim:
            self.release(victim)
        return victim is not None

    def advance(self, work: Sequence[tuple[Query, int]]) -> float:
        """One `forward`, which takes that many more tokens of each query. Gives its seconds."""
        with reraised_as(InferenceError, self._failure):
            steps = [self._step(query, count) for query, count in work]
            started = time.perf_counter()
            results = self.decoder.forward(steps)
            seconds = time.perf_counter() - started
            for (query, _), step, logits in zip(work, steps, results, strict=True):
                self._accept(query, step, logits)
        return seconds

    def fork(self, source: Slot, target: Slot) -> None:
        """Give the empty `target` a copy of `source`'s cache where that can be done."""
        if source.cache is None or Feature.FORK not in self.info.features:
            return
        while target.cache is None and self.make_room(len(source.ids), {source}):
            try:
                with reraised_as(InferenceError, self._failure):
                    target.cache = source.cache.fork()
            except CacheFullError:
                if not self.evict_one({source}):
                    return
            else:
                target.ids, target.logits, target.last_used = (
                    list(source.ids),
                    source.logits,
                    next(self._clock),
                )
                self._slots.add(target)

    def release(self, slot: Slot) -> None:
        cache, slot.cache, slot.ids, slot.logits = slot.cache, None, [], None
        self._slots.discard(slot)
        if cache is not None:
            with reraised_as(InferenceError, self._failure):
                cache.close()

    def close(self) -> None:
        for slot in list(self._slots):
            self.release(slot)
        with reraised_as(InferenceError, self._failure):
            self.decoder.close()
        del self.decoder

    def _restart_pays(self, query: Query) -> bool:
        """Whether one step from position zero gets further than the cache is, or feeding single tokens."""
        held = len(query.slot.ids)
        return min(len(query.ids), self.info.max_step_tokens or len(query.ids)) > held + 1

    def _step(self, query: Query, count: int) -> Step[Cache]:
        slot = query.slot
        if slot.cache is None:
            slot.cache = self.decoder.new_cache(CacheSpec(max_tokens=self.max_tokens))
            self._slots.add(slot)
        end = len(slot.ids) + count
        rows = query.rows if end == len(query.ids) else 0
        return Step(cache=slot.cache, tokens=query.ids[len(slot.ids) : end], logit_rows=rows)

    def _accept(self, query: Query, step: Step[Cache], logits: Floats) -> None:
        query.slot.ids.extend(step.tokens)
        query.slot.logits = None
        if step.logit_rows:
            if logits.shape != (expected := (step.logit_rows, self.info.vocab_size)):
                raise InferenceError(
                    f"{self._failure}: it gave logits of shape {logits.shape}, not {expected}."
                )
            query.logits = np.array(logits, np.float32)  # The decoder may reuse its buffer.
            query.slot.logits = query.logits if step.logit_rows == 1 else None

    def _truncate(self, slot: Slot, length: int) -> None:
        kept = 0
        try:
            if slot.cache is not None and length and Feature.REWIND in self.info.features:
                with reraised_as(InferenceError, self._failure):
                    kept = slot.cache.truncate(length)
        finally:
            if 0 < kept <= length:
                del slot.ids[kept:]
                slot.logits = None
            else:
                self.release(slot)
