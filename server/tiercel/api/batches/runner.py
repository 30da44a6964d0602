"""Claims batches for an API worker, and runs each in a greenlet."""

from contextlib import suppress

import gevent
from gevent.event import Event

from tiercel.api import rpc_connection
from tiercel.api.batches.batch_run import BatchRun
from tiercel.errors import ApiError
from tiercel.rpc.batches import BatchClaim, PollBatches
from tiercel.rpc.common import Message
from tiercel.settings import Settings

_POLL_SECONDS = 1
_poll_event = Event()


def request_poll() -> None:
    """Make this worker look for a batch now, instead of within _POLL_SECONDS."""
    _poll_event.set()


class BatchRunner:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._is_stopping = settings, False
        self._runs: dict[str, BatchRun] = {}  # by claim token
        self._poller = gevent.spawn(self._poll_until_stopped)

    def stop_batches(self, timeout: float) -> None:
        """Commit what has finished and cancel the rest, which the batch's next worker runs."""
        self._is_stopping = True
        request_poll()
        self._poller.join(timeout)

    def _poll_until_stopped(self) -> None:
        while True:
            _poll_event.wait(_POLL_SECONDS)
            _poll_event.clear()
            if self._is_stopping:
                for run in self._runs.values():
                    run.interrupt_batch()
            is_last_poll = self._is_stopping and not self._runs
            with suppress(ApiError):  # The coordinator or its database is unavailable.
                self._claim_batches()
            if is_last_poll:
                return

    def _claim_batches(self) -> None:
        while True:
            call = PollBatches(list(self._runs), accepts_batch=not self._is_stopping)
            claim = rpc_connection.get_coordinator_connection().call_method(call, Message)
            if not isinstance(claim, BatchClaim):
                return
            self._runs[claim.token] = BatchRun(self._settings, claim)
            gevent.spawn(self._run_batch, claim.token)

    def _run_batch(self, token: str) -> None:
        try:
            self._runs[token].run_batch()
        finally:
            del self._runs[token]
            if self._is_stopping:
                request_poll()
