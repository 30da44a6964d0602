"""Runs one claimed batch, from wherever its last commit left it."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import closing

from gevent.event import Event

from tiercel.api import rpc_connection
from tiercel.api.batches.input_file import InputLine, iter_input_lines
from tiercel.api.batches.line_executor import LineExecutor
from tiercel.api.batches.result_writer import ResultWriter
from tiercel.api.batches.results import format_rejection
from tiercel.api.http.time_slice import TimeSlice
from tiercel.errors import ApiError
from tiercel.rpc import batches
from tiercel.rpc.common import Ack, Message
from tiercel.rpc.session import Reply
from tiercel.settings import MIB, Settings

_MAX_REQUESTS = 50_000  # OpenAI's limit
_MAX_REPORTED_MODELS = 100
_COMMIT_INTERVAL_SECONDS = 0.25
_MAX_BUFFERED_BYTES = MIB
_STOP_MESSAGES = {
    "cancelled": "The batch was cancelled before this request finished.",
    "expired": "The batch's completion window ended before this request finished.",
}
# A batch fails with an error of these statuses: an inactive key, or a full quota or disk.
_FATAL_STATUSES = (400, 401, 413, 507)
_log = logging.getLogger(__name__)


class BatchRun:
    def __init__(self, settings: Settings, claim: batches.BatchClaim) -> None:
        self._settings, self._claim = settings, claim
        self._writer, self._wakeup = ResultWriter(claim), Event()
        self._executor = LineExecutor(claim, self._writer.add_result, self._wakeup.set)
        self._is_interrupted = False

    def run_batch(self) -> None:
        """Return when the batch has ended or needs a new claim. Never raise ApiError."""
        token = self._claim.token
        try:
            try:
                with closing(self._executor):
                    finish_call = self._answer_requests()
            except ApiError as error:
                if error.status not in _FATAL_STATUSES:
                    raise
                cause = batches.BatchError(error.code or "", error.message)
                finish_call = batches.FinishBatch(token, "failed", cause)
            if finish_call:
                _call_coordinator(finish_call, Ack)
        except ApiError as error:
            _log.warning("Batch %s was interrupted: %s", self._claim.batch.id, error.message)

    def interrupt_batch(self) -> None:
        """Make `run_batch` commit the finished requests and return."""
        self._is_interrupted = True
        self._wakeup.set()

    def _answer_requests(self) -> batches.FinishBatch | None:
        if not self._claim.batch.started:
            self._validate_input()
        stop_reason = self._execute_requests()
        if self._is_interrupted:
            return None
        if stop_reason:
            self._executor.close()
            self._reject_unanswered_lines(stop_reason)
        return batches.FinishBatch(self._claim.token, stop_reason or "completed")

    def _validate_input(self) -> None:
        total_count, models = 0, dict[str, None]()
        for line in itertools.islice(self._iter_lines(), _MAX_REQUESTS + 1):
            total_count += 1
            if len(models) < _MAX_REPORTED_MODELS and (model := line.read_model_name()):
                models[model] = None
        if not total_count:
            raise ApiError.invalid("The input file has no requests.", code="empty_file")
        if total_count > _MAX_REQUESTS:
            message = f"The input file has more than {_MAX_REQUESTS} requests; split it."
            raise ApiError.invalid(message, code="too_many_tasks")
        self._writer.progress.total_count = total_count
        _call_coordinator(batches.StartBatch(self._claim.token, total_count, list(models)), Ack)

    def _execute_requests(self) -> batches.StopReason | None:
        """Return once every result is committed, or the batch is stopped or interrupted."""
        executor, writer, lines = self._executor, self._writer, self._iter_lines()
        has_more_lines, next_commit_time = True, 0.0
        while True:
            self._wakeup.clear()
            is_done = self._is_interrupted or (executor.is_idle and not has_more_lines)
            if is_done or self._is_buffer_full() or time.monotonic() >= next_commit_time:
                directive = writer.commit_results()
                if is_done or directive.stop_reason:
                    return directive.stop_reason
                executor.max_concurrency = directive.max_concurrency
                next_commit_time = time.monotonic() + _COMMIT_INTERVAL_SECONDS
            while has_more_lines and executor.has_capacity and not self._is_buffer_full():
                if not (line := next(lines, None)):
                    has_more_lines = False
                    self._wakeup.set()
                elif line.error:
                    writer.add_result(line, format_rejection(line, line.error))
                    self._wakeup.set()
                else:
                    executor.add_line(line)
            pause_seconds = executor.start_requests() or _COMMIT_INTERVAL_SECONDS
            self._wakeup.wait(max(0, min(pause_seconds, next_commit_time - time.monotonic())))

    def _reject_unanswered_lines(self, reason: batches.StopReason) -> None:
        error = ApiError.invalid(_STOP_MESSAGES[reason], code=f"batch_{reason}")
        for line in self._iter_lines():
            result = format_rejection(line, line.error or error)
            self._writer.add_result(line, result, list_error=bool(line.error))
            if self._is_buffer_full():
                self._writer.commit_results()
        self._writer.commit_results()

    def _is_buffer_full(self) -> bool:
        return self._writer.buffered_bytes >= _MAX_BUFFERED_BYTES

    def _iter_lines(self) -> Iterator[InputLine]:
        """Yield the unanswered lines. Other greenlets run meanwhile."""
        endpoints, time_slice = [self._claim.batch.endpoint], TimeSlice()
        for line in iter_input_lines(self._iter_chunks(), endpoints, self._settings.max_body_mib):
            time_slice.yield_if_expired()
            if line.index not in self._writer.answered:
                yield line

    def _iter_chunks(self) -> Iterator[bytes]:
        call = batches.ReadBatchInput(self._claim.token, 0)
        while data := _call_coordinator(call, batches.BatchInputData).data:
            yield data
            call.position += len(data)


def _call_coordinator(call: Message, reply_type: type[Reply]) -> Reply:
    return rpc_connection.get_coordinator_connection().call_method(call, reply_type)
