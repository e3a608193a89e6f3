from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infermux import ConfigError
from infermux.contract.settings import SamplingOptions
from infermux.sampling.filters import survivors
from infermux.sampling.sampler import Sampler

LOGITS = np.log(np.array([0.4, 0.3, 0.2, 0.1], np.float32))


def shares(count=4000, **options):
    sampler = Sampler(SamplingOptions(**options), seed=0)
    counts = Counter(sampler.sample(LOGITS) for _ in range(count))
    return [counts[token] / count for token in range(4)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"temperature": 1, "top_k": 2}, [4 / 7, 3 / 7, 0, 0]),
        ({"temperature": 1, "logit_bias": {0: -np.inf}}, [0, 3 / 6, 2 / 6, 1 / 6]),
        ({"temperature": 1e300}, [0.25] * 4),
    ],
)
def test_draws_follow_the_distribution(options, expected):
    assert shares(**options) == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("options", [{"top_k": 2, "top_p": 0.5}, {"top_p": 0}, {"temperature": 1e-300}])
def test_always_the_first(options):
    assert shares(200, **{"temperature": 1} | options) == [1, 0, 0, 0]


def test_penalties():
    def pick(logits, **options):
        return Sampler(SamplingOptions(**options), seed=0, history=[0, 1, 1], reply=[1, 1]).sample(
            np.float32(logits)
        )

    assert [pick([2, 0, 1.1], repetition_penalty=p) for p in (1.5, 2)] == [0, 2]
    assert [pick([-1, -9, -1.9], repetition_penalty=p) for p in (1.5, 2)] == [0, 2]
    assert [pick([0, 1, 0], presence_penalty=p) for p in (0.9, 1.1)] == [1, 0]
    assert [pick([0, 1, 0], frequency_penalty=p) for p in (0.4, 0.6)] == [1, 0]
    with pytest.raises(ConfigError, match="no token"):
        pick([0, 1], logit_bias={0: -np.inf, 1: -np.inf})


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 99), st.integers(0, 300), st.floats(0.01, 0.99), st.floats(0, 0.5), st.floats(0.2, 8))
def test_filters_equal_a_full_sort(seed, top_k, top_p, min_p, spread):
    scores = np.random.default_rng(seed).normal(0, spread, 200).astype(np.float32)
    scores -= scores.max()
    order = np.argsort(-scores)[: top_k or None]
    probabilities = np.exp(scores[order].astype(float))
    mass_before = (np.cumsum(probabilities) - probabilities) / probabilities.sum()
    expected = order[(mass_before < top_p) & (probabilities >= min_p)]
    assert survivors(scores, SamplingOptions(top_k=top_k, top_p=top_p, min_p=min_p)).tolist() == sorted(
        expected
    )


def test_rounding_noise_changes_no_draw():
    rng = np.random.default_rng(0)
    ours, theirs = (Sampler(SamplingOptions(temperature=1), seed=1) for _ in range(2))
    for _ in range(300):
        logits = rng.normal(0, 2, 5000).astype(np.float32)
        assert ours.sample(logits) == theirs.sample(logits + rng.normal(0, 1e-4, 5000).astype(np.float32))
