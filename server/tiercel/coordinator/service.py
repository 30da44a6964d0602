"""The coordinator process: dispatches calls from API workers, nodes and the Ray controller."""

import asyncio
import math
import secrets
import time

from sqlalchemy.exc import DBAPIError

from tiercel.coordinator.admission import AdmissionController
from tiercel.coordinator.authenticator import ANONYMOUS_KEY, authorize_key
from tiercel.coordinator.batch_service import BatchService
from tiercel.coordinator.certificate_renewer import CertificateRenewer
from tiercel.coordinator.database_maintenance import maintain_database
from tiercel.coordinator.file_service import FileService
from tiercel.coordinator.maintenance_loop import MaintenanceLoop
from tiercel.coordinator.metrics import MetricsCollector
from tiercel.coordinator.node_client import NodeClient
from tiercel.coordinator.node_manager import NodeManager
from tiercel.coordinator.on_demand_catalog import OnDemandDeployment
from tiercel.coordinator.response_service import handle_response_call
from tiercel.coordinator.state import CoordinatorState
from tiercel.errors import ApiError, StartError
from tiercel.process.garbage_collection import set_full_gc_threshold
from tiercel.process.role import SupervisorChannel
from tiercel.process.startup_banner import ServingInfo
from tiercel.rpc import control, nodes
from tiercel.rpc.batches import BatchCall, BatchWorkerCall
from tiercel.rpc.common import Ack, Message
from tiercel.rpc.frames import RpcError
from tiercel.rpc.protocol import HandlerResult, RpcProtocol
from tiercel.rpc.responses import ResponseCall
from tiercel.settings import STARTUP_VERSION, Settings, get_socket_path
from tiercel.store.database import Database, format_database_error
from tiercel.store.keys import ApiKey
from tiercel.store.responses import ResponseStore

_MAINTENANCE_INTERVAL_SECONDS = 0.5
# A Ray cluster may lack the resources for a model, which must not block readiness forever.
_CLUSTER_STARTUP_TIMEOUT_SECONDS = 20


class Coordinator:
    def __init__(self, settings: Settings, supervisor: SupervisorChannel) -> None:
        self.id, self.stall_seconds = secrets.token_hex(8), settings.stall_seconds
        self._supervisor, self._has_been_ready = supervisor, False
        uses_ray, database = bool(settings.ray_address), Database(settings)
        self.node_manager = NodeManager(self, uses_ray, supervisor.request_node_count)
        self.state = CoordinatorState(settings, database, self.node_manager, self.id)
        self._metrics = MetricsCollector(self.state)
        self._maintenance = MaintenanceLoop(self.state)
        self.admission = AdmissionController(self.state, self._metrics)
        self._file_service = FileService(database, settings.file_quota_mib)
        self.batch_service = BatchService(self.state, self._file_service.schedule_cleanup)
        try:
            database.check_integrity()
            with database.begin_read() as connection:
                self.state.refresh_config(connection)
        except DBAPIError as error:
            reason = format_database_error(error)
            raise StartError(f"cannot use the database {database.name}: {reason}") from None
        startup_timeout = _CLUSTER_STARTUP_TIMEOUT_SECONDS if uses_ray else math.inf
        self._startup_deadline = time.monotonic() + startup_timeout

    async def run_forever(self) -> None:
        while True:
            self.on_node_change()
            self._sample_load()
            set_full_gc_threshold(len(self.admission.request_tracker.active_requests))
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)

    def close(self) -> None:
        """Write pending records and close the database.

        This leaves an SQLite database as a single file, unless another process has it open.
        """
        self.admission.flush_calls()
        self._file_service.erase_expired_files()
        self.state.database.close()

    def on_node_notification(self, node: NodeClient, message: Message) -> None:
        match message:
            case nodes.ConfirmLease(lease_id):
                self.admission.leases.confirm_lease(node, lease_id)
            case nodes.ReportProgress():
                self.admission.request_tracker.handle_progress(node, message)
            case nodes.ReportCompletion():
                self.admission.request_tracker.handle_completion(node, message)
            case nodes.ReturnLease(lease_id):
                self.admission.request_tracker.handle_returned_lease(node, lease_id)
            case _:
                raise RpcError(f"unexpected {type(message).__name__} message from a node")

    def on_node_change(self) -> None:
        self._maintenance.run_iteration()
        if not self._has_been_ready and self._get_readiness_error() is None:
            self._has_been_ready = True
            models = self._list_models(ANONYMOUS_KEY, None).models
            tasks = {model.name: model.task for model in models}
            ServingInfo(tasks, self.state.authenticator.requires_key).publish()
            self._supervisor.report_ready()

    def on_node_unresponsive(self, node: NodeClient) -> None:
        self.admission.request_tracker.handle_unresponsive_node(node)

    def on_node_loss(self, node: NodeClient) -> None:
        self.node_manager.reconcile_nodes()
        self.state.on_demand.handle_node_loss(node)
        self.admission.request_tracker.handle_node_loss(node)

    def check_readiness(self) -> Message:
        if error := self._get_readiness_error():
            raise error
        if self.state.circuit_breaker.has_recent_failure:
            raise self.state.circuit_breaker.make_error()
        return Ack()

    async def check_liveness(self) -> Message:
        await self.node_manager.check_liveness()
        return Ack()

    def handle_authenticated_call(
        self, credential: control.Credential, call: control.ClientCall
    ) -> HandlerResult:
        if isinstance(call, control.ReadActivity):
            return self._read_activity(credential)
        key = self.state.authenticator.identify_key(credential)
        authorize_key(key, for_metrics=isinstance(call, control.ReadMetrics))
        if isinstance(call, control.ReadMetrics):
            return self._read_metrics()
        if isinstance(call, control.ListModels):
            return self._list_models(key, call.selector)
        if isinstance(call, control.SetIdleTimeout):
            model = self.state.registry.resolve_model(call.selector, key)
            self.state.on_demand.set_idle_timeout(model, call.seconds)
            return Ack()
        if isinstance(call, ResponseCall):
            store = ResponseStore(self.state.database, key.id, self.state.settings)
            return handle_response_call(store, call)
        if isinstance(call, BatchCall):
            return self.batch_service.handle_client_call(key.id, call)
        return self._file_service.handle_call(key.id, call)

    def _list_models(
        self, key: ApiKey, selector: control.ModelSelector | None
    ) -> control.ModelList:
        manager, registry = self.node_manager, self.state.registry
        if selector:
            models = [registry.resolve_model(selector, key)]
        else:
            models = [
                model
                for model in registry.list_default_models(key)
                if isinstance(model.deployments[0], OnDemandDeployment)
                or any(map(manager.get_ready_replicas, model.deployments))
            ]
        return control.ModelList(
            [
                self.state.on_demand.describe_model(model)
                or manager.describe_model(model, manager.get_candidate_replicas(model, [])[0])
                for model in models
            ]
        )

    async def _read_metrics(self) -> Message:
        polls = [node.poll_report() for node in self.node_manager.nodes]
        await asyncio.gather(*polls, return_exceptions=True)
        return control.MetricsText(self._metrics.render_text())

    def _read_activity(self, credential: control.Credential) -> control.Activity:
        """Return the server's activity to a key that may read /metrics, otherwise the key's own."""
        self.state.try_refresh_config()  # No BeginRequest precedes this call to reload the keys.
        key = self.state.authenticator.identify_key(credential)
        can_read_metrics = key.role in ("any", "metrics")
        authorize_key(key, for_metrics=can_read_metrics)
        if can_read_metrics:
            activity = self._metrics.history.get_server_activity(time.time())
        else:
            activity = self._metrics.history.get_key_activity(key.id, time.time())
        if key.role != "metrics":
            activity.models = self._list_models(key, None).models
        return activity

    def _sample_load(self) -> None:
        live_nodes = (node for node in self.node_manager.nodes if node.state == "up")
        reports = [replica.report for node in live_nodes for replica in node.replicas.values()]
        self._metrics.history.record_load(reports, time.time())

    def _get_readiness_error(self) -> ApiError | None:
        """Return an error if a required deployment has no ready replica.

        Models from the command line are always required. Stored deployments are required only
        during startup, because otherwise one failed model would make every server unready.
        On-demand models require only the node that loads them.
        """
        manager = self.node_manager
        if self.state.settings.on_demand and (node := manager.nodes[0]).state != "up":
            reason = node.last_error or "is starting"
            return ApiError.unavailable(nodes.format_node_error(node.name, reason), "no_replica")
        is_starting = not self._has_been_ready and time.monotonic() < self._startup_deadline
        for deployment in self.state.registry.deployments:
            if isinstance(deployment, OnDemandDeployment):
                continue
            is_required = deployment.version == STARTUP_VERSION or (
                is_starting and not (deployment.rollout or manager.has_failed_replica(deployment))
            )
            if is_required and not manager.get_ready_replicas(deployment):
                return manager.make_unavailable_error(deployment.model, [deployment])
        return None


class _CoordinatorProtocol(RpcProtocol):
    """A connection from an API worker or the Ray controller."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self._coordinator = coordinator

    def handle_call(self, call_id: int, message: Message) -> HandlerResult:
        coordinator = self._coordinator
        if isinstance(message, control.AdmissionCall):
            coordinator.admission.submit_call(self, call_id, message)
            return None
        if isinstance(message, BatchWorkerCall):
            return coordinator.batch_service.handle_worker_call(self, message)
        match message:
            case control.AuthenticatedCall(credential, call):
                return coordinator.handle_authenticated_call(credential, call)
            case control.CheckReadiness():
                return coordinator.check_readiness()
            case control.CheckLiveness():
                return coordinator.check_liveness()
            case nodes.UpdatePlacements(placements):
                coordinator.node_manager.update_placements(placements)
                return Ack()
        raise RpcError(f"the coordinator does not accept {type(message).__name__} messages")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._coordinator.admission.handle_worker_loss(self)
        self._coordinator.batch_service.release_claims(self)


async def serve(settings: Settings, supervisor: SupervisorChannel) -> None:
    coordinator = Coordinator(settings, supervisor)
    database = coordinator.state.database
    certificate_renewer = CertificateRenewer(settings, database)
    supervisor.before_exit = coordinator.close
    await asyncio.get_running_loop().create_unix_server(
        lambda: _CoordinatorProtocol(coordinator), get_socket_path("coordinator")
    )
    await asyncio.gather(
        coordinator.run_forever(),
        certificate_renewer.run_forever(),
        maintain_database(database, settings.audit_days),
    )
