"""The reference backend with one deliberate fault, which the variable FAULT names."""

import os
import threading

import attrs
import pytest

from infermux.plugin import CacheSpec, DecoderEngine, Feature, hookimpl, read_architecture
from infermux_reference.backend import ReferenceBackend
from infermux_reference.decoder import ReferenceCache, ReferenceDecoder
from infermux_reference.operations import NumpyOperations

FAULT = os.environ.get("FAULT")
_hoard = []


class FaultyCache(ReferenceCache):
    def fork(self):
        return attrs.evolve(self) if FAULT == "fork shares memory" else super().fork()

    def truncate(self, length):
        super().truncate(length + (FAULT == "truncate is off by one"))
        return length


class FaultyDecoder(ReferenceDecoder):
    def new_cache(self, spec: CacheSpec):
        cache = FaultyCache(spec.adapter, spec.long_context)
        if FAULT == "state leaks between sessions":
            cache.layers = vars(self).setdefault("shared", {})
        if FAULT == "closed caches are kept":
            _hoard.append(cache)
        return cache

    def forward(self, steps):
        for step in steps:
            if FAULT == "wrong positions after a chunk" and step.cache.length and len(step.tokens) > 1:
                step.cache.length -= 1
        results = super().forward(steps)
        if FAULT == "rows in reverse":
            return [logits[::-1] for logits in results]
        return results[::-1] if FAULT == "a batch in reverse" else results


class FaultySession(DecoderEngine.session_type):
    def predict(self, **request):
        if FAULT == "a skip":
            pytest.skip("not today")
        if FAULT == "top_p is ignored":
            request.pop("top_p", None)
        try:
            response = super().predict(**request)
        except Exception as error:
            raise (error.__cause__ or error if FAULT == "a bare runtime exception" else error) from None
        if FAULT == "invented metrics":
            raw = response.metrics.raw
            raw.durations = raw.token_infer_durations = [10.0] * len(raw.durations)
        return response

    def stream(self, **request):
        stream = super().stream(**request)
        return (chunk for chunk in stream if not chunk.done) if FAULT == "the last chunk is lost" else stream

    def cancel(self):
        if FAULT != "cancel does nothing":
            super().cancel()

    def clone(self, **options):
        return self if FAULT == "a clone is the same session" else super().clone(**options)


class FaultyEngine(DecoderEngine):
    session_type = FaultySession


class FaultyBackend(ReferenceBackend):
    name = "faulty"

    def create_engine(self, request):
        if FAULT == "max_num_tokens is ignored":
            request = attrs.evolve(request, settings=attrs.evolve(request.settings, max_num_tokens=None))
        if FAULT == "it crashes on Gemma" and "gemma" in request.model.read_json("config.json")["model_type"]:
            raise KeyError("query_norm")
        if FAULT == "a thread leaks":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        architecture, program = read_architecture(request), NumpyOperations()
        architecture.build(program)
        decoder = FaultyDecoder(program, architecture.vocab_size, request.threads)
        decoder.info = attrs.evolve(decoder.info, features=set(Feature))
        if FAULT == "weights are ignored" and request.settings.weights != "auto":
            decoder.info = attrs.evolve(decoder.info, weights=request.settings.weights)
        engine = FaultyEngine(request, lambda: decoder)
        if FAULT == "the device is misreported":
            engine.info = attrs.evolve(engine.info, device="cuda")
        return engine


@hookimpl
def infermux_backends():
    return [FaultyBackend()]
