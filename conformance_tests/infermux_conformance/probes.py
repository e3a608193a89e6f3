"""Reaches the `Decoder` inside a `DecoderEngine`, always on the engine's own thread."""

import threading
from contextlib import contextmanager

import numpy as np

from infermux.plugin import CacheSpec, Feature, Step


def decoder_of(engine):
    return engine._decoding.caches.decoder


def replays_from_snapshots(engine):
    info = decoder_of(engine).info
    return bool(info.state_bytes or info.ring_bytes)


def bytes_for(info, *, tokens, caches):
    """The `kv_cache_bytes` for so many tokens in so many caches, each with a snapshot if it takes them."""
    copied = (info.state_bytes + info.ring_bytes) * (2 if Feature.REWIND in info.features else 1)
    return tokens * info.cache_bytes_per_token + caches * (info.fixed_cache_bytes + copied)


class Driver:
    """Makes a decoder's calls by hand, and keeps to its limits."""

    def __init__(self, engine):
        self._engine = engine
        self._lengths = {}
        self.call = engine._worker.call
        self.decoder = decoder_of(engine)
        self.info = self.decoder.info

    def new_cache(self):
        spec = CacheSpec(max_tokens=self._engine.info.max_num_tokens)
        return self._track(self.call(lambda: self.decoder.new_cache(spec)), 0)

    def fork(self, cache):
        return self._track(self.call(cache.fork), self._lengths[id(cache)][1])

    def truncate(self, cache, length):
        kept = self.call(lambda: cache.truncate(length))
        self._track(cache, kept)
        return kept

    def forward(self, *steps):
        """Each step is `(cache, tokens, rows)`."""
        records = [Step(cache=cache, tokens=tokens, logit_rows=rows) for cache, tokens, rows in steps]
        results = self.call(lambda: [np.array(logits) for logits in self.decoder.forward(records)])
        for cache, tokens, _ in steps:
            self._track(cache, self._lengths[id(cache)][1] + len(tokens))
        return results

    def feed(self, cache, tokens):
        """The logits after `tokens`, in as few steps as the decoder allows."""
        while True:
            one_by_one = self.info.prefill_from_zero and self._lengths[id(cache)][1]
            count = 1 if one_by_one else self.info.max_step_tokens or len(tokens)
            if count >= len(tokens):
                return self.forward((cache, tokens, 1))[0]
            self.forward((cache, tokens[:count], 0))
            tokens = tokens[count:]

    def close(self, cache):
        del self._lengths[id(cache)]
        self.call(cache.close)

    def close_all(self):
        for cache, _ in list(self._lengths.values()):
            self.close(cache)

    def _track(self, cache, length):
        self._lengths[id(cache)] = cache, length
        return cache


class Spy:
    def __init__(self):
        #: The token counts of each `forward`'s steps.
        self.calls = []
        self.threads = set()
        #: Called on the worker before each `forward`, and on its results.
        self.before = lambda: None
        self.after = lambda results: results

    @property
    def computed(self):
        return sum(map(sum, self.calls))


@contextmanager
def spying(engine):
    decoder, spy = decoder_of(engine), Spy()
    forward = decoder.forward

    def watched(steps):
        spy.calls.append([len(step.tokens) for step in steps])
        spy.threads.add(threading.current_thread())
        spy.before()
        return spy.after(forward(steps))

    decoder.forward = watched
    try:
        yield spy
    finally:
        del decoder.forward


@contextmanager
def dictating(engine, text):
    """Makes the model prefer to say `text` and then to end. The engine must share no prefixes."""
    tokens = iter(engine.tokenizer.encode(text))

    def prefer_next(results):
        results = [np.array(logits) for logits in results]
        for logits in results:
            for row in logits:
                row[next(tokens, min(engine.tokenizer.eos_ids))] += 1000
        return results

    with spying(engine) as spy:
        spy.after = prefer_next
        yield
