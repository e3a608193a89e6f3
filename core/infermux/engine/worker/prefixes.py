"""Lets a prompt start from another session's cache, whether that session is open or closed."""

from collections.abc import Collection

from infermux.contract.results import Feature
from infermux.engine.history.raw import common_prefix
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

    def __init__(self, caches: Caches, max_bytes: int) -> None:
        self._caches = caches
        self._token_budget = max_bytes // max(1, caches.info.cache_bytes_per_token)

    def keep(self, slot: Slot) -> None:
        """Take over the cache of a session that has closed."""
        caches = self._caches
        if len(slot.ids) > self._token_budget:
            caches.truncate(slot, self._token_budget)
        if len(slot.ids) < _LEAST_GAIN:
            return caches.release(slot)
        for other in self._kept():
            if other.is_like(slot) and common_prefix(other.ids, slot.ids) == len(other.ids):
                caches.release(other)
        slot.is_closed = True
        kept = self._kept()
        while len(kept) > _MOST_KEPT or sum(len(other.ids) for other in kept) > self._token_budget:
            caches.release(kept.pop(0))
        return None

    def lend(self, query: Query, busy: Collection[Slot]) -> None:
        """Give a new prompt the cache that holds most of it, without evicting a `busy` one."""
        caches, slot = self._caches, query.slot
        if not self._token_budget:
            return
        caches.choose_context(query)
        donors = {other: self._usable(other, query) for other in caches.slots if other.is_like(slot)}
        own = donors.pop(slot, 0)
        donor = max(donors, key=lambda other: (donors[other], other.last_used), default=None)
        if donor is None or donors[donor] - own < max(_LEAST_GAIN, len(donor.ids) // _COPIES_FOR_A_TOKEN):
            return
        if not donor.is_closed and Feature.FORK not in caches.info.features:
            return
        caches.release(slot)
        if not donor.is_closed or len(donor.ids) - donors[donor] >= _LEAST_GAIN:
            caches.fork(donor, slot, protected=busy)
        if slot.cache is None and donor.is_closed:  # Little of it is lost, or there is no room for two.
            caches.move(donor, slot)

    def _usable(self, donor: Slot, query: Query) -> int:
        shared = common_prefix(donor.ids, query.ids)
        return shared if shared == len(donor.ids) or Feature.REWIND in self._caches.info.features else 0

    def _kept(self) -> list[Slot]:
        return sorted(
            (slot for slot in self._caches.slots if slot.is_closed), key=lambda slot: slot.last_used
        )
