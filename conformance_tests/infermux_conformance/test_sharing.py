"""Adapters and shared prefixes"""

import gc
import weakref

import numpy as np
import pytest

import infermux
from infermux import Feature
from infermux_conformance.adapters import write_adapter
from infermux_conformance.clauses import DECODER, clause, not_applicable
from infermux_conformance.probes import bytes_for, decoder_of, replays_from_snapshots, spying


def _reply(engine, ids, **options):
    with engine.create_session(**options) as session:
        session.add_tokens(ids)
        return session.predict(max_new_tokens=6, logprobs=0)


@clause("P1", DECODER, Feature.FORK, Feature.REWIND)
def test_prefix_hit(subject):
    """A prompt that starts as another session's did, open or closed, computes only its rest, and has the same
    reply. With recurrent state, it may replay from the nearest snapshot."""
    shared = subject.tokens(100, seed=11)
    with subject.load() as engine:
        first = engine.create_session()
        first.add_tokens(shared + subject.tokens(40, seed=1))
        first.prefill()
        for seed in (2, 3):
            ids = shared + subject.tokens(5, seed)
            with spying(engine) as spy:
                response = _reply(engine, ids)
            # A runtime may keep whole blocks only. A snapshot stands where two prompts have parted before.
            least = 0 if replays_from_snapshots(engine) and seed == 2 else 64
            assert least <= response.metrics.num_cached_tokens == len(ids) + 5 - spy.computed
            subject.assert_greedy(ids, response)
            first.close()


@clause("P2", DECODER)
def test_prefix_bound(subject):
    """Closed sessions leave at most `prefix_cache_bytes` behind, and with 0 nothing is shared."""
    prompts = [subject.tokens(60, seed) for seed in range(20, 25)]
    for tokens in (0, 140):
        size = bytes_for(decoder_of(subject.engine).info, tokens=tokens, caches=tokens // 60)
        with subject.load(prefix_cache_bytes=size) as engine:
            decoder, caches = decoder_of(engine), []
            decoder.new_cache = _recording(decoder.new_cache, caches)
            for ids in prompts:
                _reply(engine, ids)
            gc.collect()
            assert sum(cache() is not None for cache in caches) <= tokens // 60
            assert _reply(engine, prompts[0]).metrics.num_cached_tokens == 0


def _recording(new_cache, caches):
    return lambda spec: caches.append(weakref.ref(cache := new_cache(spec))) or cache


@clause("P3", DECODER)
def test_adapters(subject, tmp_path):
    """One prompt under one adapter, another and none equals each cold run, in clones too: no cache is shared
    across adapters. An adapter of another rank is refused by name."""
    try:
        engine = subject.load(supported_lora_ranks=[4])
    except infermux.UnsupportedFeatureError as error:
        not_applicable(f"the backend refuses adapters: {error}")
    paths = [*(write_adapter(tmp_path / str(seed), subject.checkpoint, seed=seed) for seed in (1, 2)), None]
    ids, scored = subject.tokens(70), subject.tokens(32, seed=1)
    cold = infermux.load(
        subject.checkpoint, backend="reference", supported_lora_ranks=[4], prefix_cache_bytes=0
    )
    with engine, cold:
        previous = engine.create_session(lora_path=paths[1])
        previous.add_tokens(ids)
        expected = []
        for path in paths:
            oracle, fresh = (e.create_session(lora_path=path) for e in (cold, engine))
            for session in (oracle, fresh):
                session.add_tokens(ids)
            expected.append(oracle.next_logprobs(scored))
            previous = previous.clone(lora_path=path)
            for session in (fresh, previous):
                session.prefill()
                errors = [np.abs(session.next_logprobs(scored) - other).mean() for other in expected]
                assert errors[-1] < (0.001 if subject.exact else 0.2)
                assert all(error > 3 * errors[-1] + 0.01 for error in errors[:-1])
        with pytest.raises(infermux.InfermuxError, match="supported_lora_ranks"):
            engine.create_session(lora_path=write_adapter(tmp_path / "wide", subject.checkpoint, r=8))
