"""A backend shaped like a real one: a fixed pool of pages, rings, and limits on a step.

It is sound, unless the variable FAULT names a fault that only real sizes bring out.
"""

import os

import attrs
import numpy as np

from infermux.plugin import CacheFullError, DecoderEngine, Device, Feature, hookimpl, read_architecture
from infermux_reference.backend import ReferenceBackend
from infermux_reference.decoder import ReferenceCache, ReferenceDecoder
from infermux_reference.operations import NumpyOperations

FAULT = os.environ.get("FAULT")
_PAGE, _MOST_TOKENS, _RING_MARGIN = 64, 9000, 20
_hoard = []


class Operations(NumpyOperations):
    def __init__(self):
        super().__init__()
        self.windows = {}

    def embedding(self, table):
        if FAULT != "token ids have 16 bits":
            return super().embedding(table)
        weights = table.load()
        return self._record(lambda context: weights[np.array(context.tokens).astype(np.uint16)])

    def linear(self, x, linear):
        is_dropped = FAULT == "biases are dropped" or (
            FAULT == "one bias is dropped" and "1.mlp.down_proj" in linear.weight.name
        )
        return super().linear(x, attrs.evolve(linear, bias=None) if is_dropped else linear)

    def norm(self, x, norm):
        if FAULT == "a norm overflows float16":
            x = self._record(lambda _, x: np.where((x * x > 65504).any(axis=1, keepdims=True), 0 * x, x), x)
        return super().norm(x, attrs.evolve(norm, epsilon=1e-5) if FAULT == "epsilon is fixed" else norm)

    def attention(self, qkv, attention):
        if attention.window:
            self.windows[attention.layer] = attention.window
        return super().attention(qkv, attention)


@attrs.define(eq=False)
class PagedCache(ReferenceCache):
    decoder: "PagedDecoder" = None
    longest: int = 0

    @property
    def min_length(self):
        return max(0, self.longest - _RING_MARGIN)

    def fork(self):
        self.decoder.require_pages(_pages(self.length))
        fork = super().fork()
        self.decoder.caches.append(fork)
        if FAULT == "a long fork loses a page" and self.length > 1024:
            fork.layers = {layer: _blanked(pair, 1024, 1024 + _PAGE) for layer, pair in fork.layers.items()}
        return fork

    def truncate(self, length):
        super().truncate(length - (FAULT == "rewinds are wrong at multiples of 64" and length % _PAGE == 0))
        return length

    def snapshot(self):
        rings = {} if FAULT == "a snapshot lacks the rings" else self.decoder.windows
        states = self.states if FAULT == "a snapshot is no copy" else dict(self.states)
        return states, {layer: self.layers[layer] for layer in rings}, self.longest

    def restore(self, snapshot, length):
        states, rings, self.longest = snapshot
        self.layers.update(rings)
        super().restore(states, length)

    def close(self):
        if FAULT == "memory is never freed":
            _hoard.append(dict(self.layers))
        if FAULT != "pages are never freed":
            self.decoder.caches = [cache for cache in self.decoder.caches if cache is not self]
        if FAULT == "closing spoils the logits":
            self.decoder.latest[0][:] = 0
        super().close()


class PagedDecoder(ReferenceDecoder):
    def __init__(self, program, vocab_size, request):
        super().__init__(program, vocab_size, request.threads)
        self.caches, self.windows, self._batch_steps = [], program.windows, 0
        tokens = min(_MOST_TOKENS, request.kv_cache_bytes // self.info.cache_bytes_per_token)
        self._pages = _pages(tokens)
        self.info = attrs.evolve(
            self.info,
            features={*self.info.features, Feature.BATCH},
            capacity=tokens,
            max_step_tokens=200,
            max_sequences=12,
            ring_bytes=1024 * len(self.windows),
        )

    def new_cache(self, spec):
        self.caches.append(PagedCache(spec.adapter, spec.long_context, decoder=self))
        return self.caches[-1]

    def forward(self, steps):
        assert len(steps) <= self.info.max_sequences
        assert sum(len(step.tokens) for step in steps) <= self.info.max_step_tokens
        results = []
        for group in [[step] for step in steps] if FAULT == "a full pool is found half-way" else [steps]:
            self.require_pages(
                sum(_pages(s.cache.length + len(s.tokens)) - _pages(s.cache.length) for s in group)
            )
            results += map(self._advance, group)
        self._batch_steps = self._batch_steps + 1 if len(steps) > 1 else 0
        is_mixed = {
            "rows are mixed after a batch's eighth step": self._batch_steps > 8,
            "rows are mixed past a batch's eighth sequence": len(steps) > 8,
        }
        if is_mixed.get(FAULT) and results[-1].shape == results[-2].shape:
            results[-2:] = results[-1], results[-2]
        self.latest = results
        return results

    def require_pages(self, count):
        if count + sum(_pages(cache.length) for cache in self.caches) > self._pages:
            raise CacheFullError("The pool is full.")

    def _advance(self, step):
        cache = step.cache
        (logits,) = super().forward([step])
        cache.longest = max(cache.longest, cache.length)
        for layer, window in self.windows.items():
            cache.layers[layer] = _blanked(cache.layers[layer], 0, max(0, cache.min_length - window))
        if FAULT == "positions past 2,048 are lost":
            cache.layers.update({layer: _blanked(pair, 2048, None) for layer, pair in cache.layers.items()})
        if FAULT == "only 32 rows are right" and len(logits) > 32:
            logits[32:] = logits[31]
        return logits


def _pages(tokens):
    return -(-tokens // _PAGE)


def _blanked(keys_and_values, start, stop):
    copies = tuple(array.copy() for array in keys_and_values)
    for array in copies:
        array[:, start:stop] = 0
    return copies


class PagedBackend(ReferenceBackend):
    name = "paged"

    def devices(self):
        return [*super().devices(), Device(name="gpu", kind="gpu", description="NumPy too")]

    def create_engine(self, request):
        if FAULT == "the driver crashes" and not request.settings.self_check:
            os._exit(139)
        architecture, program = read_architecture(request), Operations()
        architecture.build(program)
        return DecoderEngine(request, lambda: PagedDecoder(program, architecture.vocab_size, request))


@hookimpl
def infermux_backends():
    return [PagedBackend()]
