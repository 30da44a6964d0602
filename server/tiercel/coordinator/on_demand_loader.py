"""Decides which on-demand models are loaded, and holds requests until their model is ready.

The coordinator decides, because only it knows the leases: a replica stays assigned until its last
lease is released. The node loads one model at a time, and reports when a load needs memory.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tiercel.coordinator.model_registry import ResolvedModel
from tiercel.coordinator.node_client import NodeClient, ReplicaState
from tiercel.coordinator.node_manager import NodeManager, create_model_info
from tiercel.coordinator.on_demand_catalog import CatalogEntry, OnDemandDeployment
from tiercel.coordinator.request_state import RequestState
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.control import LoadStatus, ModelInfo
from tiercel.rpc.nodes import STOPPED_REASON, ReplicaReport, format_node_error
from tiercel.settings import Settings

# Called with None when the request should try to acquire a lease again, or else with its error.
ResumeCallback = Callable[[ApiError | None], None]

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Model:
    deployment: OnDemandDeployment
    report: ReplicaReport  # from the latest load, or else from the pull
    is_desired: bool = False  # If false, a replica that still exists is draining.
    error: str | None = None  # of the latest load
    last_used: float = 0  # on the monotonic clock
    idle_timeout: float = math.inf  # Each load resets it to the server's.
    # A request stays here until it has a lease, so that the model is not evicted before it serves
    # the requests that loaded it. The callback is None once it has been called.
    waiters: dict[RequestState, ResumeCallback | None] = field(default_factory=dict)

    def resume_waiters(self, error: ApiError | None = None) -> None:
        callbacks = list(filter(None, self.waiters.values()))
        self.waiters = {} if error else dict.fromkeys(self.waiters)
        for resume in callbacks:
            resume(error)


class OnDemandLoader:
    """Runs on-demand models on the first local node."""

    def __init__(self, settings: Settings, node_manager: NodeManager) -> None:
        self._settings, self._node_manager = settings, node_manager
        self._idle_timeout = settings.parse_idle_timeout() or math.inf
        self._models: dict[str, _Model] = {}  # by deployment id

    @property
    def deployments(self) -> list[OnDemandDeployment]:
        return [model.deployment for model in self._models.values()]

    @property
    def _node(self) -> NodeClient:
        return self._node_manager.nodes[0]

    def set_catalog(self, entries: Iterable[CatalogEntry]) -> None:
        previous_models, self._models = self._models, {}
        for deployment, report in entries:
            model = previous_models.pop(deployment.id, None) or _Model(deployment, report)
            self._models[deployment.id] = model
        for model in previous_models.values():
            model.resume_waiters()  # They resolve the name again.
        self._assign_models()

    def defer_request(self, request: RequestState, resume: ResumeCallback) -> bool:
        """Return False if `request` need not wait. Otherwise load its model, then call `resume`.

        Raise ApiError if too many requests of its key are waiting.
        """
        assert request.model
        if not (model := self._models.get(request.model.deployments[0].id)):
            return False
        model.waiters.pop(request, None)
        if self._node_manager.get_ready_replicas(model.deployment):
            model.last_used = time.monotonic()
            return False
        self._check_waiter_limit(model, request)
        model.waiters[request] = resume
        if not model.is_desired:
            self.reconcile_models()
        return True

    def set_idle_timeout(self, resolved: ResolvedModel, seconds: float) -> None:
        """Raise ApiError unless `resolved` is an on-demand model."""
        if not (model := self._models.get(resolved.deployments[0].id)):
            message = (
                f"'keep_alive' cannot unload {quote_text(resolved.name)}, "
                "because it is not served on demand."
            )
            raise ApiError.invalid(message, "keep_alive")
        model.idle_timeout = seconds
        self.reconcile_models()

    def reconcile_models(self) -> None:
        """Load, evict and expire models. Call this when a node changes, and periodically."""
        if not self._models:
            return
        replicas = self._node.replicas
        needs_memory = any(replica.report.needs_memory for replica in replicas.values())
        for deployment_id, model in self._models.items():
            self._update_model(model, replicas.get(deployment_id), needs_memory)
        self._assign_models()
        if needs_memory:
            self._evict_model()
        for model in self._models.values():
            if self._node_manager.get_ready_replicas(model.deployment):
                model.resume_waiters()

    def handle_node_loss(self, node: NodeClient) -> None:
        """Fail the loads in progress. Repeating one that killed the node would never end."""
        if not self._models or node is not self._node:
            return
        for model in self._models.values():
            if model.is_desired and model.waiters:
                self._fail_load(model, node.last_error or STOPPED_REASON, is_retryable=True)
            model.is_desired = False
        self._assign_models()

    def describe_model(self, resolved: ResolvedModel) -> ModelInfo | None:
        """Return None unless `resolved` is an on-demand model."""
        if not (model := self._models.get(resolved.deployments[0].id)):
            return None
        return create_model_info(resolved, model.report, self._get_status(model))

    def _get_status(self, model: _Model) -> LoadStatus:
        replica = self._node.replicas.get(model.deployment.id)
        if (
            replica
            and replica.report.state == "ready"
            and (model.is_desired or replica.lease_count)
        ):
            idle_seconds = 0 if replica.lease_count else time.monotonic() - model.last_used
            expires_at = time.time() - idle_seconds + model.idle_timeout
            return LoadStatus(
                "loaded",
                memory_bytes=replica.report.memory_bytes,
                on_gpu=replica.report.on_gpu,
                expires_at=expires_at if math.isfinite(expires_at) else None,
            )
        if replica and replica.report.state == "loading":
            return LoadStatus("loading", replica.report.stage, replica.report.progress)
        if model.is_desired or model.waiters:
            return LoadStatus("loading", "queued")
        return LoadStatus("failed", error=model.error) if model.error else LoadStatus("unloaded")

    def _update_model(
        self, model: _Model, replica: ReplicaState | None, needs_memory: bool
    ) -> None:
        for request in [request for request in model.waiters if request.record.ended]:
            del model.waiters[request]
        if not model.is_desired:
            # The report of a replica that was unassigned is stale, so wait until it disappears.
            # A replica with a lease is still assigned, and its eviction can be cancelled.
            can_assign = not replica or (replica.lease_count > 0 and not needs_memory)
            if model.waiters and can_assign:
                model.is_desired, model.error = True, None
                model.idle_timeout = self._idle_timeout
            return
        if not replica:
            return
        now, report = time.monotonic(), replica.report
        is_busy = model.waiters or replica.lease_count or report.state == "loading"
        if is_busy:
            model.last_used = now
        if report.state == "failed":
            self._fail_load(model, report.error, is_retryable=False)
        elif report.state == "loading":
            # A load that has started continues without requests, for a client that timed out.
            model.is_desired = bool(model.waiters) or report.stage != "queued"
        else:
            model.report = report
            if not is_busy and now - model.last_used >= model.idle_timeout:
                self._unload_model(model, f"it was idle for {model.idle_timeout:g} s")

    def _evict_model(self) -> None:
        """Unload the least recently used idle model, or if there is none, drain a busy one.

        A draining model gets no new leases, so continuous requests cannot starve the load.
        """
        draining = self._node_manager.list_draining_replicas(self._node)
        if any(not replica.lease_count for replica in draining):
            return  # The node has yet to report what this frees.
        lease_counts = {
            model: replica.lease_count
            for model in self._models.values()
            for replica in self._node_manager.get_ready_replicas(model.deployment)
            if not model.waiters
        }
        idle_models = [model for model, lease_count in lease_counts.items() if not lease_count]
        if candidates := idle_models or ([] if draining else list(lease_counts)):
            victim = min(candidates, key=lambda model: model.last_used)
            self._unload_model(victim, "another model needs its memory")
            self._assign_models()

    def _unload_model(self, model: _Model, reason: str) -> None:
        model.is_desired = False
        _log.info("Unloading %s: %s", model.deployment.model, reason)

    def _fail_load(self, model: _Model, cause: str, *, is_retryable: bool) -> None:
        model.is_desired, model.error = False, format_node_error(self._node.name, cause)
        message = f"The model {quote_text(model.deployment.model)} failed to load. {model.error}"
        # The SDKs retry a 503 by default, which would repeat a slow load for the same error.
        headers = None if is_retryable else {"x-should-retry": "false"}
        model.resume_waiters(ApiError(503, message, "model_load_failed", headers=headers))

    def _assign_models(self) -> None:
        self._node_manager.set_on_demand_deployments(
            [model.deployment for model in self._models.values() if model.is_desired]
        )

    def _check_waiter_limit(self, model: _Model, request: RequestState) -> None:
        """Limit each key to the capacity of the replica's queue, so none can exclude another."""
        settings = self._settings.apply_overrides(model.deployment.weights.settings)
        settings = settings.apply_device_defaults(self._node.gpu_count > 0)
        capacity, key_id = settings.max_running + settings.max_queue, request.record.key_id
        if len(model.waiters) >= capacity and (
            sum(waiter.record.key_id == key_id for waiter in model.waiters) >= capacity
        ):
            message = (
                f"Too many requests are waiting for {quote_text(model.deployment.model)} to load."
            )
            raise ApiError.unavailable(message, "queue_full")
