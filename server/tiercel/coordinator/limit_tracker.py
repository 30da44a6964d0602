"""Holds a transaction's rate limiters, and the token corrections for the next transaction."""

import sqlalchemy as sa

from tiercel.coordinator.audit_writer import AuditWriter
from tiercel.coordinator.rate_limiter import RateLimiter
from tiercel.coordinator.request_state import RequestState
from tiercel.store.keys import ApiKey


class LimitTracker:
    def __init__(self, audit_writer: AuditWriter) -> None:
        self._audit_writer = audit_writer
        self._limiters: dict[int, RateLimiter] = {}  # by key id
        self._token_corrections: dict[int, tuple[ApiKey, int]] = {}  # used minus reserved

    def begin_transaction(self) -> None:
        self._limiters = {}

    def get_limiter(self, connection: sa.Connection, key: ApiKey) -> RateLimiter:
        if key.id not in self._limiters:
            if key.concurrency:  # The limiter counts the running requests in the audit table.
                self._audit_writer.save_key_records(connection, key.id)
            self._limiters[key.id] = RateLimiter(connection, key)
        limiter = self._limiters[key.id]
        limiter.adjust_tokens(self._token_corrections.pop(key.id, (key, 0))[1])
        return limiter

    def correct_token_usage(self, request: RequestState) -> None:
        """Replace an ended request's token estimate with its actual usage."""
        if (key := request.key) and key.tokens_per_minute:
            used_tokens = (request.record.prompt_tokens or 0) + (request.record.output_tokens or 0)
            correction = self._token_corrections.get(key.id, (key, 0))[1]
            correction += used_tokens - request.reserved_tokens
            self._token_corrections[key.id] = key, correction

    def save_limiters(self, connection: sa.Connection) -> None:
        for key, _ in list(self._token_corrections.values()):
            self.get_limiter(connection, key)  # applies the correction
        for limiter in self._limiters.values():
            limiter.save_buckets()
