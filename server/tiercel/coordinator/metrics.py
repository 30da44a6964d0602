"""Prometheus metrics, aggregated in the coordinator so that they cover all API workers."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from tiercel.coordinator.activity import ActivityHistory
from tiercel.coordinator.state import CoordinatorState
from tiercel.rpc.nodes import INTER_TOKEN_BUCKETS, ReplicaReport, TokenTiming
from tiercel.store.audit import AuditRecord

if TYPE_CHECKING:
    from prometheus_client import Metric

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Both tables map a metric name to its help text and a function that returns its value.
_COUNTERS: dict[str, tuple[str, Callable[[AuditRecord], int | None]]] = {
    "prompt_tokens": ("Prompt tokens, including cached.", lambda record: record.prompt_tokens),
    "output_tokens": ("Generated tokens.", lambda record: record.output_tokens),
    "prefix_hits": ("Requests with a prefix cache hit.", lambda record: bool(record.cached_tokens)),
    "prefix_tokens_saved": ("Cached prompt tokens.", lambda record: record.cached_tokens),
}
_GAUGES: dict[str, tuple[str, Callable[[ReplicaReport], float]]] = {
    "running": ("Running sequences.", lambda report: report.running),
    "waiting": ("Waiting sequences.", lambda report: report.waiting),
    "kv_used_ratio": ("Fraction of the KV cache in use.", lambda report: report.kv_used),
}


class _Histogram:
    """Accepts the per-bucket counts that nodes send, which prometheus_client's class cannot."""

    def __init__(self, name: str, help_text: str, bounds: tuple[float, ...]) -> None:
        self._name, self._help_text, self._bounds = name, help_text, bounds
        self._counts: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(bounds) + 1))
        self._sums: defaultdict[str, float] = defaultdict(float)

    def observe_value(self, model: str, value: float) -> None:
        self._counts[model][bisect_left(self._bounds, value)] += 1
        self._sums[model] += value

    def merge_counts(self, model: str, counts: list[int], total: float) -> None:
        self._counts[model] = list(map(int.__add__, self._counts[model], counts))
        self._sums[model] += total

    def build_metric_family(self) -> "Metric":
        from prometheus_client.core import HistogramMetricFamily

        family = HistogramMetricFamily(f"tiercel_{self._name}", self._help_text, labels=["model"])
        for model, counts in self._counts.items():
            buckets = zip([*map(str, self._bounds), "+Inf"], accumulate(counts), strict=True)
            family.add_metric([model], list(buckets), self._sums[model])
        return family


class MetricsCollector:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self.history = ActivityHistory()
        self._request_counts: Counter[tuple[str, str, int | None]] = Counter()
        self._counters: dict[str, Counter[str]] = {name: Counter() for name in _COUNTERS}
        self._first_token_latency = _Histogram(
            "time_to_first_token_seconds", "Time from arrival to first token.", _LATENCY_BUCKETS
        )
        self._inter_token_latency = _Histogram(
            "inter_token_latency_seconds", "Time between a choice's tokens.", INTER_TOKEN_BUCKETS
        )
        self._request_latency = _Histogram(
            "request_seconds", "Time from arrival to completion.", _LATENCY_BUCKETS
        )

    def record_timing(
        self, record: AuditRecord, job_started_at: float, timing: TokenTiming
    ) -> None:
        if record.model and timing.first_token_seconds is not None:
            first_token_at = job_started_at + timing.first_token_seconds
            self.history.record_timing(record, first_token_at, timing)
            self._first_token_latency.observe_value(record.model, first_token_at - record.started)
            self._inter_token_latency.merge_counts(
                record.model, timing.inter_token_counts, timing.inter_token_seconds
            )

    def record_request(self, record: AuditRecord, route_template: str) -> None:
        """Count an ended request. Labels are route templates and served names, not client input."""
        self._request_counts[route_template, record.model or "", record.status] += 1
        if record.model and record.ended:
            self.history.record_request(record, record.ended)
            self._request_latency.observe_value(record.model, record.ended - record.started)
            for name, (_, get_value) in _COUNTERS.items():
                self._counters[name][record.model] += get_value(record) or 0

    def render_text(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator["Metric"]:
        """Yield all metric families. prometheus_client calls this method by name."""
        from prometheus_client.core import CounterMetricFamily

        labels = ["route", "model", "status"]
        family = CounterMetricFamily("tiercel_requests", "Requests that have ended.", labels=labels)
        for label_values, count in self._request_counts.items():
            family.add_metric(list(map(str, label_values)), count)
        yield family
        for name, (help_text, _) in _COUNTERS.items():
            family = CounterMetricFamily(f"tiercel_{name}", help_text, labels=["model"])
            for model, total in self._counters[name].items():
                family.add_metric([model], total)
            yield family
        yield self._first_token_latency.build_metric_family()
        yield self._inter_token_latency.build_metric_family()
        yield self._request_latency.build_metric_family()
        yield from self._collect_node_metrics()

    def _collect_node_metrics(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        node_manager, labels = self._state.node_manager, ["model", "version", "node"]
        labeled_reports = [
            ([deployment.model, deployment.version, replica.node.name], replica.report)
            for deployment in self._state.registry.deployments
            for replica in node_manager.get_ready_replicas(deployment)
        ]
        for name, (help_text, get_value) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"tiercel_{name}", help_text, labels=labels)
            for label_values, report in labeled_reports:
                gauge.add_metric(label_values, get_value(report))
            yield gauge
        counter = CounterMetricFamily("tiercel_preemptions", "Preempted sequences.", labels=labels)
        for label_values, report in labeled_reports:
            counter.add_metric(label_values, report.preemptions)
        yield counter
        gauge = GaugeMetricFamily("tiercel_node_up", "1 if the node responds.", labels=["node"])
        for node in node_manager.nodes:
            gauge.add_metric([node.name], node.state == "up")
        yield gauge
