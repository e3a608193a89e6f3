"""What only `onnxruntime` has: its rings, its cache's types, and its kernel for CPUs without VNNI."""

import numpy as np
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.probes import Driver, decoder_of
from infermux_onnxruntime.devices import opening

IDS = np.random.default_rng(0).integers(70, 90, 1500).tolist()
WINDOWED = {name: (FAMILIES | NEWER_FAMILIES)[name] for name in ("mistral", "gemma4", "lfm3", "gpt-oss")}


def load(model, **settings):
    return infermux.load(model, **{"backend": "onnxruntime", "weights": "float32", "threads": 1} | settings)


def exact_logprobs(model, ids):
    with infermux.load(model, backend="reference") as engine:
        driver = Driver(engine)
        (logits,) = driver.forward((driver.new_cache(), ids, len(ids)))
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("family", WINDOWED)
def test_rings_far_past_their_window(tmp_path, family):
    model = write_checkpoint(tmp_path, **WINDOWED[family], max_position_embeddings=2048)
    expected = exact_logprobs(model, IDS)

    def grow(count, *caches):
        ends = [cache.length + count for cache in caches]
        steps = [(cache, IDS[cache.length : end], 1) for cache, end in zip(caches, ends, strict=True)]
        for end, (logits,) in zip(ends, driver.forward(*steps), strict=True):
            np.testing.assert_allclose(logits - np.logaddexp.reduce(logits), expected[end - 1], atol=1e-3)

    with load(model) as engine:
        driver = Driver(engine)
        cache, short = driver.new_cache(), driver.new_cache()
        for count in (200, 256, 3, 400):  # The last is longer than a ring has room for.
            grow(count, cache)
        length, snapshot, fork = cache.length, cache.snapshot(), driver.fork(cache)
        for _ in range(300):
            grow(1, cache, short)
        for _ in range(300):
            grow(1, cache)
        assert sum(ring[cache.slot].nbytes for ring in cache._shelf.rings) == driver.info.ring_bytes
        assert length < cache.min_length <= cache.length - 64
        if not driver.info.state_bytes:
            assert driver.truncate(cache, least := cache.min_length) == least
            grow(2, cache)
        grow(100, fork)
        for restored in (cache, fork):
            restored.restore(snapshot, length)
            grow(5, restored)
        driver.close_all()


def test_short_sessions_are_not_charged_for_rings(tmp_path):
    model = write_checkpoint(tmp_path, **WINDOWED["mistral"], max_position_embeddings=2048)
    with load(model) as long, load(model, max_num_tokens=300) as short:
        assert (decoder_of(long).info.cache_bytes_per_token, decoder_of(short).info.ring_bytes) == (0, 0)


@pytest.mark.parametrize("family", ["mistral", "gemma4", "gpt-oss"])
def test_a_float16_cache(tmp_path, family):
    model, sizes = write_checkpoint(tmp_path, **WINDOWED[family]), []
    for cache_type in ("float32", "float16"):
        with load(model, kv_cache_type=cache_type, activation_data_type="float32") as engine:
            actual = engine.create_session().next_logprobs(IDS[:60])
            sizes.append(decoder_of(engine).info.cache_bytes_per_token + decoder_of(engine).info.ring_bytes)
    assert sizes[0] == 2 * sizes[1]
    assert np.median(np.abs(actual - exact_logprobs(model, IDS[:60]))) < 0.01


def test_an_int8_cache_is_refused(checkpoint):
    with pytest.raises(infermux.UnsupportedFeatureError, match="It has: default, float32, float16"):
        load(checkpoint, kv_cache_type="int8")


def test_our_int8_needs_no_safe_kernel_on_cpus_without_vnni(checkpoint, monkeypatch):
    def logprobs():
        with load(checkpoint, weights="int8") as engine:
            return engine.create_session().next_logprobs(IDS[:40])

    def open_with_safe_kernel(*arguments, bounds_pairs):
        assert bounds_pairs
        return opening.open_session(*arguments)

    actual = logprobs()
    monkeypatch.setattr(opening, "byte_products_saturate", lambda: True)
    monkeypatch.setattr("infermux_onnxruntime.engine.open_session", open_with_safe_kernel)
    np.testing.assert_allclose(actual, logprobs(), atol=1e-4)
