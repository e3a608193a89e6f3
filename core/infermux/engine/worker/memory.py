"""Counts the bytes of KV caches and of their snapshots."""

import sys
from collections.abc import Collection

from infermux.contract.decoder import DecoderInfo
from infermux.contract.results import Feature
from infermux.engine.worker.queries import Slot


class Memory:
    def __init__(self, info: DecoderInfo, budget: int) -> None:
        self.budget = budget
        self.token_bytes = info.cache_bytes_per_token
        #: Zero unless the decoder rewinds by snapshots.
        self.snapshot_bytes = info.state_bytes + info.ring_bytes if Feature.REWIND in info.features else 0
        #: Whether even a short rewind needs a snapshot. With rings alone, only a long one does.
        self.is_recurrent = bool(self.snapshot_bytes and info.state_bytes)
        self._fixed_bytes = info.fixed_cache_bytes + info.state_bytes + info.ring_bytes

    def cache_bytes(self, length: int) -> int:
        return self._fixed_bytes + length * self.token_bytes

    def claim(self, length: int) -> int:
        """What a running sequence needs: its cache, and one snapshot."""
        return self.cache_bytes(length) + self.snapshot_bytes

    def held_by(self, slots: Collection[Slot]) -> int:
        snapshots = {snapshot for slot in slots for snapshot in slot.snapshots}
        caches = sum(self.cache_bytes(len(slot.ids)) for slot in slots if slot.cache is not None)
        return caches + len(snapshots) * self.snapshot_bytes

    def tokens_in(self, size: int) -> int:
        """How many more tokens fit in `size` bytes."""
        if size < 0:
            return 0
        return size // self.token_bytes if self.token_bytes else sys.maxsize

    def longest_in(self, size: int) -> int:
        """The longest sequence whose claim fits in `size` bytes."""
        return self.tokens_in(size - self.claim(0))
