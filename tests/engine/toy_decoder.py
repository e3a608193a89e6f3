"""A decoder that costs next to nothing, and counts its work and its memory.

Like a hybrid model it keeps a record of each token, which can be cut, and a running state, which cannot. Its
logits depend on both, so any token that is lost, repeated or left over changes the rest of a reply.
"""

import weakref

import numpy as np

from infermux import Feature
from infermux.plugin import Cache, CacheFullError, Decoder, DecoderInfo

TOKEN_BYTES = 100
RING_MARGIN = 64
_FEATURES = frozenset({Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, Feature.BATCH})
_PRIME = 1_000_003


class ToyCache(Cache):
    def __init__(self, decoder, sums=(0,), state=0):
        self.decoder, self.sums, self.state = decoder, list(sums), np.array([state])
        self.longest = 0
        decoder.caches.add(self)

    @property
    def min_length(self):
        return max(0, self.longest - RING_MARGIN) if self.decoder.info.ring_bytes else 0

    def fork(self):
        self.decoder.require_pool(len(self.sums) - 1)
        fork = ToyCache(self.decoder, self.sums, self.state[0])
        fork.longest = self.longest
        return fork

    def truncate(self, length):
        assert not self.decoder.info.state_bytes
        assert length >= self.min_length
        del self.sums[length + 1 :]
        return length

    def snapshot(self):
        snapshot = self.state.copy()
        self.decoder.snapshots[id(snapshot)] = snapshot
        return snapshot

    def restore(self, snapshot, length):
        del self.sums[length + 1 :]
        self.state[:], self.longest = snapshot, length + RING_MARGIN

    def close(self):
        self.decoder.caches.remove(self)


class ToyDecoder(Decoder):
    def __init__(self, vocab_size, letters, *, pool=None, errs_every=None, **info):
        """It says only `letters`. With `errs_every`, it differs from other toys at each such position."""
        defaults = {"cache_bytes_per_token": TOKEN_BYTES, "features": _FEATURES}
        self.info = DecoderInfo(vocab_size=vocab_size, weights="float32", **defaults | info)
        self.caches, self.snapshots = set(), weakref.WeakValueDictionary()
        self.steps = self.computed = self.peak_bytes = 0
        self.before_step = lambda: None
        self._letters, self._pool, self._errs_every = letters, pool, errs_every

    def new_cache(self, spec):
        return ToyCache(self)

    def forward(self, steps):
        self.before_step()
        count = sum(len(step.tokens) for step in steps)
        self.require_pool(count)
        results = [self._run(step) for step in steps]
        info = self.info
        held = self._held_tokens() * info.cache_bytes_per_token + len(self.caches) * info.fixed_cache_bytes
        held += (len(self.caches) + len(self.snapshots)) * (info.state_bytes + info.ring_bytes)
        self.steps, self.computed = self.steps + 1, self.computed + count
        self.peak_bytes = max(self.peak_bytes, held)
        return results

    def close(self):
        assert not self.caches

    def require_pool(self, more):
        if self._pool is not None and self._held_tokens() + more > self._pool:
            raise CacheFullError("The pool is full.")

    def _held_tokens(self):
        return sum(len(cache.sums) - 1 for cache in self.caches)

    def _run(self, step):
        cache, logits = step.cache, np.full((step.logit_rows, self.info.vocab_size), -50, np.float32)
        for row, token in enumerate(step.tokens, step.logit_rows - len(step.tokens)):
            cache.sums.append((cache.sums[-1] * 31 + token) % _PRIME)
            if self.info.state_bytes:
                cache.state[0] = (cache.state[0] * 37 + token) % _PRIME
            if row >= 0:
                errs = bool(self._errs_every) and len(cache.sums) % self._errs_every == 0
                choice = (cache.sums[-1] + cache.state[0] + errs) % len(self._letters)
                logits[row, self._letters] = np.roll(-np.arange(len(self._letters)) / 2, choice)
        cache.longest = max(cache.longest, len(cache.sums) - 1)
        return logits
