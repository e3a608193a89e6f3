"""Lets a prompt start from another session's cache, whether that session is open or closed."""

from infermux.contract.results import Feature
from infermux.engine.common_prefix import common_prefix
from infermux.engine.worker import snapshots
from infermux.engine.worker.caches import Caches
from infermux.engine.worker.queries import Query, Slot

# Runtimes allocate in blocks and slots, so many short caches cost more than their tokens say.
_MOST_KEPT = 16
# A smaller gain is not worth a fork.
_LEAST_GAIN = 32
# Copying a token's cache costs at most this much less than computing it.
_COPIES_FOR_A_TOKEN = 64


class PrefixCache:
    """Every method runs on the worker."""

    def __init__(self, caches: Caches, budget: int) -> None:
        self._caches = caches
        self._budget = budget

    def keep(self, slot: Slot) -> None:
        """Take over the cache of a session that has closed."""
        caches, memory = self._caches, self._caches.memory
        caches.truncate(slot, memory.longest_in(self._budget) if self._budget else 0)
        if len(slot.ids) < _LEAST_GAIN:
            return caches.release(slot)
        while len(slot.snapshots) > 1 and memory.held_by([slot]) > self._budget:
            slot.snapshots = snapshots.without_least_useful(slot.snapshots)
        for other in self._kept():
            if other.is_like(slot) and common_prefix(other.ids, slot.ids) == len(other.ids):
                caches.release(other)
        slot.is_closed = True
        kept = self._kept()
        while len(kept) > _MOST_KEPT or memory.held_by(kept) > self._budget:
            caches.release(kept.pop(0))
        return None

    def lend(self, query: Query) -> int:
        """Give a prompt the cache that saves most of it. Says how much of it any cache has seen."""
        caches, slot = self._caches, query.slot
        if not self._budget:
            return 0
        shared = {other: common_prefix(other.ids, query.ids) for other in caches.slots if other.is_like(slot)}
        usable = {other: caches.reach(other, length) for other, length in shared.items()}
        own = usable.pop(slot, 0)
        donor = max(usable, key=lambda other: (usable[other], other.last_used), default=None)
        if donor and usable[donor] - own >= max(_LEAST_GAIN, len(donor.ids) // _COPIES_FOR_A_TOKEN):
            self._hand_over(donor, slot, lost=len(donor.ids) - usable[donor])
        return max(shared.values(), default=0)

    def _hand_over(self, donor: Slot, slot: Slot, *, lost: int) -> None:
        """`lost` of the donor's tokens are of no use to `slot`."""
        caches = self._caches
        if not donor.is_closed and Feature.FORK not in caches.info.features:
            return
        caches.release(slot)
        if not donor.is_closed or lost >= _LEAST_GAIN:
            caches.fork(donor, slot)
        if slot.cache is None and donor.is_closed:  # Little of it is lost, or there is no room for two.
            caches.move(donor, slot)

    def _kept(self) -> list[Slot]:
        return sorted(
            (slot for slot in self._caches.slots if slot.is_closed), key=lambda slot: slot.last_used
        )
