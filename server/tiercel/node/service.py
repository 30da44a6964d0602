"""The node process: handles calls from coordinators and API workers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tiercel.errors import ApiError
from tiercel.node.coordinator_session import CoordinatorSession
from tiercel.node.job_factory import create_job
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.node.replica_manager import ReplicaManager
from tiercel.node.request_recorder import RequestRecorder
from tiercel.process.garbage_collection import set_full_gc_threshold
from tiercel.process.role import SupervisorChannel
from tiercel.rpc import nodes, tls
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST, Ack, Failure, Message, Usage
from tiercel.rpc.control import CheckLiveness
from tiercel.rpc.generation import RunInference
from tiercel.rpc.lease import LeaseInfo, make_lease_error
from tiercel.rpc.protocol import HandlerResult, RpcProtocol, to_failure
from tiercel.settings import Settings

_CANCELLED_FAILURE = Failure(CLIENT_CLOSED_REQUEST, "The request was cancelled.")
_MAX_UNSENT_COMPLETIONS = 10_000


class NodeService:
    def __init__(self, name: str, settings: Settings, index: int = 0) -> None:
        self.name = name
        self.replica_manager = ReplicaManager(settings, self._broadcast_report, index)
        self._sessions: dict[str, CoordinatorSession] = {}  # by coordinator id
        self._unsent_completions: deque[nodes.ReportCompletion] = deque(
            maxlen=_MAX_UNSENT_COMPLETIONS
        )
        # The running requests, by coordinator id and lease id.
        self._recorders: dict[tuple[str, str], RequestRecorder] = {}
        self._last_request_time = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._recorders else time.monotonic() - self._last_request_time

    def attach_coordinator(self, session: CoordinatorSession) -> None:
        self._sessions[session.coordinator_id] = session
        while self._unsent_completions:
            session.connection.send_notification(self._unsent_completions.popleft())

    def detach_coordinator(self, session: CoordinatorSession) -> None:
        """Invalidate the unused leases of `session`. Its running requests continue."""
        if self._sessions.get(session.coordinator_id) is session:  # It may have reconnected.
            del self._sessions[session.coordinator_id]

    async def run_inference(self, message: RunInference, emit: Callable[[Message], None]) -> Usage:
        task = asyncio.current_task()
        assert task
        abort_request = partial(self._abort_request, task, emit)
        try:
            if not (session := self._sessions.get(message.coordinator_id)):
                raise make_lease_error("is from a coordinator that is not connected")
            lease = session.redeem_lease(message.signed_lease, abort_request)
        except ApiError as error:
            raise self._attribute_failure(to_failure(error)).to_error() from None
        recorder, failure = RequestRecorder(message.request, lease, emit), None
        self._recorders[message.coordinator_id, lease.id] = recorder
        try:
            return await self._run_job(message, lease, recorder)
        except asyncio.CancelledError:
            failure = _CANCELLED_FAILURE
            raise
        except Exception as error:
            failure = self._attribute_failure(to_failure(error))
            raise failure.to_error() from None
        finally:
            del self._recorders[message.coordinator_id, lease.id]
            self._last_request_time = time.monotonic()
            session.finish_lease(lease.id)
            self._send_completion(message.coordinator_id, recorder.build_completion_report(failure))

    async def wait_until_reporting(self) -> None:
        """Wait until a report can be built. Raise StartError if that fails repeatedly."""
        delay = 0.1
        while not self.replica_manager.fatal_error.done():
            with suppress(ApiError):
                self.replica_manager.create_report("")
                return
            await asyncio.wait([self.replica_manager.fatal_error], timeout=delay)
            delay *= 2
        await self.replica_manager.fatal_error

    async def run_until_failure(self) -> None:
        fatal_error, timeout = self.replica_manager.fatal_error, nodes.PROGRESS_INTERVAL_SECONDS
        try:
            while not (await asyncio.wait([fatal_error], timeout=timeout))[0]:
                self.replica_manager.check_weights()
                self._send_progress()
                set_full_gc_threshold(len(self._recorders))
            await fatal_error
        finally:
            await asyncio.sleep(0.1)  # Let the final report reach the coordinators.

    async def _run_job(
        self, message: RunInference, lease: LeaseInfo, recorder: RequestRecorder
    ) -> Usage:
        if not (replica := self.replica_manager.replicas.get(lease.deployment_id)):
            raise ApiError.unavailable("the model is no longer loaded", nodes.NODE_LOST)
        with replica.track_request(message.coordinator_id):
            handle = ReplicaHandle(replica, lease.tenant, lease.adapter)
            job = create_job(handle, message.request, recorder.emit)
            recorder.usage, recorder.timing = job.usage, job.timing
            await job.run()
        return job.usage

    def _abort_request(self, task: asyncio.Task[Any], emit: Callable[[Message], None]) -> None:
        # A cancelled handler sends no reply, and the API worker may still be waiting for one.
        emit(self._attribute_failure(to_failure(make_lease_error("was revoked"))))
        task.cancel()

    def _attribute_failure(self, failure: Failure) -> Failure:
        """Add the node's name to a server error, and record an internal error for reports."""
        if failure.status < 500:
            return failure
        if failure.status == 500 and not self.replica_manager.fatal_error.done():
            self.replica_manager.record_error(failure.message)
        return Failure(
            failure.status, nodes.format_node_error(self.name, failure.message), failure.code
        )

    def _send_progress(self) -> None:
        for coordinator_id, session in self._sessions.items():
            output_tokens = {
                lease_id: recorder.usage.output_tokens
                for (owner_id, lease_id), recorder in self._recorders.items()
                if owner_id == coordinator_id
            }
            if output_tokens:
                session.connection.send_notification(nodes.ReportProgress(output_tokens))

    def _send_completion(self, coordinator_id: str, report: nodes.ReportCompletion) -> None:
        """Send `report` to its coordinator, or else to any other, which can update the record."""
        sessions = self._sessions
        if session := sessions.get(coordinator_id) or next(iter(sessions.values()), None):
            session.connection.send_notification(report)
        else:
            self._unsent_completions.append(report)

    def _broadcast_report(self) -> None:
        for coordinator_id, session in self._sessions.items():
            with suppress(ApiError):  # The coordinator's next poll returns the error.
                report = self.replica_manager.create_report(coordinator_id)
                session.connection.send_notification(report)


class NodeProtocol(RpcProtocol):
    def __init__(self, node: NodeService) -> None:
        super().__init__()
        self._node = node
        self._coordinator_session: CoordinatorSession | None = None  # if the peer is a coordinator

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        # A Unix socket has no certificate or role: only this user's processes can connect to it.
        certificate = transport.get_extra_info("peercert")
        self._peer_role = tls.get_peer_role(certificate) if certificate else None

    def handle_call(self, call_id: int, message: Message) -> HandlerResult:
        node, role, session = self._node, self._peer_role, self._coordinator_session
        match message:
            case RunInference() if role in (None, "api"):
                return node.run_inference(message, partial(self.send_message, call_id))
            case CheckLiveness():
                return Ack()
            case nodes.AttachCoordinator() if role in (None, "coordinator"):
                self._coordinator_session = CoordinatorSession(self, message)
                node.attach_coordinator(self._coordinator_session)
                return node.replica_manager.create_report(message.coordinator_id)
            case nodes.GetReport() if session:
                return node.replica_manager.create_report(session.coordinator_id)
            case nodes.RevokeLease() if session:
                session.revoke_lease(message)
                return None
            case nodes.AssignDeployments(assignments) if role is None:
                node.replica_manager.set_assignments(assignments)
                return None
        raise ApiError(403, f"A node does not accept {type(message).__name__} from this peer.")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._coordinator_session:
            self._node.detach_coordinator(self._coordinator_session)


async def serve(settings: Settings, supervisor: SupervisorChannel, index: int) -> None:
    """Run local node `index`.

    Node 0 loads the command line's models before any assignment, and fails startup if it cannot.
    """
    name, address = nodes.get_local_node_endpoint(index)
    node = NodeService(name, settings, index)
    for assignment in [] if index else nodes.Assignment.from_settings(settings):
        await node.replica_manager.load_replica(assignment)
    await node.wait_until_reporting()
    loop = asyncio.get_running_loop()
    await loop.create_unix_server(partial(NodeProtocol, node), address)
    supervisor.report_ready()
    await node.run_until_failure()
