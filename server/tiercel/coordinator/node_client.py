"""The coordinator's connection to one node, and that node's last reported state."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tiercel.errors import ApiError
from tiercel.rpc import nodes, tls
from tiercel.rpc.common import Message
from tiercel.rpc.lease import generate_signing_key
from tiercel.rpc.nodes import Assignment, NodeReport, ReplicaReport
from tiercel.rpc.protocol import RpcProtocol
from tiercel.store.servers import NodeStatus

_POLL_INTERVAL_SECONDS = 1
_POLL_TIMEOUT_SECONDS = 3  # A node that exceeds this gets no requests until it responds.
_POLL_RETRY_TIMEOUT_SECONDS = 0.5  # the part of _POLL_TIMEOUT_SECONDS for the second attempt
_MAX_BACKOFF_SECONDS = 2
_MAX_LEASE_SECONDS = 60  # A node stores the id of each used lease until the lease expires.
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class ReplicaState:
    node: "NodeClient"
    report: ReplicaReport
    lease_count: int = 0

    @property
    def load(self) -> int:
        return self.lease_count + self.report.elsewhere

    @property
    def kv_used(self) -> float:
        return self.report.kv_used


class NodeObserver(Protocol):
    """The part of the coordinator that a NodeClient uses."""

    id: str
    stall_seconds: float

    def on_node_notification(self, node: "NodeClient", message: Message) -> None: ...
    def on_node_change(self) -> None: ...
    def on_node_unresponsive(self, node: "NodeClient") -> None: ...
    def on_node_loss(self, node: "NodeClient") -> None: ...


class NodeClient:
    """Connects to `address` and reconnects after every failure, until `close` is called."""

    def __init__(self, name: str, address: str, index: int, observer: NodeObserver) -> None:
        self.name, self.address, self._observer = name, address, observer
        self.index = index  # The node serves only deployments with more than `index` replicas.
        self.is_local = tls.parse_tcp_address(address) is None
        self.state = "down"
        self.replicas: dict[str, ReplicaState] = {}  # by deployment id
        self.last_error, self.last_error_time = "", 0.0
        self._report: NodeReport | None = None
        self.signing_key = b""  # for leases; replaced with each connection
        self._connection: RpcProtocol | None = None
        self._is_attached = False
        self._sent_assignments: list[Assignment] | None = None
        self._connection_task = asyncio.create_task(self._maintain_connection())

    @property
    def gpu_count(self) -> int:
        return self._report.gpu_count if self._report else 0

    @property
    def lease_expiry_time(self) -> float:
        """The expiry time of a lease that is granted now, on the node's monotonic clock.

        If the node stops reporting, this client disconnects after the restart timeout and releases
        the leases. A network partition hides that from the node, so they must expire by then.
        """
        assert self._report
        restart_timeout = nodes.get_restart_timeout(self._observer.stall_seconds)
        return self._report.monotonic_time + min(restart_timeout, _MAX_LEASE_SECONDS)

    def get_leased_deployment_ids(self) -> set[str]:
        return {
            deployment_id for deployment_id, replica in self.replicas.items() if replica.lease_count
        }

    def assign_deployments(self, assignments: list[Assignment]) -> None:
        if self._is_attached and assignments != self._sent_assignments:
            self._sent_assignments = assignments
            self.send_notification(nodes.AssignDeployments(assignments))

    def send_notification(self, message: Message) -> None:
        if self._connection:
            self._connection.send_notification(message)

    def close(self) -> None:
        self._connection_task.cancel()

    async def poll_report(self, timeout: float = _POLL_TIMEOUT_SECONDS) -> None:
        """Fetch a report if the node is attached. Raise ApiError after `timeout` seconds."""
        if self._is_attached and (connection := self._connection):
            try:
                async with asyncio.timeout(timeout):
                    self._apply_report(await connection.call_method(nodes.GetReport(), NodeReport))
            except OSError:
                message = nodes.format_node_error(self.name, nodes.UNRESPONSIVE_REASON)
                raise ApiError.unavailable(message) from None

    def get_status(self) -> NodeStatus:
        return NodeStatus(
            name=self.name,
            address=self.address,
            state=self.state,
            pid=self._report.pid if self._report else None,
            device=self._report.device if self._report else "",
            replicas=[replica.report for replica in self.replicas.values()],
            last_error=self.last_error,
            last_error_time=self.last_error_time,
        )

    async def _maintain_connection(self) -> None:
        # Server startup waits for the first connection, so the first retries are more frequent.
        fast_retry_deadline = time.monotonic() + _POLL_INTERVAL_SECONDS
        backoff = 0.0  # grows while the node rejects AttachCoordinator
        while True:
            try:
                connection = await asyncio.wait_for(self._connect(), nodes.RPC_TIMEOUT_SECONDS)
                try:
                    await self._attach_to_node(connection)
                    backoff = 0.0
                    await self._monitor_node(connection)
                finally:
                    connection.transport.abort()
                    self._handle_disconnect()
            except ApiError as error:
                self.last_error, self.last_error_time = error.message, time.time()
                backoff = min(2 * backoff + 0.1, _MAX_BACKOFF_SECONDS)
                await asyncio.sleep(backoff)
            except OSError:
                pass
            local_retry_delay = 0.004 if time.monotonic() < fast_retry_deadline else 0.02
            await asyncio.sleep(local_retry_delay if self.is_local else 0.5)

    async def _connect(self) -> RpcProtocol:
        loop = asyncio.get_running_loop()
        create_protocol = partial(_NodeClientProtocol, self._handle_notification)
        if not (tcp_address := tls.parse_tcp_address(self.address)):
            return (await loop.create_unix_connection(create_protocol, self.address))[1]
        context = tls.create_client_context("coordinator")
        _, connection = await loop.create_connection(
            create_protocol, *tcp_address, ssl=context, server_hostname=tls.NODE_HOSTNAME
        )
        return connection

    async def _attach_to_node(self, connection: RpcProtocol) -> None:
        self._connection, self.signing_key = connection, generate_signing_key()
        message = nodes.AttachCoordinator(self._observer.id, self.signing_key)
        async with asyncio.timeout(nodes.RPC_TIMEOUT_SECONDS):
            report = await connection.call_method(message, NodeReport)
        self._is_attached, self._sent_assignments = True, None
        self._apply_report(report)

    async def _monitor_node(self, connection: RpcProtocol) -> None:
        """Poll the node until the connection closes or the node exceeds the restart timeout."""
        last_response_time = time.monotonic()
        while not (await asyncio.wait([connection.closed], timeout=_POLL_INTERVAL_SECONDS))[0]:
            if await self._is_responsive():
                last_response_time = time.monotonic()
            elif not connection.closed.done() and self.state == "up":
                self._record_failure("silent", nodes.UNRESPONSIVE_REASON)
                self._observer.on_node_unresponsive(self)
            step_durations = [replica.report.step_seconds for replica in self.replicas.values()]
            stalled_seconds = max([time.monotonic() - last_response_time, *step_durations])
            if stalled_seconds > nodes.get_restart_timeout(self._observer.stall_seconds):
                if self.is_local and self._report:  # The supervisor restarts the node.
                    os.kill(self._report.pid, signal.SIGKILL)
                return

    async def _is_responsive(self) -> bool:
        """Poll up to twice, because a stall of this process can cause the first timeout."""
        first_timeout = _POLL_TIMEOUT_SECONDS - _POLL_RETRY_TIMEOUT_SECONDS
        for timeout in (first_timeout, _POLL_RETRY_TIMEOUT_SECONDS):
            with suppress(ApiError):
                await self.poll_report(timeout)
                return True
        return False

    def _handle_notification(self, message: Message) -> None:
        if isinstance(message, NodeReport):
            self._apply_report(message)
        else:
            self._observer.on_node_notification(self, message)

    def _apply_report(self, report: NodeReport) -> None:
        previous_states = self._get_states()
        self.state, self._report = "up", report
        if report.last_error_time > self.last_error_time:
            self.last_error, self.last_error_time = report.last_error, report.last_error_time
        previous_replicas, self.replicas = self.replicas, {}
        for replica_report in report.replicas:
            deployment_id = replica_report.deployment
            replica = previous_replicas.get(deployment_id) or ReplicaState(self, replica_report)
            replica.report = replica_report
            self.replicas[deployment_id] = replica
        if self._get_states() != previous_states:
            self._observer.on_node_change()

    def _get_states(self) -> tuple[str, dict[str, tuple[str, bool]]]:
        """Return the node's state, and each replica's state by deployment id."""
        reports = {key: replica.report for key, replica in self.replicas.items()}
        return self.state, {
            key: (report.state, report.needs_memory) for key, report in reports.items()
        }

    def _handle_disconnect(self) -> None:
        self._connection = None
        if not self._is_attached:
            return
        self._is_attached, self.replicas = False, {}
        has_reported_cause = self._report is not None and self._report.is_exiting
        if has_reported_cause or self._connection_task.cancelling():
            self.state = "down"
        else:
            self._record_failure("down", nodes.STOPPED_REASON)
        self._observer.on_node_loss(self)

    def _record_failure(self, state: str, reason: str) -> None:
        self.state, self.last_error, self.last_error_time = state, reason, time.time()
        _log.warning("%s", nodes.format_node_error(self.name, reason))
        self._observer.on_node_change()


class _NodeClientProtocol(RpcProtocol):
    def __init__(self, handle_notification: Callable[[Message], None]) -> None:
        super().__init__(is_client=True)
        self._handle_notification = handle_notification

    def handle_call(self, call_id: int, message: Message) -> None:
        self._handle_notification(message)
