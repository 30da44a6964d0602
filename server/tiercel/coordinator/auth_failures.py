"""Bounds the audit records and log lines that clients without a valid key can cause."""

import secrets
from collections import Counter

from tiercel.store.audit import AuditRecord

WINDOW_SECONDS = 60
MAX_RECORDS_PER_CALLER = 20  # per window; a caller is a (client address, key id) pair
MAX_RECORDS = 100  # per window, for all callers


class AuthFailureAggregator:
    def __init__(self) -> None:
        self._window_start = 0.0
        self._record_counts: Counter[tuple[str, int | None]] = Counter()
        self._summary: AuditRecord | None = None

    def aggregate_record(self, record: AuditRecord) -> AuditRecord:
        """Return the record to save for a failure: `record`, or the summary of its window."""
        if abs(record.started - self._window_start) >= WINDOW_SECONDS:
            self._window_start, self._record_counts, self._summary = record.started, Counter(), None
        caller, counts = (record.client, record.key_id), self._record_counts
        if counts[caller] < MAX_RECORDS_PER_CALLER and counts.total() < MAX_RECORDS:
            counts[caller] += 1
            return record
        summary = self._summary = self._summary or AuditRecord(
            request_id=secrets.token_hex(12),
            started=record.started,
            server=record.server,
            client="*",
            route="*",
            outcome="refused",
            status=401,
            code="auth_failures_aggregated",
        )
        summary.attempts += 1
        summary.ended = record.ended
        summary.error = (
            f"{summary.attempts} more requests failed authentication, "
            f"the last from {record.client}."
        )
        return summary
