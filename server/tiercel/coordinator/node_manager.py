"""Tracks all nodes, assigns deployments to the local ones, and lists the ready replicas."""

import asyncio
from collections.abc import Callable

from tiercel.coordinator.model_registry import ResolvedModel
from tiercel.coordinator.node_client import NodeClient, NodeObserver, ReplicaState
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.control import LoadStatus, ModelInfo
from tiercel.rpc.nodes import (
    Assignment,
    Placement,
    ReplicaReport,
    format_node_error,
    get_local_node_endpoint,
)
from tiercel.settings import STARTUP_VERSION
from tiercel.store.deployments import Deployment


class NodeManager:
    """Runs replica `i` of a local deployment on local node `i`.

    The Ray controller places the replicas of all other deployments.
    """

    def __init__(
        self, observer: NodeObserver, uses_ray: bool, request_node_count: Callable[[int], None]
    ) -> None:
        self._observer, self._uses_ray = observer, uses_ray
        self._request_node_count = request_node_count
        self._requested_node_count: int | None = None
        self._local_nodes: list[NodeClient] = []
        self._remote_nodes: dict[Placement, NodeClient] = {}
        self._configured_deployments: list[Deployment] = []
        self._on_demand_deployments: list[Deployment] = []  # only those that should be loaded
        # The next three are keyed by deployment id.
        self._desired_deployments: dict[str, Deployment] = {}
        self._assignments: dict[str, Assignment] = {}  # includes removed deployments that drain
        self._ready_replicas: dict[str, list[ReplicaState]] = {}

    @property
    def nodes(self) -> list[NodeClient]:
        return [*self._local_nodes, *self._remote_nodes.values()]

    @property
    def startup_replica_count(self) -> int:
        """One replica per local GPU, once the first node has reported the GPU count."""
        return max([1, *(node.gpu_count for node in self._local_nodes)])

    def set_deployments(self, deployments: list[Deployment]) -> None:
        self._configured_deployments = deployments
        self._update_desired_deployments()

    def set_on_demand_deployments(self, deployments: list[Deployment]) -> None:
        if deployments != self._on_demand_deployments:
            self._on_demand_deployments = deployments
            self._update_desired_deployments()

    def update_placements(self, placements: list[Placement]) -> None:
        # Serving nodes are kept: a Ray controller that has just restarted does not list them yet.
        # That includes a node that is loading or briefly unresponsive.
        serving_nodes = {
            node
            for node in self._remote_nodes.values()
            for deployment_id in node.replicas.keys() & self._desired_deployments
            if node.index < self._desired_deployments[deployment_id].replicas
        }
        previous_nodes = {node.name: node for node in self._remote_nodes.values()}
        for placement in self._remote_nodes.keys() - placements:
            if self._remote_nodes[placement] not in serving_nodes:
                self._remote_nodes.pop(placement).close()
        for placement in set(placements) - self._remote_nodes.keys():
            node = self._remote_nodes[placement] = NodeClient(
                placement.node_name, placement.address, placement.replica_index, self._observer
            )
            if previous := previous_nodes.get(node.name):  # The node restarted on another port.
                node.last_error = previous.last_error
                node.last_error_time = previous.last_error_time

    def reconcile_nodes(self) -> None:
        """Update the local node count, the assignments and the ready replicas.

        Call this when a deployment or a node changes, and periodically to finish drains.
        """
        local_deployments = [
            deployment
            for deployment in self._desired_deployments.values()
            if deployment.version == STARTUP_VERSION or not self._uses_ray
        ]
        required_node_counts = [
            int(not self._uses_ray),
            *(deployment.replicas for deployment in local_deployments),
            *(node.index + 1 for node in self._local_nodes if node.get_leased_deployment_ids()),
        ]
        self._resize_local_nodes(max(required_node_counts))
        retained_ids = set(self._desired_deployments).union(
            *(node.replicas for node in self._local_nodes)
        )
        for deployment_id in self._assignments.keys() - retained_ids:
            del self._assignments[deployment_id]
        self._ready_replicas = {}
        for node in self.nodes:
            deployments = local_deployments if node.is_local else self._desired_deployments.values()
            serving_ids = {
                deployment.id for deployment in deployments if node.index < deployment.replicas
            }
            if node.is_local:
                # A removed deployment stays assigned until its last lease is released.
                assigned_ids = serving_ids | node.get_leased_deployment_ids()
                node.assign_deployments(
                    [
                        assignment
                        for deployment_id, assignment in self._assignments.items()
                        if deployment_id in assigned_ids
                    ]
                )
            if node.state != "up":
                continue
            for deployment_id in serving_ids.intersection(node.replicas):
                if (replica := node.replicas[deployment_id]).report.state == "ready":
                    self._ready_replicas.setdefault(deployment_id, []).append(replica)

    def get_ready_replicas(self, deployment: Deployment) -> list[ReplicaState]:
        return self._ready_replicas.get(deployment.id, [])

    def has_failed_replica(self, deployment: Deployment) -> bool:
        replicas = (node.replicas.get(deployment.id) for node in self.nodes)
        return any(replica and replica.report.state == "failed" for replica in replicas)

    def has_finished_load(self, deployment: Deployment) -> bool:
        """Return whether a responsive node reports a replica that is ready or has failed."""
        replicas = (node.replicas.get(deployment.id) for node in self.nodes if node.state == "up")
        return any(replica and replica.report.state != "loading" for replica in replicas)

    def list_draining_replicas(self, node: NodeClient) -> list[ReplicaState]:
        """Return the replicas that `node` still reports, although they are no longer desired."""
        return [node.replicas[key] for key in node.replicas.keys() - self._desired_deployments]

    def get_candidate_replicas(
        self, model: ResolvedModel, excluded_nodes: list[NodeClient]
    ) -> list[ReplicaState]:
        """Return the ready replicas whose queue is not full, or raise ApiError if none is ready.

        If all queues are full, return them all: a full queue still accepts a tenant's fair share.
        """
        replicas = [
            replica
            for deployment in model.deployments
            for replica in self.get_ready_replicas(deployment)
            if replica.node not in excluded_nodes
        ]
        if not replicas:
            raise self.make_unavailable_error(model.name, model.deployments)
        return [replica for replica in replicas if not replica.report.full] or replicas

    def make_unavailable_error(self, model_name: str, deployments: list[Deployment]) -> ApiError:
        deployment_ids, causes = {deployment.id for deployment in deployments}, []
        for node in self.nodes:
            causes += [
                format_node_error(node.name, replica.report.error)
                for deployment_id, replica in node.replicas.items()
                if deployment_id in deployment_ids and replica.report.state == "failed"
            ]
            if node.state != "up" and node.last_error:
                causes.append(format_node_error(node.name, node.last_error))
        if causes:
            message = f"No replica of {quote_text(model_name)} is up. {causes[0]}"
            return ApiError.unavailable(message, "no_replica")
        message = f"The model {quote_text(model_name)} is still loading."
        return ApiError.unavailable(message, "model_loading")

    def describe_model(self, model: ResolvedModel, replica: ReplicaState) -> ModelInfo:
        report = replica.report
        status = LoadStatus("loaded", memory_bytes=report.memory_bytes, on_gpu=report.on_gpu)
        return create_model_info(model, report, status)

    async def check_liveness(self) -> None:
        """Raise ApiError if a local node is unresponsive or stalled.

        Remote nodes are ignored, because restarting this server would not fix them.
        """
        await asyncio.gather(*(node.poll_report() for node in self._local_nodes))
        for node in self._local_nodes:
            for deployment_id, replica in node.replicas.items():
                if (step_seconds := replica.report.step_seconds) > self._observer.stall_seconds:
                    assignment = self._assignments.get(deployment_id)
                    model_name = assignment.model if assignment else deployment_id
                    message = f"a step of {model_name} has run for {step_seconds:.0f} s"
                    raise ApiError.unavailable(format_node_error(node.name, message))

    def _update_desired_deployments(self) -> None:
        deployments = self._configured_deployments + self._on_demand_deployments
        self._desired_deployments = {deployment.id: deployment for deployment in deployments}
        self._assignments |= {deployment.id: deployment.assignment for deployment in deployments}
        self.reconcile_nodes()

    def _resize_local_nodes(self, node_count: int) -> None:
        if node_count == self._requested_node_count:
            return
        self._requested_node_count = node_count
        while len(self._local_nodes) > node_count:
            self._local_nodes.pop().close()
        for index in range(len(self._local_nodes), node_count):
            name, address = get_local_node_endpoint(index)
            self._local_nodes.append(NodeClient(name, address, index, self._observer))
        self._request_node_count(node_count)


def create_model_info(model: ResolvedModel, report: ReplicaReport, status: LoadStatus) -> ModelInfo:
    return ModelInfo(
        model.name,
        model.deployments[0].version,
        model.adapter or None,
        report.created,
        report.context,
        report.precision,
        report.fingerprints.get(model.adapter, ""),
        report.task,
        report.accepts_images,
        report.details,
        status,
    )
