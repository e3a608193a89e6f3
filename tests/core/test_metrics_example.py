import json
import math

import pytest

from infermux import GenerationMetrics, MeanStd, PerfMetrics

STEPS = [(100, 90, 1), (10, 8, 1), (20, 18, 2), (30, 28, 1)]


def near(statistic, mean, std):
    return (statistic.mean, statistic.std) == pytest.approx((mean, std), abs=5e-4)


def test_one_call():
    metrics = GenerationMetrics.of_call(STEPS)
    assert isinstance(metrics, PerfMetrics)
    assert metrics.num_generated_tokens == 5
    assert metrics.raw.new_token_times == [100, 110, 130, 160]
    assert near(metrics.ttft, 100, 0)
    assert near(metrics.tpot, 15, 8.660)
    assert near(metrics.ipot, 13.5, 8.382)
    assert near(metrics.throughput, 66.667, 38.490)
    assert near(metrics.inference_duration, 144, 0)
    assert metrics.to_dict()["tpot"] == pytest.approx(
        {"mean": 15, "std": 8.660, "p50": 10, "p90": 24, "p99": 29.4}, abs=5e-4
    )


def test_pooling():
    first = GenerationMetrics.of_call(
        STEPS, load_time=5, num_input_tokens=2, grammar_compiler_init_times={"a": 1}
    )
    second = GenerationMetrics.of_call(
        [(50, 40, 1), (20, 19, 1)], load_time=3, grammar_compiler_init_times={"b": 2}
    )
    second.raw.grammar_compile_times += [1.0, 3.0]
    pooled = first + second
    assert first.num_generated_tokens == 5
    assert near(pooled.tpot, 16, 8)
    assert near(pooled.throughput, 62.5, 31.25)
    assert (pooled.load_time, pooled.num_input_tokens, pooled.num_generated_tokens) == (5, 2, 7)
    assert pooled.grammar_compiler_init_times == {"a": 1, "b": 2}
    assert (pooled.grammar_compile_time.min, pooled.grammar_compile_time.max) == (1, 3)
    assert first.add(second) is first
    assert first == pooled
    assert first.add(first).raw.steps_per_call == [4, 2, 4, 2]


def test_empty_metrics_are_the_identity():
    empty, metrics = GenerationMetrics(), GenerationMetrics.of_call(STEPS, load_time=1)
    assert empty + metrics == metrics + empty == metrics
    assert all(math.isnan(statistic.mean) for statistic in (empty.ttft, empty.throughput, MeanStd.of([])))
    plain = json.loads(json.dumps(empty.to_dict(), allow_nan=False))
    assert plain["grammar_compile_time"] == dict.fromkeys(["mean", "std", "min", "max"])
