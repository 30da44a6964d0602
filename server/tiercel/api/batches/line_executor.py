"""Runs the lines of one batch concurrently, and retries those that the server cannot take yet."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import gevent
from gevent import socket

from tiercel.api.batches.input_file import InputLine
from tiercel.api.batches.line_request import LineRequest
from tiercel.api.batches.results import LineResult, format_response
from tiercel.errors import ApiError
from tiercel.rpc.batches import BatchClaim
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST
from tiercel.rpc.nodes import NODE_LOST
from tiercel.settings import MIB

_MAX_PENDING_BYTES = 32 * MIB  # of the request bodies
_MAX_NODE_LOSSES = 10  # for one line, which may be their cause
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 5.0
_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _PendingLine:
    line: InputLine
    node_loss_count: int = 0


class LineExecutor:
    """A transient error pauses the batch, and limits it to the requests that were running then.

    Each result ends the pause and allows one more concurrent request, as in TCP's slow start.
    """

    def __init__(
        self,
        claim: BatchClaim,
        on_result: Callable[[InputLine, LineResult], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called whenever a request ends."""
        self._claim, self._on_result, self._on_change = claim, on_result, on_change
        self._waiting: deque[_PendingLine] = deque()
        self.running_count = self._pending_bytes = 0
        self.max_concurrency = 0
        self._window = float("inf")
        self._resume_time, self._retry_seconds = 0.0, _MIN_RETRY_SECONDS
        self._client_socket, self._peer_socket = socket.socketpair()
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not (self.running_count or self._waiting)

    @property
    def has_capacity(self) -> bool:
        pending_count = self.running_count + len(self._waiting)
        return pending_count < self.max_concurrency and self._pending_bytes < _MAX_PENDING_BYTES

    def add_line(self, line: InputLine) -> None:
        self._waiting.append(_PendingLine(line))
        self._pending_bytes += len(line.body)

    def start_requests(self) -> float | None:
        """Start as many lines as possible. Return the seconds that remain of a pause."""
        if (pause_seconds := self._resume_time - time.monotonic()) > 0:
            return pause_seconds
        while self._waiting and self.running_count < self._window:
            self.running_count += 1
            gevent.spawn(self._run_line, self._waiting.popleft())
        return None

    def close(self) -> None:
        """Cancel the running requests. A line that is not answered by then gets no result.

        They see a disconnected client. Killing a greenlet could cut an RPC frame in two.
        """
        self._is_closed = True
        self._peer_socket.close()
        if not self.running_count:
            self._client_socket.close()

    def _run_line(self, pending: _PendingLine) -> None:
        request = LineRequest(self._claim, pending.line, self._client_socket)
        outcome = request.execute_request()
        self.running_count -= 1
        if self._is_closed:
            self.close()
        elif isinstance(outcome, ApiError) and _should_retry(pending, outcome):
            self._waiting.appendleft(pending)
            self._pause_requests(outcome)
        else:
            self._window += 1
            self._resume_time, self._retry_seconds = 0, _MIN_RETRY_SECONDS
            self._pending_bytes -= len(pending.line.body)
            self._on_result(pending.line, format_response(pending.line, request.id, outcome))
        self._on_change()

    def _pause_requests(self, error: ApiError) -> None:
        self._window, now = self.running_count + 1, time.monotonic()
        if now < self._resume_time:
            return
        delay, self._retry_seconds = (
            self._retry_seconds,
            min(2 * self._retry_seconds, _MAX_RETRY_SECONDS),
        )
        self._resume_time = now + delay
        if delay < self._retry_seconds == _MAX_RETRY_SECONDS and error.status != 429:
            _log.warning("Batch %s is waiting: %s", self._claim.batch.id, error.message)


def _should_retry(pending: _PendingLine, error: ApiError) -> bool:
    if (error.headers or {}).get("x-should-retry") == "false":
        return False
    if error.code in (NODE_LOST, "model_load_failed"):  # The node stopped during the load.
        pending.node_loss_count += 1
        return pending.node_loss_count < _MAX_NODE_LOSSES
    # 401 is a revoked key, which ends the whole batch at the next commit.
    return error.status in (401, 429, 503, CLIENT_CLOSED_REQUEST)
