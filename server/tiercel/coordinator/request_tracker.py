"""Tracks active requests and ends each exactly once, even if its worker or node is lost."""

import time
from collections.abc import Callable

from tiercel.coordinator.audit_writer import (
    AuditWriter,
    record_outcome,
    record_usage,
    to_audit_text,
)
from tiercel.coordinator.lease_manager import LeaseManager
from tiercel.coordinator.limit_tracker import LimitTracker
from tiercel.coordinator.metrics import MetricsCollector
from tiercel.coordinator.node_client import NodeClient
from tiercel.coordinator.request_state import RequestState
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST
from tiercel.rpc.control import BeginRequest, EndRequest
from tiercel.rpc.nodes import RETRYABLE_CODES, ReportCompletion, ReportProgress
from tiercel.rpc.protocol import RpcProtocol
from tiercel.store.audit import AuditRecord


class RequestTracker:
    def __init__(
        self,
        coordinator_id: str,
        leases: LeaseManager,
        limits: LimitTracker,
        audit_writer: AuditWriter,
        metrics: MetricsCollector,
        schedule_flush: Callable[[], None],
    ) -> None:
        """`schedule_flush` requests a transaction that saves the staged records and limits."""
        self._coordinator_id, self._leases, self._limits = coordinator_id, leases, limits
        self._audit_writer, self._metrics = audit_writer, metrics
        self._schedule_flush = schedule_flush
        self.active_requests: dict[str, RequestState] = {}  # by request id

    def add_request(self, worker: RpcProtocol, message: BeginRequest) -> RequestState:
        record = AuditRecord(
            request_id=message.request_id,
            started=time.time(),
            server=self._coordinator_id,
            client=message.client_address,
            route=to_audit_text(message.request_line) or "",
        )
        request = RequestState(record, worker, message.credential, message.route_template)
        self.active_requests[record.request_id] = request
        return request

    def end_request(self, message: EndRequest) -> None:
        """End a request for its API worker.

        If it has a lease on a responsive node, first wait until the node reports the token usage or
        returns the lease unused.
        """
        if request := self.active_requests.get(message.request_id):
            if request.leased_replica and request.leased_replica.node.state == "up":
                request.pending_end = message
                self._leases.revoke_lease(request)
            else:
                self._finish_request(request, message.status, message.code, message.error)

    def handle_progress(self, node: NodeClient, report: ReportProgress) -> None:
        now = time.time()
        for lease_id, output_tokens in report.output_tokens.items():
            if request := self._leases.find_request(node, lease_id):
                self._metrics.history.record_progress(request.record, output_tokens, now)

    def handle_completion(self, node: NodeClient, report: ReportCompletion) -> None:
        request, failure = self._leases.find_request(node, report.lease_id), report.failure
        if not request:
            self._handle_late_completion(report)
            return
        if request.confirmed_at:
            self._metrics.record_timing(request.record, request.confirmed_at, report.timing)
        self._leases.release_lease(request)
        record_usage(request.record, report)
        if not failure:
            self._finish_request(request, 200)
        elif request.pending_end:
            self.end_request(request.pending_end)
        elif failure.status != CLIENT_CLOSED_REQUEST and failure.code not in RETRYABLE_CODES:
            self._finish_request(request, failure.status, failure.code, failure.message)
        # Otherwise the API worker will retry, or send EndRequest with the cause.

    def handle_returned_lease(self, node: NodeClient, lease_id: str) -> None:
        if request := self._leases.find_request(node, lease_id):
            self._release_unreported_lease(request)

    def handle_unresponsive_node(self, node: NodeClient) -> None:
        """Stop waiting for `node` to return revoked leases, which hold their keys' limits."""
        for request in self._leases.list_requests(node):
            if request.pending_end and not request.confirmed_at:
                self._release_unreported_lease(request)

    def handle_node_loss(self, node: NodeClient) -> None:
        for request in self._leases.list_requests(node):
            self._release_unreported_lease(request)

    def handle_worker_loss(self, worker: RpcProtocol) -> None:
        for request_id, request in list(self.active_requests.items()):
            if request.worker is worker:
                message = EndRequest(request_id, 500, "worker_lost", "The HTTP worker stopped.")
                self.end_request(message)

    def _release_unreported_lease(self, request: RequestState) -> None:
        self._leases.release_lease(request)
        if request.pending_end:
            self.end_request(request.pending_end)

    def _handle_late_completion(self, report: ReportCompletion) -> None:
        """Handle a report whose lease was already released, or is another coordinator's."""
        request = self.active_requests.get(report.request_id)
        if request and request.lease and request.lease.id == report.lease_id and not report.failure:
            # The connection to the node was lost and restored while the request ran.
            record_usage(request.record, report)
            self._finish_request(request, 200)
        else:
            self._audit_writer.stage_late_completion(report)
            self._schedule_flush()

    def _finish_request(
        self, request: RequestState, status: int, code: str | None = None, error: str | None = None
    ) -> None:
        self._leases.cancel_lease(request)
        del self.active_requests[request.record.request_id]
        record_outcome(request.record, status, code, error)
        self._limits.correct_token_usage(request)
        self._audit_writer.stage_ended_request(request)
        self._schedule_flush()
        self._metrics.record_request(request.record, request.route_template)
