"""Admits requests: authenticates, applies limits, grants a lease and saves the audit record.

The calls that arrive in one event loop iteration share one transaction, and their replies are sent
after it commits. So no request is served without an audit record, or with a key that was revoked
before the call.
"""

import asyncio
from functools import partial

import sqlalchemy as sa

from tiercel.coordinator.audit_writer import AuditWriter, to_audit_text
from tiercel.coordinator.authenticator import ANONYMOUS_KEY, authorize_key
from tiercel.coordinator.circuit_breaker import DatabaseUnavailableError
from tiercel.coordinator.lease_manager import LeaseManager
from tiercel.coordinator.limit_tracker import LimitTracker
from tiercel.coordinator.metrics import MetricsCollector
from tiercel.coordinator.request_tracker import RequestTracker
from tiercel.coordinator.state import CoordinatorState
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure, Message
from tiercel.rpc.control import (
    AcquireLease,
    AdmissionCall,
    BeginRequest,
    BeginRequestReply,
    Credential,
    EndRequest,
    LeaseGrant,
    ModelLoading,
)
from tiercel.rpc.protocol import RpcProtocol, to_failure
from tiercel.store.keys import ApiKey

_FLUSH_DELAY_SECONDS = 0.02  # how long an ended record may wait to share a transaction
_FLUSH_RETRY_SECONDS = 1


class AdmissionController:
    def __init__(self, state: CoordinatorState, metrics: MetricsCollector) -> None:
        self._state, self._loop = state, asyncio.get_running_loop()
        self._audit_writer = AuditWriter()
        self._limits = LimitTracker(self._audit_writer)
        self.leases = LeaseManager(state)
        self.request_tracker = RequestTracker(
            state.coordinator_id,
            self.leases,
            self._limits,
            self._audit_writer,
            metrics,
            self._schedule_flush,
        )
        self._queued_calls: list[tuple[RpcProtocol, int, AdmissionCall]] = []
        self._flush_timer: asyncio.TimerHandle | None = None

    def submit_call(self, worker: RpcProtocol, call_id: int, message: AdmissionCall) -> None:
        """Handle a call now if it needs no transaction. Otherwise queue it for `flush_calls`."""
        if isinstance(message, EndRequest) and not any(
            queued.request_id == message.request_id for _, _, queued in self._queued_calls
        ):  # Behind another request's call, it would still count against its key's concurrency.
            self.request_tracker.end_request(message)
        elif isinstance(message, BeginRequest) and (key := self._find_fast_path_key(message)):
            request = self.request_tracker.add_request(worker, message)
            request.key, request.record.key_id = key, key.id or None
            worker.send_message(call_id, BeginRequestReply({}))
        else:
            if not self._queued_calls:
                self._loop.call_soon(self.flush_calls)
            self._queued_calls.append((worker, call_id, message))

    def handle_worker_loss(self, worker: RpcProtocol) -> None:
        self.flush_calls()  # A queued call may begin another request of this worker.
        self.request_tracker.handle_worker_loss(worker)

    def flush_calls(self) -> None:
        """Handle the queued calls, and save the limits and audit records, in one transaction."""
        if self._flush_timer:
            self._flush_timer.cancel()
        calls, self._queued_calls, self._flush_timer = self._queued_calls, [], None
        try:
            with (
                self._state.circuit_breaker.guard_access(),
                self._state.database.begin_admission() as connection,
            ):
                self._state.refresh_config(connection)
                self._limits.begin_transaction()
                replies = [self._handle_call(connection, *call) for call in calls]
                self._limits.save_limiters(connection)
                self._audit_writer.save_records(connection, self.request_tracker.active_requests)
            self._audit_writer.clear_staged()
        except DatabaseUnavailableError:
            self._schedule_flush(_FLUSH_RETRY_SECONDS)  # to save the staged records later
            replies = [self._reject_call(message) for _, _, message in calls]
        for (worker, call_id, _), reply in zip(calls, replies, strict=True):
            if reply and call_id:
                worker.send_message(call_id, reply)

    def _schedule_flush(self, delay: float = _FLUSH_DELAY_SECONDS) -> None:
        self._flush_timer = self._flush_timer or self._loop.call_later(delay, self.flush_calls)

    def _handle_call(
        self, connection: sa.Connection, worker: RpcProtocol, call_id: int, message: AdmissionCall
    ) -> Message | None:
        if isinstance(message, EndRequest):
            self.request_tracker.end_request(message)
            return None
        try:
            if isinstance(message, BeginRequest):
                return self._begin_request(connection, worker, message)
            return self._acquire_lease(connection, call_id, message)
        except sa.exc.SQLAlchemyError:
            raise
        except Exception as error:
            failure = to_failure(error)
            if isinstance(message, BeginRequest):
                if failure.status == 429 and message.credential.batch_key_id is not None:
                    # The batch only waits. Without this entry, the attempt leaves no record.
                    del self.request_tracker.active_requests[message.request_id]
                self.request_tracker.end_request(
                    EndRequest(message.request_id, failure.status, failure.code, failure.message)
                )
            return failure

    def _reject_call(self, message: AdmissionCall) -> Message | None:
        """End the request of a call whose transaction failed."""
        if isinstance(message, EndRequest):
            self.request_tracker.end_request(message)
            return None
        if request := self.request_tracker.active_requests.get(message.request_id):
            self.leases.cancel_lease(request)  # The worker never receives this lease.
        self.request_tracker.end_request(EndRequest(message.request_id, 503))
        if isinstance(message, BeginRequest):
            # It was never admitted, and such records would accumulate during an outage.
            self._audit_writer.unstage_record(message.request_id)
        return Failure.from_error(self._state.circuit_breaker.make_error())

    def _find_fast_path_key(self, message: BeginRequest) -> ApiKey | None:
        """Return the cached key if the request can begin without a transaction.

        That is safe for a key without limits, because AcquireLease checks the key again.
        """
        if not message.needs_node or self._state.circuit_breaker.has_recent_failure:
            return None
        try:
            key = self._authenticate_application(message.credential)
        except ApiError:  # The key may be newer than the cache.
            return None
        if key is ANONYMOUS_KEY and (message.credential.token or "").startswith("tk_"):
            return None  # The token may be the server's first key, which is not cached yet.
        return None if key.has_limits else key

    def _authenticate_application(self, credential: Credential) -> ApiKey:
        return authorize_key(self._state.authenticator.identify_key(credential), for_metrics=False)

    def _begin_request(
        self, connection: sa.Connection, worker: RpcProtocol, message: BeginRequest
    ) -> BeginRequestReply:
        request = self.request_tracker.add_request(worker, message)
        try:
            key = request.key = self._state.authenticator.identify_key(message.credential)
            request.record.key_id = key.id or None
            authorize_key(key, for_metrics=message.route_template == "/metrics")
        except ApiError:
            request.auth_failed = True
            raise
        headers = {}
        if key.has_limits:
            limiter = self._limits.get_limiter(connection, key)
            limiter.consume_request(request.is_background)
            headers = limiter.get_headers()
        if key.concurrency or not message.needs_node:
            self._audit_writer.stage_record(request.record)
        return BeginRequestReply(headers)

    def _acquire_lease(
        self, connection: sa.Connection, call_id: int, message: AcquireLease
    ) -> LeaseGrant | ModelLoading:
        request = self.request_tracker.active_requests.get(message.request_id)
        if request is None:
            raise ApiError.unavailable("The coordinator restarted during the request. Retry it.")
        request.record.user = to_audit_text(message.user)
        key, registry = self._authenticate_application(request.credential), self._state.registry
        if request.model is None and key.has_limits and request.key and not request.key.has_limits:
            request.key = key  # It got its limits after BeginRequest read it from the cache.
            self._limits.get_limiter(connection, key).consume_request(request.is_background)
        self._audit_writer.stage_record(request.record)
        self.leases.cancel_lease(request)  # of the previous attempt
        if request.model is None:
            request.record.requested = to_audit_text(message.selector.model)
            request.model = registry.resolve_model(message.selector, key)
            if key.tokens_per_minute:
                limiter = self._limits.get_limiter(connection, key)
                limiter.consume_tokens(message.estimated_tokens, request.is_background)
                request.reserved_tokens = message.estimated_tokens
        elif not request.attempted_nodes or not any(
            map(registry.deployments.__contains__, request.model.deployments)
        ):
            # The key or the model may have changed while the request waited for a load, or a
            # rollout has replaced the version of the previous attempt.
            request.model = registry.resolve_model(message.selector, key)
        if not request.attempted_nodes and self._state.on_demand.defer_request(
            request, partial(self._resume_call, request.worker, call_id, message)
        ):
            return ModelLoading()
        return self.leases.grant_lease(request, message.prefix_hashes)

    def _resume_call(
        self, worker: RpcProtocol, call_id: int, message: AcquireLease, error: ApiError | None
    ) -> None:
        if error:
            worker.send_message(call_id, Failure.from_error(error))
        else:
            self.submit_call(worker, call_id, message)
