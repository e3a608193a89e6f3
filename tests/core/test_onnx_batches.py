"""ONNX Runtime's caches move between shelves as batches form and part. No move may change a result."""

import numpy as np
import pytest

import infermux
from infermux_conformance.probes import Driver
from infermux_onnxruntime.decode.shelf import Shelf


@pytest.fixture
def load(checkpoint):
    return lambda **more: infermux.load(
        checkpoint, backend="onnxruntime", device="cpu", weights="float32", threads=1, **more
    )


@pytest.mark.parametrize("kv_cache_bytes", [None, 300_000])
def test_any_changing_batch_gives_the_logits_of_runs_alone(load, kv_cache_bytes):
    random = np.random.default_rng(0)
    with load(kv_cache_bytes=kv_cache_bytes) as engine:
        driver, histories = Driver(engine), {}
        for _ in range(60):
            caches = list(histories)
            action = random.choice(["new", "fork", "cut", "close"]) if len(caches) > 3 else "new"
            chosen = caches[random.integers(len(caches))] if caches else None
            if action == "new":
                ids = random.integers(200, size=random.choice([1, 3, 140, 300])).tolist()
                driver.feed(cache := driver.new_cache(), ids)
                histories[cache] = ids
            elif action == "fork":
                histories[driver.fork(chosen)] = list(histories[chosen])
            elif action == "cut":
                del histories[chosen][driver.truncate(chosen, len(histories[chosen]) // 2) :]
            else:
                driver.close(chosen)
                del histories[chosen]
            steps = [
                (cache, random.integers(200, size=random.choice([1, 1, 1, 1, 2])).tolist(), 1)
                for cache in histories
                if random.random() < 0.7
            ]
            results = driver.forward(*steps)
            for cache, tokens, _ in steps:
                histories[cache] += tokens
            for (cache, *_), logits in list(zip(steps, results, strict=True))[:: 1 + len(steps) // 3]:
                expected = driver.feed(alone := driver.new_cache(), histories[cache])
                driver.close(alone)
                np.testing.assert_allclose(logits, expected, atol=0.001)
        driver.close_all()


def test_a_steady_batch_is_one_run_and_copies_nothing(load, monkeypatch):
    with load() as engine:
        driver, runs = Driver(engine), []
        caches = [driver.new_cache() for _ in range(8)]
        for length, cache in enumerate(caches, 1):
            driver.feed(cache, [5] * length)
        driver.forward(*((cache, [6], 1) for cache in caches))
        session = driver.decoder._session
        run = session.run_with_iobinding
        monkeypatch.setattr(session, "run_with_iobinding", lambda binding: runs.append(run(binding)))
        monkeypatch.delattr(Shelf, "copy")
        for _ in range(10):
            driver.forward(*((cache, [7], 1) for cache in reversed(caches)))
        assert len(runs) == 10
        driver.close_all()
