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
from infermux_onnxruntime.decode.shelf import Shelf, Shelves

_FEWEST_SHARED_SLOTS = 16
_FULL_STEP = 128


@attrs.define(eq=False)
class _Home:
    shelf: Shelf
    occupants: dict[int, "InPlaceCache"] = attrs.Factory(dict)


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

    def run(self, feeds: Mapping[str, Array], count: int) -> Array:
        if self._home is None:
            self._settle(_Home(self._shelves.for_prompt(capacity_for(count, self.spec.max_tokens))), 0)
        elif self.length + count > self._home.shelf.capacity:
            is_long_prompt = count >= _FULL_STEP  # More of it is likely to follow, and each move takes time.
            self._move(self._own_home((self.length + count) * (2 if is_long_prompt else 1)), 0)
        logits = self._bind(1).run(feeds)
        self.length += count
        return logits

    def repeat(self, step: Step[Any]) -> Array | None:
        binding, home = self._binding, self._home
        if not (binding and binding.is_decoding and home and self.length < home.shelf.capacity):
            return None
        if len(step.tokens) != 1 or not step.logit_rows or step.embeddings:
            return None
        logits = binding.decode(step.tokens[0], self.length)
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
            home = self._own_home(self.length)
            self._home.shelf.copy(self.slot, self.length, home.shelf, 0, keep=True)
            twin._settle(home, 0)
        return twin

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

    def _own_home(self, needed: int) -> _Home:
        return _Home(self._shelves.for_copies(1, capacity_for(needed, self.spec.max_tokens)))

    def _move(self, home: _Home, slot: int) -> None:
        if self._home:
            self._home.shelf.copy(self.slot, self.length, home.shelf, slot, keep=False)
            del self._home.occupants[self.slot]
        self._settle(home, slot)

    def _settle(self, home: _Home, slot: int) -> None:
        home.occupants[slot] = self
        self._home, self.slot, self._binding = home, slot, None

    def _bind(self, slots: int) -> HostBinding:
        assert self._home
        if self._binding is None or self._bound_slots != slots:
            self._binding, self._bound_slots = HostBinding(self._session, self._adapter_feeds), slots
            for tensor, array in zip(self._tensors, self._home.shelf.arrays, strict=True):
                self._binding.share(tensor, array[self.slot : self.slot + slots])
        return self._binding
