"""Owns the KV caches, within their budget. A cache is only a shortcut: any may be dropped and replayed."""

import itertools
from collections.abc import Sequence
from typing import Any

from infermux.contract.decoder import Cache, CacheSpec, Decoder
from infermux.contract.errors import CacheFullError, InferenceError, reraised_as
from infermux.contract.results import Feature
from infermux.engine.worker import snapshots
from infermux.engine.worker.memory import Memory
from infermux.engine.worker.queries import Slot


class Caches:
    """Every method runs on the worker."""

    def __init__(
        self,
        decoder: Decoder[Any],
        memory: Memory,
        *,
        backend: str,
        max_num_tokens: int,
        long_context_after: int | None,
    ) -> None:
        """A sequence of more than `long_context_after` tokens needs a cache made for `long_context`."""
        self.decoder = decoder
        self.info = decoder.info
        self.memory = memory
        self.max_num_tokens = max_num_tokens
        self.long_context_after = long_context_after or max_num_tokens
        self.typed_errors = reraised_as(InferenceError, f"The {backend} backend failed")
        #: Those with a cache.
        self.slots: set[Slot] = set()
        #: The scheduler's latest plan: those that run, and those that wait for room, oldest first.
        self.admitted: set[Slot] = set()
        self.waiting: Sequence[Slot] = ()
        self._clock = itertools.count(1)

    def touch(self, slot: Slot) -> None:
        slot.last_used = next(self._clock)

    def longest_in_context(self, length: int) -> int:
        """How far a sequence of `length` can grow before its cache is full, or must be made anew."""
        return self.long_context_after if length <= self.long_context_after else self.max_num_tokens

    def free_bytes(self) -> int:
        return self.memory.budget - self.memory.held_by(self.slots)

    def make_room(self, size: int) -> bool:
        """Drop idle caches, then spare snapshots, then the caches of those that wait, until `size` fits."""
        while self.free_bytes() < size:
            if not (self.evict_idle() or self._drop_spare_snapshot() or self.evict_waiting()):
                return False
        return True

    def evict_idle(self, *spared: Slot) -> bool:
        idle = self.slots.difference(self.admitted, self.waiting, spared)
        if idle:
            self.release(min(idle, key=lambda slot: (not slot.is_closed, slot.last_used)))
        return bool(idle)

    def evict_waiting(self) -> bool:
        newest = next((slot for slot in reversed(self.waiting) if slot.cache is not None), None)
        if newest:
            self.release(newest)
        return newest is not None

    def open(self, slot: Slot) -> Cache:
        """The slot's cache, which is made if it has none."""
        if slot.cache is None:
            spec = CacheSpec(max_tokens=self.max_num_tokens, adapter=slot.adapter, long_context=slot.is_long)
            slot.cache = self.decoder.new_cache(spec)
            self.slots.add(slot)
        return slot.cache

    def fork(self, source: Slot, target: Slot) -> None:
        """Give the empty `target` a copy of `source`'s cache, if evicting idle ones makes room for that."""
        assert source.adapter is target.adapter
        size = self.memory.cache_bytes(len(source.ids))
        in_use = self.memory.held_by({source, *self.admitted, *self.waiting})
        if (
            source.cache is None
            or Feature.FORK not in self.info.features
            or in_use + size > self.memory.budget
        ):
            return
        while self.free_bytes() < size and self.evict_idle(source):
            pass
        while target.cache is None:
            try:
                with self.typed_errors:
                    target.cache = source.cache.fork()
            except CacheFullError:
                if not self.evict_idle(source):
                    return
        self._describe_as(source, target)
        self.admitted.add(target)  # Or the next fork could evict this one.

    def move(self, source: Slot, target: Slot) -> None:
        """Give the empty `target` the cache of `source`."""
        target.cache, source.cache = source.cache, None
        self._describe_as(source, target)
        self.release(source)

    def take_snapshot(self, slot: Slot) -> None:
        if not self.make_room(self.memory.snapshot_bytes):
            slot.snapshots = []  # Its claim holds one.
        with self.typed_errors:
            state = self.open(slot).snapshot()
        slot.snapshots = snapshots.with_snapshot(slot, state, snapshots.most_lasting(self.memory))

    def reach(self, slot: Slot, length: int) -> int:
        """The most that `truncate` can keep of the slot's first `length` tokens."""
        if length >= len(slot.ids):
            return len(slot.ids)
        if self._can_cut(slot, length):
            return length
        return max((snapshot.length for snapshot in slot.snapshots if snapshot.length <= length), default=0)

    def truncate(self, slot: Slot, length: int) -> None:
        """Keep at most `length` tokens: none, where the decoder cannot rewind."""
        if length >= len(slot.ids):
            return
        kept, length = 0, self.reach(slot, length)
        slot.snapshots = [snapshot for snapshot in slot.snapshots if snapshot.length <= length]
        try:
            with self.typed_errors:
                if length and self._can_cut(slot, length):
                    kept = self.open(slot).truncate(length)
                elif slot.snapshots:
                    self.open(slot).restore(slot.snapshots[-1].state, length)
                    kept = length
        finally:
            if 0 < kept <= length:
                del slot.ids[kept:]
                slot.snapshots = [snapshot for snapshot in slot.snapshots if snapshot.length <= kept]
                if kept < slot.prompt_length:
                    slot.prompt_logits = None
            else:
                self.release(slot)

    def release(self, slot: Slot) -> None:
        cache, slot.cache, slot.ids, slot.snapshots = slot.cache, None, [], []
        slot.source = slot.prompt_logits = None
        self.slots.discard(slot)
        if cache is not None:
            with self.typed_errors:
                cache.close()

    def close(self) -> None:
        for slot in list(self.slots):
            self.release(slot)
        with self.typed_errors:
            self.decoder.close()
        del self.decoder

    def _can_cut(self, slot: Slot, length: int) -> bool:
        """Whether the cache's own `truncate` reaches `length`."""
        if self.info.state_bytes or Feature.REWIND not in self.info.features:
            return False
        return not self.info.ring_bytes or length >= self.open(slot).min_length

    def _drop_spare_snapshot(self) -> bool:
        richest = max(self.slots, key=lambda slot: len(slot.snapshots), default=None)
        if richest is None or len(richest.snapshots) < 2:
            return False
        richest.snapshots = snapshots.without_least_useful(richest.snapshots)
        return True

    def _describe_as(self, source: Slot, target: Slot) -> None:
        target.ids, target.snapshots, target.is_long = list(source.ids), source.snapshots, source.is_long
        target.prompt_logits, target.prompt_length = source.prompt_logits, source.prompt_length
        target.source = None
        self.touch(source)
        self.touch(target)
        self.slots.add(target)
