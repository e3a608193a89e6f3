"""PerfMetrics"""

import json
import math
import time

import pytest

from infermux_conformance.clauses import DECODER, clause
from infermux_conformance.probes import spying
from infermux_conformance.subject import PROMPT


@clause("M1")
def test_counts(subject):
    """It counts the tokens added since the last reply, and those generated for all candidates."""
    session = subject.session()
    metrics = session.predict(max_new_tokens=3).metrics
    assert (metrics.num_input_tokens, metrics.num_cached_tokens) == (session.size_in_tokens(PROMPT), 0)
    assert metrics.num_generated_tokens == sum(metrics.raw.batch_sizes) == 3
    session.add_query_chunk("\n\n")
    session.prefill()
    metrics = session.predict(max_new_tokens=3, num_responses=2).metrics
    assert (metrics.num_input_tokens, metrics.num_generated_tokens) == (2, 6)
    assert metrics.num_cached_tokens == (2 if DECODER in subject.declared else 0)


@clause("M2")
def test_times_are_measured(subject):
    """Times are milliseconds that really passed: the steps fit inside the call, and the runtime's inside
    each."""
    session = subject.session()
    started = time.perf_counter()
    metrics = session.predict(max_new_tokens=8).metrics
    elapsed = (time.perf_counter() - started) * 1000
    raw = metrics.raw
    assert 0 < metrics.inference_duration.mean <= metrics.generate_duration.mean <= elapsed
    assert all(
        0 < inner <= outer for inner, outer in zip(raw.token_infer_durations, raw.durations, strict=True)
    )
    assert len(set(raw.durations)) > 1, "every step took exactly as long"
    assert raw.new_token_times[-1] == pytest.approx(sum(raw.durations))
    assert metrics.ttft.mean == raw.durations[0]
    assert metrics.tpot.mean == pytest.approx(sum(raw.durations[1:]) / 7)
    assert metrics.throughput.mean == pytest.approx(1000 / metrics.tpot.mean)
    assert metrics.load_time > 0
    assert metrics.tokenization_duration.mean > 0


@clause("M3", DECODER)
def test_a_slow_runtime_shows(subject, engine):
    """Time in the runtime shows in TTFT, TPOT and IPOT."""
    with spying(engine) as spy:
        spy.before = lambda: time.sleep(0.03)
        metrics = subject.session().predict(max_new_tokens=3).metrics
    assert min(metrics.ttft.mean, metrics.tpot.mean, metrics.ipot.mean) >= 29


@clause("M4")
def test_the_callers_time_is_left_out(subject):
    """Time that the caller spends between chunks is left out."""
    pause = max(0.5, subject.session().predict(max_new_tokens=12).metrics.generate_duration.mean * 5 / 1000)
    stream = subject.session().stream(max_new_tokens=12)
    next(stream)
    time.sleep(2 * pause)
    assert max(list(stream)[-1].response.metrics.raw.durations) < pause * 1000


@clause("M5")
def test_pooling_and_json(subject):
    """Metrics pool with `+`, where no call's first step counts as a later one. Without samples a statistic is
    NaN, and `null` in JSON."""
    one, three = (subject.session().predict(max_new_tokens=count).metrics for count in (1, 3))
    assert math.isnan(one.tpot.mean)
    assert json.loads(json.dumps(one.to_dict(), allow_nan=False))["tpot"]["mean"] is None
    pooled = three + one
    assert (pooled.num_generated_tokens, three.num_generated_tokens) == (4, 3)
    assert pooled.tpot == three.tpot
    assert pooled.ttft.mean == pytest.approx((one.ttft.mean + three.ttft.mean) / 2)
