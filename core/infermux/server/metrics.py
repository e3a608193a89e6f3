"""What `/metrics` reports."""

import math

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from infermux.contract.metrics import PerfMetrics
from infermux.server.pool import Slot
from infermux.server.visit import Visit

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"infermux_{name}", help, labels, registry=registry)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"infermux_{name}", help, labels, registry=registry)

        def histogram(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(f"infermux_{name}_seconds", help, labels, registry=registry, buckets=_SECONDS)

        self.admitted = gauge("open_requests", "Requests that run or wait.")
        self.held_bytes = gauge("held_bytes", "What their inputs count against max_held_bytes.")
        self.sessions = gauge("open_sessions", "Sessions not yet closed.")
        self._loaded_bytes = gauge("loaded_bytes", "What a model counts against max_loaded_bytes.", "model")
        self._loads = gauge("model_loads", "How often a model has been loaded.", "model")
        self._requests = counter("requests", "Requests.", "route", "status", "model")
        self._tokens = counter("tokens", "Tokens of finished replies.", "kind", "model")
        self._duration = histogram("request_duration", "From the headers to the last byte.", "route", "model")
        self.queue_time = histogram("queue", "The wait for one of max_sessions.")
        self._ttft = histogram("time_to_first_token", "From leaving the queue to the first token.", "model")
        self._tpot = histogram("time_per_output_token", "Each reply's mean time for a later token.", "model")

    def watch(self, slot: Slot) -> None:
        self._loaded_bytes.labels(slot.name).set_function(lambda: slot.loaded_bytes)
        self._loads.labels(slot.name).set_function(lambda: slot.loads)
        for histogram in (self._ttft, self._tpot):
            histogram.labels(slot.name)

    def record_request(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status, model).inc()
        self._duration.labels(route, model).observe(seconds)

    def record_tokens(self, visit: Visit, **counts: int) -> None:
        visit.tokens.update(counts)
        for kind, count in counts.items():
            self._tokens.labels(kind, visit.model).inc(count)

    def record_times(self, visit: Visit, metrics: PerfMetrics) -> None:
        for histogram, milliseconds in ((self._ttft, metrics.ttft.mean), (self._tpot, metrics.tpot.mean)):
            if not math.isnan(milliseconds):
                histogram.labels(visit.model).observe(milliseconds / 1000)
