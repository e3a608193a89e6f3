"""The cache for graphs whose attention appends in place, on the host. Such caches can share a step."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from infermux.plugin import Step
from infermux_onnxruntime.decode.binding import HostBinding
from infermux_onnxruntime.decode.cache import OnnxCache, capacity_for
from infermux_onnxruntime.decode.feeds import Array
from infermux_onnxruntime.decode.shelf import SPARE_TOKENS, Shelf, Shelves

_FEWEST_SHARED_SLOTS = 16
_FULL_STEP = 128


@attrs.define(eq=False)
class _Home:
    shelf: Shelf
    occupants: dict[int, "InPlaceCache"] = attrs.Factory(dict)


@attrs.frozen
class _Snapshot:
    states: list[Array]
    #: The last `ring_tokens` of each.
    rings: list[Array]
    ring_tokens: int


class InPlaceCache(OnnxCache):
    """Past and present are bound to one slot of a shelf, so a step copies nothing."""

    _home: _Home | None = None
    slot = 0
    #: Of this slot and those that follow it: `_bound_slots` in all.
    _binding: HostBinding | None = None
    _bound_slots = 0

    def __init__(self, shelves: Shelves, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shelves = shelves

    @property
    def min_length(self) -> int:
        return self.dropped and self.dropped + self._interface.window

    def make_room(self, count: int) -> None:
        if self._home is None:
            shelf = self._shelves.for_prompt(capacity_for(count, self.spec.max_tokens), count)
            self._move(_Home(shelf), 0)
        elif self.length + count > self._shelf.capacity or count > self._shelf.step_tokens:
            is_long_prompt = count >= _FULL_STEP  # More of it is likely to follow, and each move takes time.
            self._move(self._own_home((self.length + count) * (2 if is_long_prompt else 1), count), 0)
        self._slide(self._shelf.ring_capacity - count)

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        logits = self._bind(1).run(feeds)
        self.length += count
        return logits

    def repeat(self, step: Step[Any]) -> Array | None:
        binding, home, length = self._binding, self._home, self.length
        if not (binding and binding.is_decoding and home and length < home.shelf.capacity):
            return None
        if len(step.tokens) != 1 or not step.logit_rows or step.embeddings:
            return None
        if length - self.dropped == home.shelf.ring_capacity:
            return None
        logits = binding.decode(step.tokens[0], length, self.dropped)
        self.length += 1
        return logits

    def lead(self, followers: Sequence["InPlaceCache"], feeds: Mapping[str, Array]) -> Array:
        """The logits of one more token each, for this cache and those that `line_up` put after it."""
        logits = self._bind(1 + len(followers)).run(feeds)
        for cache in (self, *followers):
            cache.length += 1
        return logits

    def fork(self) -> Self:
        twin = copy.copy(self)
        if self._home:
            home = self._own_home(self.length, self._shelf.step_tokens)
            self._shelf.copy(self.slot, self.length, self.dropped, home.shelf, 0, keep=True)
            twin._settle(home, 0)
        return twin

    def truncate(self, length: int) -> int:
        if length < self.min_length:
            length = self.dropped = 0
        return super().truncate(length)

    def snapshot(self) -> _Snapshot:
        held = self.length - self.dropped
        count = min(held, self._interface.window + SPARE_TOKENS) if self._interface.window else held
        rings = [ring[self.slot, :, held - count : held].copy() for ring in self._shelf.rings]
        return _Snapshot([state[self.slot].copy() for state in self._shelf.states], rings, count)

    def restore(self, snapshot: _Snapshot, length: int) -> None:
        for state, saved in zip(self._shelf.states, snapshot.states, strict=True):
            state[self.slot] = saved
        for ring, saved in zip(self._shelf.rings, snapshot.rings, strict=True):
            ring[self.slot, :, : snapshot.ring_tokens] = saved
        self.length, self.dropped = length, length - snapshot.ring_tokens

    def close(self) -> None:
        if self._home:
            del self._home.occupants[self.slot]
            if self._home.occupants:
                self._home.shelf.discard(self.slot)
            else:
                self._shelves.give_back(self._home.shelf)
        self._home, self._binding = None, None

    @staticmethod
    def line_up(caches: Sequence["InPlaceCache"], most_slots: int) -> None:
        """Put `caches` into adjacent slots with room for a token more, moving as few as it can.

        A batch that stays the same is not moved again until it outgrows its shelf.
        """
        first, count, needed = caches[0], len(caches), max(cache.length for cache in caches) + 1
        homes = Counter(
            home
            for cache in caches
            if (home := cache._home) and home.shelf.slots >= count and home.shelf.capacity >= needed
        )
        if homes:
            home = max(homes, key=homes.__getitem__)
        else:
            slots = min(most_slots, max(_FEWEST_SHARED_SLOTS, 2 * count))
            home = _Home(first._shelves.for_copies(slots, capacity_for(needed, first.spec.max_tokens)))
        held = {cache.slot for cache in caches if cache._home is home}
        runs = (range(start, start + count) for start in range(home.shelf.slots - count + 1))
        # Each of `held` in the run saves a move, and any other occupant costs one.
        run = max(runs, key=lambda run: sum(1 if s in held else -1 for s in run if s in home.occupants))
        outside = [cache for cache in caches if cache._home is not home or cache.slot not in run]
        for slot, cache in zip((slot for slot in run if slot not in held), outside, strict=True):
            if idle := home.occupants.get(slot):
                idle._move(idle._own_home(idle.length), 0)
            cache._move(home, slot)

    @property
    def _shelf(self) -> Shelf:
        assert self._home
        return self._home.shelf

    def _slide(self, most: int) -> None:
        """If the rings hold more than `most` tokens, move the last window to their start."""
        if (held := self.length - self.dropped) > most:
            kept = self._interface.window + SPARE_TOKENS
            for ring in self._shelf.rings:
                ring[self.slot, :, :kept] = ring[self.slot, :, held - kept : held]
            self.dropped += held - kept

    def _own_home(self, needed: int, step_tokens: int = 1) -> _Home:
        return _Home(self._shelves.for_copies(1, capacity_for(needed, self.spec.max_tokens), step_tokens))

    def _move(self, home: _Home, slot: int) -> None:
        if self._home:
            self._slide(home.shelf.ring_capacity)
            self._shelf.copy(self.slot, self.length, self.dropped, home.shelf, slot, keep=False)
            del self._home.occupants[self.slot]
        else:
            for state in home.shelf.states:
                state[slot] = 0
        self._settle(home, slot)

    def _settle(self, home: _Home, slot: int) -> None:
        home.occupants[slot] = self
        self._home, self.slot, self._binding = home, slot, None

    def _bind(self, slots: int) -> HostBinding:
        if self._binding is None or self._bound_slots != slots:
            self._binding, self._bound_slots = HostBinding(self._session, self._adapter_feeds), slots
            for tensor, array in zip(self._interface.pasts, self._shelf.arrays, strict=True):
                self._binding.share(tensor, array[self.slot : self.slot + slots])
        return self._binding
