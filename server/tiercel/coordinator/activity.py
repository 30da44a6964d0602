"""Recent request statistics for the console's charts, per server and per API key."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tiercel.rpc.control import Activity, ActivityInterval
from tiercel.rpc.nodes import PROGRESS_INTERVAL_SECONDS, ReplicaReport, TokenTiming
from tiercel.store.audit import AuditRecord

INTERVAL_SECONDS = 2
INTERVAL_COUNT = 90


class _Progress(NamedTuple):
    """The latest progress report of a running request."""

    reported_at: float
    output_tokens: int  # cumulative; already added to the intervals
    tokens_per_second: float  # since the previous report


class _TimeSeries:
    def __init__(self) -> None:
        self._intervals: dict[int, ActivityInterval] = {}  # by index since the Unix epoch
        self.progress: dict[str, _Progress] = {}  # by request id, until the request ends

    def get_interval(self, timestamp: float) -> ActivityInterval:
        index = _to_interval_index(timestamp)
        interval = self._intervals.get(index)
        if interval is None:
            interval = self._intervals[index] = ActivityInterval()
            if len(self._intervals) > INTERVAL_COUNT:
                del self._intervals[min(self._intervals)]
        return interval

    def split_range(self, start: float, end: float) -> Iterator[tuple[ActivityInterval, float]]:
        """Yield each interval that overlaps [start, end], with its fraction of that range."""
        first_index, last_index = _to_interval_index(start), _to_interval_index(end)
        if first_index >= last_index:
            yield self.get_interval(end), 1
            return
        for index in range(max(first_index, last_index - INTERVAL_COUNT + 1), last_index + 1):
            interval_start = index * INTERVAL_SECONDS
            overlap = min(end, interval_start + INTERVAL_SECONDS) - max(start, interval_start)
            yield self.get_interval(interval_start), overlap / (end - start)

    def add_output_tokens(self, token_count: int, start: float, end: float) -> None:
        for interval, fraction in self.split_range(start, end):
            interval.output_tokens += fraction * token_count

    def get_activity(self, scope: Literal["server", "key"], now: float) -> Activity:
        last_index = _to_interval_index(now)
        indices = range(last_index - INTERVAL_COUNT + 1, last_index + 1)
        intervals = [self._intervals.get(index) or ActivityInterval() for index in indices]
        token_rate = sum(progress.tokens_per_second for progress in self.progress.values())
        return Activity(scope, INTERVAL_SECONDS, intervals, token_rate)


class ActivityHistory:
    """Counts output tokens as nodes report them, and other statistics when a request ends."""

    def __init__(self) -> None:
        self._server_series = _TimeSeries()
        self._key_series: defaultdict[int, _TimeSeries] = defaultdict(_TimeSeries)
        # By request id, until `record_request` consumes the entry.
        self._timings: dict[str, tuple[float, TokenTiming]] = {}

    def record_timing(
        self, record: AuditRecord, first_token_at: float, timing: TokenTiming
    ) -> None:
        self._timings[record.request_id] = first_token_at, timing

    def record_progress(self, record: AuditRecord, output_tokens: int, now: float) -> None:
        """Add the tokens that a running request has generated since its previous report."""
        initial_progress = _Progress(now - PROGRESS_INTERVAL_SECONDS, 0, 0)
        for series in self._list_series(record):
            previous = series.progress.get(record.request_id, initial_progress)
            # A retry on another node restarts the count.
            token_count = max(0, output_tokens - previous.output_tokens)
            series.add_output_tokens(token_count, previous.reported_at, now)
            # Reports that were queued during a stall of this process arrive together.
            seconds = max(now - previous.reported_at, PROGRESS_INTERVAL_SECONDS)
            series.progress[record.request_id] = _Progress(
                now, output_tokens, token_count / seconds
            )

    def record_request(self, record: AuditRecord, ended_at: float) -> None:
        first_token_at, timing = self._timings.pop(record.request_id, (ended_at, None))
        for series in self._list_series(record):
            progress = series.progress.pop(record.request_id, _Progress(first_token_at, 0, 0))
            series.get_interval(ended_at).requests += 1
            for interval, fraction in series.split_range(record.started, first_token_at):
                interval.prompt_tokens += fraction * (record.prompt_tokens or 0)
            if timing is None:
                continue
            interval = series.get_interval(first_token_at)
            interval.first_tokens += 1
            interval.first_token_seconds += first_token_at - record.started
            series.add_output_tokens(
                max(0, (record.output_tokens or 0) - progress.output_tokens),
                max(first_token_at, progress.reported_at),
                ended_at,
            )
            for interval, fraction in series.split_range(first_token_at, ended_at):
                interval.gaps += fraction * sum(timing.inter_token_counts)
                interval.gap_seconds += fraction * timing.inter_token_seconds

    def record_load(self, reports: list[ReplicaReport], now: float) -> None:
        """Update the current interval's maximum queue lengths and KV cache usage."""
        interval = self._server_series.get_interval(now)
        interval.running = max(interval.running, sum(report.running for report in reports))
        interval.waiting = max(interval.waiting, sum(report.waiting for report in reports))
        interval.kv_used = max([interval.kv_used, *(report.kv_used for report in reports)])

    def get_server_activity(self, now: float) -> Activity:
        return self._server_series.get_activity("server", now)

    def get_key_activity(self, key_id: int, now: float) -> Activity:
        """Return one key's activity, without the queue and KV usage that reveal other keys'."""
        return self._key_series[key_id].get_activity("key", now)

    def _list_series(self, record: AuditRecord) -> list[_TimeSeries]:
        key_series = [self._key_series[record.key_id]] if record.key_id else []
        return [self._server_series, *key_series]


def _to_interval_index(timestamp: float) -> int:
    return int(timestamp // INTERVAL_SECONDS)
