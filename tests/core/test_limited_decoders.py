"""The toolkit over decoders with fewer features and tighter limits: slower, never different."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest

import infermux
from infermux import Feature
from infermux_conformance.probes import spying
from infermux_reference.decoder import ReferenceCache, ReferenceDecoder

PROMPTS = [f"{letter} Hello world, the ferry to the island" for letter in "bcde"]


def converse(engine, prompt):
    session = engine.create_session(temperature=1, seed=1)
    session.add_query_chunk(prompt)
    session.predict(max_new_tokens=6, num_responses=2, ignore_eos=True)
    clone = session.clone()
    clone.rewind(len(clone.token_ids) - 9)
    clone.add_query_chunk(" north light")
    clone.predict(max_new_tokens=6, ignore_eos=True)
    return clone.token_ids, session.next_logprobs([5, 6, 7]).argmax(axis=-1).tolist()


@pytest.fixture(scope="module")
def expected(checkpoint):
    with infermux.load(checkpoint, backend="reference") as engine:
        return [converse(engine, prompt) for prompt in PROMPTS]


@pytest.fixture
def limited(checkpoint, monkeypatch):
    """Loads the reference backend with changed `DecoderInfo`. It fails if the toolkit oversteps that."""
    initialise, forward, fork = ReferenceDecoder.__init__, ReferenceDecoder.forward, ReferenceCache.fork

    def load(pool=10**6, **changes):
        caches = {}

        def require_room(more):
            if sum(cache.length for cache in caches.values() if cache.layers) + more > pool:
                raise infermux.CacheFullError("full")

        def changed(self, *arguments):
            initialise(self, *arguments)
            self.info = attrs.evolve(self.info, **changes)

        def checked(self, steps):
            info, total = self.info, sum(len(step.tokens) for step in steps)
            assert len(steps) <= (info.max_sequences if Feature.BATCH in info.features else 1)
            assert total <= (info.max_step_tokens or total)
            for step in steps:
                assert step.logit_rows <= 1 or Feature.MULTI_ROW_LOGITS in info.features
                assert not (info.prefill_from_zero and step.cache.length and len(step.tokens) > 1)
                caches[id(step.cache)] = step.cache
            require_room(total)
            return forward(self, steps)

        def forked(self):
            require_room(self.length)
            twin = fork(self)
            caches[id(twin)] = twin
            return twin

        monkeypatch.setattr(ReferenceDecoder, "__init__", changed)
        monkeypatch.setattr(ReferenceDecoder, "forward", checked)
        monkeypatch.setattr(ReferenceCache, "fork", forked)
        return infermux.load(checkpoint, backend="reference")

    return load


@pytest.mark.parametrize(
    "limits",
    [
        {"features": ()},
        {"max_step_tokens": 3},
        {"prefill_from_zero": True},
        {"prefill_from_zero": True, "max_step_tokens": 8},
        {"features": set(Feature), "max_sequences": 3, "max_step_tokens": 7},
        {"pool": 40, "capacity": 40},
        {"pool": 40, "capacity": 40, "features": set(Feature), "max_step_tokens": 4},
    ],
)
def test_replies_are_the_same(expected, limited, limits):
    with limited(**limits) as engine, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: converse(engine, prompt), PROMPTS)) == expected


def test_a_truncate_that_keeps_less_is_made_up_for(expected, limited, monkeypatch):
    truncate = ReferenceCache.truncate
    monkeypatch.setattr(ReferenceCache, "truncate", lambda self, length: truncate(self, length // 8 * 8))
    with limited() as engine:
        assert converse(engine, PROMPTS[0]) == expected[0]


def test_a_pool_too_small_for_one_session_is_an_error(limited):
    with limited(pool=4) as engine, pytest.raises(infermux.CacheFullError):
        converse(engine, PROMPTS[0])


def test_settings_past_the_decoders_limits_are_refused(checkpoint):
    for settings in (
        {"max_num_tokens": 513},
        {"max_num_tokens": 100, "kv_cache_bytes": 9000},
        {"kv_cache_bytes": 1},
    ):
        with pytest.raises(infermux.ConfigError, match="does not fit"):
            infermux.load(checkpoint, backend="reference", **settings)


def test_candidates_share_their_steps(limited):
    with limited(features=set(Feature)) as engine, spying(engine) as spy:
        session = engine.create_session()
        session.add_tokens([5, 6])
        metrics = session.predict(max_new_tokens=3, num_responses=4, ignore_eos=True).metrics
    assert spy.calls == [[2], [1] * 4, [1] * 4]
    assert metrics.inference_duration.mean <= metrics.generate_duration.mean


def test_a_dropped_engine_ends_its_thread(checkpoint):
    engine = infermux.load(checkpoint, backend="reference")
    with spying(engine) as spy:
        converse(engine, "b" * 9)
    (worker,) = spy.threads
    del engine
    gc.collect()
    worker.join(30)
    assert worker not in threading.enumerate()
