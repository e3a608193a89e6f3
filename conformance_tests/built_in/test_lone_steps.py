"""Each backend has a short way from one token to the next. Nothing that comes between may mislead it."""

import numpy as np

import infermux
from infermux_conformance.probes import Driver


def test_runs_of_single_tokens_between_forks_cuts_and_other_sequences(runtime, checkpoint):
    random = np.random.default_rng(0)
    with (
        infermux.load(checkpoint, backend=runtime, device="cpu", weights="float32") as engine,
        infermux.load(checkpoint, backend="reference") as oracle,
    ):
        driver, expected = Driver(engine), Driver(oracle)
        pairs = [(driver.new_cache(), expected.new_cache(), [])]
        for _ in range(40):
            cache, twin, history = pair = pairs[random.integers(len(pairs))]
            for token in random.integers(200, size=random.choice([1, 2, 5, 70])).tolist():
                actual = driver.feed(cache, [token])
                np.testing.assert_allclose(actual, expected.feed(twin, [token]), atol=0.001)
                history.append(token)
            match random.choice(["fork", "cut", "replace"]):
                case "fork":
                    pairs.append((driver.fork(cache), expected.fork(twin), list(history)))
                case "cut":
                    del history[driver.truncate(cache, max(1, len(history) - 3)) :]
                    expected.truncate(twin, len(history))
                case "replace":
                    driver.close(cache)
                    pairs[pairs.index(pair)] = (driver.new_cache(), expected.new_cache(), [])
        driver.close_all()
        expected.close_all()
