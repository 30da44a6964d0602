"""Fills in audit records, and buffers them until the next admission transaction."""

import logging
import time
from collections.abc import Container

import sqlalchemy as sa

from tiercel.coordinator.auth_failures import AuthFailureAggregator
from tiercel.coordinator.request_state import RequestState
from tiercel.process.logs import redact_keys
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST, Failure
from tiercel.rpc.nodes import ReportCompletion
from tiercel.store import audit
from tiercel.store.audit import AuditRecord
from tiercel.store.database import sanitize_text

_MAX_TEXT_LENGTH = 1000
_LOGGED_FIELDS = (
    *("request_id", "route", "status", "outcome", "code", "model", "version", "adapter", "node"),
    *("prompt_tokens", "cached_tokens", "output_tokens"),
)
_log = logging.getLogger("tiercel.requests")


class AuditWriter:
    def __init__(self) -> None:
        self._auth_failures = AuthFailureAggregator()
        self._staged_records: dict[str, AuditRecord] = {}  # by request id
        self._late_completions: list[ReportCompletion] = []

    def stage_record(self, record: AuditRecord) -> None:
        self._staged_records[record.request_id] = record

    def unstage_record(self, request_id: str) -> None:
        self._staged_records.pop(request_id, None)

    def stage_ended_request(self, request: RequestState) -> None:
        """Stage and log the record, unless it is merged into an authentication failure summary."""
        record = request.record
        if request.auth_failed:
            record = self._auth_failures.aggregate_record(record)
        self.stage_record(record)
        if record is request.record:
            _log_request(request)

    def stage_late_completion(self, report: ReportCompletion) -> None:
        """Stage the report of a request that another coordinator may have begun."""
        self._late_completions.append(report)

    def save_key_records(self, connection: sa.Connection, key_id: int) -> None:
        records = (record for record in self._staged_records.values() if record.key_id == key_id)
        audit.save_records(connection, records)

    def save_records(self, connection: sa.Connection, active_request_ids: Container[str]) -> None:
        """Write the staged records. They remain staged in case the transaction fails."""
        for report in self._late_completions:
            if report.request_id in active_request_ids:
                continue
            record = audit.find_record(connection, report.request_id)
            if record and record.outcome in ("running", "lost"):
                result = report.failure or Failure(200, "")
                record_usage(record, report)
                record_outcome(record, result.status, result.code, result.message or None)
                self._staged_records.setdefault(record.request_id, record)
        audit.save_records(connection, self._staged_records.values())

    def clear_staged(self) -> None:
        """Call this after the transaction that ran `save_records` commits."""
        self._staged_records, self._late_completions = {}, []


def to_audit_text(text: str | None) -> str | None:
    return text and sanitize_text(redact_keys(text), _MAX_TEXT_LENGTH)


def record_usage(record: AuditRecord, report: ReportCompletion) -> None:
    record.prompt_tokens = report.usage.prompt_tokens
    record.cached_tokens = report.usage.cached_tokens
    record.output_tokens = report.usage.output_tokens
    record.prompt, record.reply = report.prompt, report.reply


def record_outcome(record: AuditRecord, status: int, code: str | None, error: str | None) -> None:
    record.ended, record.status, record.code = time.time(), status, code
    record.error = to_audit_text(error)
    if status == CLIENT_CLOSED_REQUEST:
        record.outcome = "cancelled"
    elif status < 400:
        record.outcome = "ok"
    elif status < 500 or code == "queue_full" or (status == 503 and not record.attempts):
        record.outcome = "refused"
    else:
        record.outcome = "failed"


def _log_request(request: RequestState) -> None:
    record = request.record
    fields = {name: getattr(record, name) for name in _LOGGED_FIELDS}
    fields["key"] = request.key.name or None if request.key else None
    fields["seconds"] = round(time.time() - record.started, 3)
    # Only server errors are logged, because a client error may quote the prompt.
    fields["error"] = record.error if record.outcome == "failed" else None
    _log.info("request", extra={"fields": fields})
