"""What `/metrics` reports."""

import math

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from infermux.contract.metrics import PerfMetrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(f"infermux_{name}_seconds", help, labels, registry=registry, buckets=_SECONDS)

        self.admitted = Gauge("infermux_open_requests", "Requests that run or wait.", registry=registry)
        self.sessions = Gauge("infermux_open_sessions", "Sessions not yet closed.", registry=registry)
        self._requests = Counter("infermux_requests", "Requests.", ["route", "status"], registry=registry)
        self._tokens = Counter("infermux_tokens", "Tokens of finished replies.", ["kind"], registry=registry)
        self._duration = histogram("request_duration", "From the headers to the last byte.", "route")
        self.queue_time = histogram("queue", "The wait for one of max_sessions.")
        self._ttft = histogram("time_to_first_token", "From leaving the queue to the first token.")
        self._tpot = histogram("time_per_output_token", "Each reply's mean time for a later token.")

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._duration.labels(route).observe(seconds)

    def record_reply(self, metrics: PerfMetrics) -> None:
        self._tokens.labels("prompt").inc(metrics.num_input_tokens)
        self._tokens.labels("cached").inc(metrics.num_cached_tokens)
        self._tokens.labels("generated").inc(metrics.num_generated_tokens)
        for histogram, milliseconds in ((self._ttft, metrics.ttft.mean), (self._tpot, metrics.tpot.mean)):
            if not math.isnan(milliseconds):
                histogram.observe(milliseconds / 1000)
