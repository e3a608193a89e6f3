"""Keeps KV caches in step with histories. A cache is only a shortcut: any may be dropped and replayed."""

import itertools
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from infermux.contract.decoder import Cache, CacheSpec, Decoder, Embeddings, Step
from infermux.contract.errors import CacheFullError, InferenceError, reraised_as
from infermux.contract.protocols import Floats
from infermux.contract.results import Feature
from infermux.engine.history.raw import common_prefix
from infermux.engine.worker.queries import ImageRow, Query, Slot

_FLOAT32 = np.dtype(np.float32)


class Caches:
    """Every method runs on the worker."""

    def __init__(
        self,
        decoder: Decoder[Any],
        *,
        backend: str,
        max_tokens: int,
        max_bytes: int,
        short_context: int | None,
    ) -> None:
        """A sequence of more than `short_context` tokens needs a cache made for `long_context`."""
        self.info = decoder.info
        self.max_tokens = max_tokens
        self.decoder = decoder
        self._failure = f"The {backend} backend failed"
        self._typed_errors = reraised_as(InferenceError, self._failure)
        self._token_budget = max_bytes // max(1, self.info.cache_bytes_per_token)
        self._short_context = short_context or max_tokens
        #: Those with a cache.
        self.slots: set[Slot] = set()
        self._clock = itertools.count(1)

    def align(self, query: Query) -> None:
        """Cut the slot back to what `query` can use, or answer it if nothing is left to compute."""
        slot = query.slot
        slot.last_used = next(self._clock)
        self.choose_context(query)
        shared = len(slot.ids) if slot.source is query.ids else common_prefix(slot.ids, query.ids)
        if (
            query.rows == 1
            and slot.prompt_logits is not None
            and shared == len(query.ids) == slot.prompt_length
        ):
            query.logits = slot.prompt_logits
        elif (usable := min(shared, len(query.ids) - query.rows)) < len(slot.ids):
            self.truncate(slot, usable)
        if query.reused is None:
            if self.info.prefill_from_zero and self._restart_pays(query):
                self.release(slot)
            query.reused = min(len(slot.ids), len(query.ids))

    def choose_context(self, query: Query) -> None:
        is_long = max(len(query.ids), query.horizon) > self._short_context
        if query.slot.is_long != is_long:
            self.release(query.slot)
            query.slot.is_long = is_long

    def room_in_context(self, length: int) -> int:
        """How many tokens can follow `length` before the cache is full, or must be made anew."""
        return (self._short_context if length <= self._short_context else self.max_tokens) - length

    def make_room(self, tokens: int, protected: Collection[Slot]) -> bool:
        """Evict others until `tokens` more fit the budget, or say that they cannot."""
        if sum(len(slot.ids) for slot in protected) + tokens > self._token_budget:
            return False
        while sum(len(slot.ids) for slot in self.slots) + tokens > self._token_budget:
            self.evict_one(protected)
        return True

    def evict_one(self, protected: Collection[Slot]) -> bool:
        victim = min(
            self.slots.difference(protected),
            key=lambda slot: (not slot.is_closed, slot.last_used),
            default=None,
        )
        if victim:
            self.release(victim)
        return victim is not None

    def advance(self, work: Sequence[tuple[Query, int]]) -> float:
        """One `forward`, which takes that many more tokens of each query. Gives its seconds."""
        with self._typed_errors:
            steps = [self._step(query, count) for query, count in work]
            started = time.perf_counter()
            results = self.decoder.forward(steps)
            seconds = time.perf_counter() - started
            for (query, _), step, logits in zip(work, steps, results, strict=True):
                self._accept(query, step, logits)
        return seconds

    def decode(self, query: Query) -> bool:
        """`advance` a query that only adds a sampled token, or say that it needs `align` or `make_room`."""
        slot, length, held = query.slot, len(query.ids), 1
        for other in self.slots:
            held += len(other.ids)
        follows = slot.source is query.ids and len(slot.ids) + query.rows == length and query.rows == 1
        if not follows or held > self._token_budget or length == self._short_context + 1:
            return False
        slot.last_used = next(self._clock)
        step: Step[Any] = Step(cache=slot.cache, tokens=query.ids[-1:], logit_rows=1)  # type: ignore[arg-type]
        try:
            with self._typed_errors:
                started = time.perf_counter()
                (logits,) = self.decoder.forward([step])
                query.runtime_seconds = time.perf_counter() - started
                self._accept(query, step, logits)
        except CacheFullError:
            return False
        return True

    def fork(self, source: Slot, target: Slot, protected: Collection[Slot] = ()) -> None:
        """Give the empty `target` a copy of `source`'s cache where that can be done."""
        assert source.adapter is target.adapter
        if source.cache is None or Feature.FORK not in self.info.features:
            return
        while target.cache is None and self.make_room(len(source.ids), {source, *protected}):
            try:
                with self._typed_errors:
                    target.cache = source.cache.fork()
            except CacheFullError:
                if not self.evict_one({source, *protected}):
                    return
            else:
                self._describe_as(source, target)

    def move(self, source: Slot, target: Slot) -> None:
        """Give the empty `target` the cache of `source`."""
        target.cache, source.cache = source.cache, None
        self._describe_as(source, target)
        self.release(source)

    def truncate(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens: none, where the decoder cannot rewind."""
        kept = 0
        try:
            if slot.cache is not None and length and Feature.REWIND in self.info.features:
                with self._typed_errors:
                    kept = slot.cache.truncate(length)
        finally:
            if 0 < kept <= length:
                del slot.ids[kept:]
                if kept < slot.prompt_length:
                    slot.prompt_logits = None
            else:
                self.release(slot)

    def release(self, slot: Slot) -> None:
        cache, slot.cache, slot.ids, slot.prompt_logits = slot.cache, None, [], None
        slot.source = None
        self.slots.discard(slot)
        if cache is not None:
            with self._typed_errors:
                cache.close()

    def close(self) -> None:
        for slot in list(self.slots):
            self.release(slot)
        with self._typed_errors:
            self.decoder.close()
        del self.decoder

    def _describe_as(self, source: Slot, target: Slot) -> None:
        target.ids, target.is_long = list(source.ids), source.is_long
        target.prompt_logits, target.prompt_length = source.prompt_logits, source.prompt_length
        source.last_used, target.last_used = next(self._clock), next(self._clock)
        self.slots.add(target)

    def _restart_pays(self, query: Query) -> bool:
        """Whether one step from position zero gets further than the cache is, or feeding single tokens."""
        held = len(query.slot.ids)
        return min(len(query.ids), self.info.max_step_tokens or len(query.ids)) > held + 1

    def _step(self, query: Query, count: int) -> Step[Cache]:
        slot = query.slot
        if slot.cache is None:
            spec = CacheSpec(max_tokens=self.max_tokens, adapter=slot.adapter, long_context=slot.is_long)
            slot.cache = self.decoder.new_cache(spec)
            self.slots.add(slot)
        end = len(slot.ids) + count
        rows = query.rows if end == len(query.ids) else 0
        keys = query.ids[len(slot.ids) : end]
        if ImageRow not in map(type, keys):
            return Step(cache=slot.cache, tokens=keys, logit_rows=rows)  # type: ignore[arg-type]
        images = {at: key.row for at, key in enumerate(keys) if isinstance(key, ImageRow)}
        return Step(
            cache=slot.cache,
            tokens=[key.token_id if isinstance(key, ImageRow) else key for key in keys],
            logit_rows=rows,
            embeddings=Embeddings(positions=list(images), rows=np.stack(list(images.values()))),
        )

    def _accept(self, query: Query, step: Step[Cache], logits: Floats) -> None:
        slot = query.slot
        slot.ids += query.ids[len(slot.ids) : len(slot.ids) + len(step.tokens)]
        slot.source = query.ids
        if step.logit_rows:
            if logits.shape != (expected := (step.logit_rows, self.info.vocab_size)):
                raise InferenceError(
                    f"{self._failure}: it gave logits of shape {logits.shape}, not {expected}."
                )
            # The decoder may reuse its buffer, but a transient query is read before the next `forward`.
            is_usable = query.is_transient and logits.dtype is _FLOAT32
            query.logits = logits if is_usable else np.array(logits, _FLOAT32)
            if query.is_prompt:
                slot.prompt_logits, slot.prompt_length = query.logits, len(slot.ids)
