"""Limits access to a failing database, because each attempt can block the loop for seconds."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from tiercel.errors import ApiError
from tiercel.store.database import Database, format_database_error

_MIN_COOLDOWN_SECONDS = 0.25
_RECENT_FAILURE_SECONDS = 1.5  # must exceed the interval between database accesses
_LOG_INTERVAL_SECONDS = 10
_log = logging.getLogger(__name__)


class DatabaseUnavailableError(Exception):
    pass


class CircuitBreaker:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._next_attempt_time = self._next_log_time = -math.inf

    def make_error(self) -> ApiError:
        if reason := self._database.corruption_reason:
            return ApiError.unavailable(f"The server cannot use its database: {reason}.")
        return ApiError.unavailable("The server cannot write audit records; see the server log.")

    @property
    def has_recent_failure(self) -> bool:
        return (
            bool(self._database.corruption_reason)
            or time.monotonic() < self._next_attempt_time + _RECENT_FAILURE_SECONDS
        )

    @contextmanager
    def guard_access(self) -> Iterator[None]:
        """Convert database errors to DatabaseUnavailableError.

        After an error, raise it immediately during a cooldown as long as the failed attempt.
        """
        start_time = time.monotonic()
        if start_time < self._next_attempt_time:
            raise DatabaseUnavailableError
        try:
            yield
        except sa.exc.SQLAlchemyError as error:
            now = time.monotonic()
            self._next_attempt_time = now + max(_MIN_COOLDOWN_SECONDS, now - start_time)
            if now >= self._next_log_time:
                self._next_log_time = now + _LOG_INTERVAL_SECONDS
                reason = format_database_error(error)
                _log.error("The database %s cannot be used: %s", self._database.name, reason)
            raise DatabaseUnavailableError from error
