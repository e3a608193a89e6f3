"""Sequences that are long, forked and batched, against each other and the reference backend."""

from contextlib import closing

import numpy as np
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES
from infermux_conformance.probes import Driver

IDS = np.random.default_rng(0).integers(0, 256, 900).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its second layer has a window that is wider than a slice of attention."""
    changes = FAMILIES["qwen2"] | {"sliding_window": 300, "max_position_embeddings": 1024}
    return write_checkpoint(tmp_path_factory.mktemp("long"), **changes)


@pytest.fixture
def driver(load, model):
    with closing(load(model, weights="float32")) as engine:
        yield (driver := Driver(engine))
        driver.close_all()


def test_a_row_in_a_batch_equals_its_run_alone_to_the_last_bit(driver):
    lengths = [1, 15, 16, 255, 257, 290, 600, 890, 7, 40]
    caches = [driver.new_cache() for _ in lengths]
    alone = []
    for cache, length in zip(caches, lengths, strict=True):
        driver.feed(cache, IDS[:length])
        alone.append(driver.feed(cache, [IDS[length]]))
        driver.truncate(cache, length)

    together = driver.forward(*((cache, [IDS[n]], 1) for cache, n in zip(caches, lengths, strict=True)))

    np.testing.assert_array_equal(together, alone)


def test_windows_hold_over_any_forks_rewinds_and_batches(driver, model):
    with infermux.load(model, backend="reference") as engine:
        expected = engine.create_session().next_logprobs(IDS)
    rng, sequences = np.random.default_rng(1), [[driver.new_cache(), 0]]
    for _ in range(150):
        cache, length = chosen = sequences[rng.integers(len(sequences))]
        if rng.random() < 0.4:
            sequences.append([driver.fork(cache), length])
        if rng.random() < 0.3 or length > 700:
            chosen[1] = driver.truncate(cache, int(length * rng.uniform(0.6, 1)))
        if len(sequences) > 5:
            driver.close(sequences.pop(rng.integers(6))[0])
        counts = [1] if rng.random() < 0.5 else [1, 3, 16, 90]
        batch = [
            (each, int(rng.choice(counts))) for each in sequences if each[1] < 800 and rng.random() < 0.7
        ]
        steps = [(cache, IDS[length : length + count], min(count, 3)) for (cache, length), count in batch]
        for (each, count), logits in zip(batch, driver.forward(*steps), strict=True):
            each[1] += count
            actual = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            np.testing.assert_allclose(actual, expected[each[1] - len(logits) : each[1]], atol=0.001)
