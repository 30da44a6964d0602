"""Loads the replicas assigned to a node, and unloads the others once their requests end."""

import asyncio
import logging
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tiercel.errors import ApiError, StartError, get_first_line
from tiercel.models.devices import Device
from tiercel.models.load_context import LoadContext, get_load_context
from tiercel.models.memory_plan import MemoryInUseError
from tiercel.node.loaded_model import LoadedModel
from tiercel.node.memory_accountant import MemoryAccountant
from tiercel.node.replica import Replica
from tiercel.rpc.nodes import Assignment, NodeReport, ReplicaReport
from tiercel.settings import Settings

_DRAIN_POLL_SECONDS = 0.05
_RETRY_SECONDS = 30
_MAX_REPORT_FAILURES = 5  # consecutive failures
_log = logging.getLogger(__name__)


@dataclass
class _Load:
    """An assignment that has no replica yet."""

    assignment: Assignment
    context: LoadContext
    task: asyncio.Task[None]
    error: str = ""  # of the latest attempt

    @property
    def can_cancel(self) -> bool:
        """Cancelling does not stop the loading thread, whose memory would then be uncounted.

        Only a deployment, which may be downloading for hours, is abandoned regardless.
        """
        is_running = not self.task.done() and self.context.progress[0] != "queued"
        return not (self.assignment.on_demand and is_running)


class ReplicaManager:
    def __init__(self, settings: Settings, on_change: Callable[[], None], index: int = 0) -> None:
        """`index` is the node's index on its machine, which selects a GPU round-robin."""
        self._device = Device(settings, index)
        self._settings = settings
        self._on_change = on_change
        self._accountant = MemoryAccountant(self._device)
        self._load_lock = asyncio.Lock()  # also held while a load waits for memory
        self._assignments: dict[str, Assignment] = {}  # by deployment id
        self._loads: dict[str, _Load] = {}  # by deployment id
        self._unload_tasks: set[asyncio.Task[None]] = set()
        self._memory_freed = asyncio.Event()
        self._blocked_deployment_id: str | None = None  # whose load waits for `_memory_freed`
        self._last_error, self._last_error_time = "", 0.0
        self._report_failure_count = 0
        self.replicas: dict[str, Replica] = {}  # by deployment id
        self.fatal_error: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def load_replica(self, assignment: Assignment) -> None:
        """Load the model and start serving it. Raise StartError on failure."""
        context = get_load_context()
        async with self._load_lock:
            while True:
                self._memory_freed.clear()
                memory = self._accountant.measure_memory(self._count_pending_models(assignment))
                context.progress = "starting", None
                with suppress(MemoryInUseError):
                    weights = assignment.weights
                    model = await asyncio.to_thread(LoadedModel, weights, self._device, memory)
                    break
                context.progress = "queued", None
                await self._wait_for_memory(assignment.deployment_id)
            self._accountant.add_model(model, is_evictable=assignment.on_demand)
        self.replicas[assignment.deployment_id] = Replica(
            assignment.model, model, self._set_fatal_error
        )
        _log.info("Loaded %s: %s", assignment.model, model.summary)

    def set_assignments(self, assignments: list[Assignment]) -> None:
        self._assignments = {assignment.deployment_id: assignment for assignment in assignments}
        self._apply_assignments()

    def record_error(self, message: str) -> None:
        self._last_error, self._last_error_time = message, time.time()
        self._on_change()

    def create_report(self, coordinator_id: str) -> NodeReport:
        """Return the node's report, or raise ApiError. Repeated failures are fatal to the node."""
        try:
            report = self._build_report(coordinator_id)
        except Exception as error:
            cause = f"cannot report its state: {type(error).__name__}: {get_first_line(error)}"
            self._report_failure_count += 1
            if self._report_failure_count == 1:
                _log.exception("The node %s", cause)
            if self._report_failure_count >= _MAX_REPORT_FAILURES and not self.fatal_error.done():
                self.fatal_error.set_exception(StartError(f"the node {cause}"))
            raise ApiError.unavailable(f"it {cause}") from None
        self._report_failure_count = 0
        return report

    def check_weights(self) -> None:
        """Fail the node if a mapped weights file was modified. Its successor repacks the file."""
        for replica in self.replicas.values():
            for file in replica.model.weights_files:
                if file.is_modified():
                    self._set_fatal_error(
                        StartError(f"the packed weights {file.path} were modified while in use")
                    )

    def _build_report(self, coordinator_id: str) -> NodeReport:
        replicas = [
            replica.create_report(deployment_id, coordinator_id)
            for deployment_id, replica in self.replicas.items()
        ]
        for deployment_id in self._loads.keys() - self.replicas.keys():
            load = self._loads[deployment_id]
            stage, progress = (None, None) if load.error else load.context.progress
            replicas.append(
                ReplicaReport(
                    deployment=deployment_id,
                    state="failed" if load.error else "loading",
                    error=load.error,
                    stage=stage,
                    progress=progress,
                    # What is already being unloaded may be enough.
                    needs_memory=deployment_id == self._blocked_deployment_id
                    and not (self._unload_tasks or self._memory_freed.is_set()),
                )
            )
        device_health = self._device.describe_health()
        return NodeReport(
            os.getpid(),
            device_health,
            replicas,
            self._last_error,
            self._last_error_time,
            is_exiting=self.fatal_error.done(),
            gpu_count=len(self._device.gpus),
        )

    def _apply_assignments(self) -> None:
        for deployment_id in self._loads.keys() - self._assignments.keys():
            if self._loads[deployment_id].can_cancel:
                self._loads.pop(deployment_id).task.cancel()
        for deployment_id in self.replicas.keys() - self._assignments.keys():
            task = asyncio.create_task(self._unload_replica(self.replicas.pop(deployment_id)))
            self._unload_tasks.add(task)
            task.add_done_callback(self._finish_unload)
        for deployment_id, assignment in self._assignments.items():
            if deployment_id not in self._loads and deployment_id not in self.replicas:
                context = LoadContext(allows_downloads=not assignment.on_demand)
                with context.activate():  # The task copies the context variable.
                    task = asyncio.create_task(self._load_with_retries(deployment_id))
                # The deployment may be unassigned during a load that cannot be cancelled.
                task.add_done_callback(lambda _: self._apply_assignments())
                self._loads[deployment_id] = _Load(assignment, context, task)
        self._on_change()

    def _count_pending_models(self, assignment: Assignment) -> int:
        """Return how many models, this one included, will divide the available memory."""
        if assignment.on_demand:
            return 1
        fixed_ids = {key for key, entry in self._assignments.items() if not entry.on_demand}
        startup_count = len(self._settings.parse_model_specs())
        loaded_count = len(self.replicas.keys() - (self._assignments.keys() - fixed_ids))
        fixed_count = max(1, max(startup_count, len(fixed_ids)) - loaded_count)
        return fixed_count + self._settings.on_demand  # On-demand models get one share together.

    async def _wait_for_memory(self, deployment_id: str) -> None:
        self._blocked_deployment_id = deployment_id
        try:
            self._apply_assignments()  # It reports the shortage, or cancels an unassigned load.
            await self._memory_freed.wait()
        finally:
            self._blocked_deployment_id = None

    async def _load_with_retries(self, deployment_id: str) -> None:
        load = self._loads[deployment_id]
        while True:
            try:
                await self.load_replica(load.assignment)
                del self._loads[deployment_id]
                return
            except Exception as error:
                _log.error("%s", error, exc_info=not isinstance(error, StartError))
                load.error = str(error) or type(error).__name__
                self.record_error(load.error)
            if load.assignment.on_demand:  # The next request starts another load.
                return
            await asyncio.sleep(_RETRY_SECONDS)

    async def _unload_replica(self, replica: Replica) -> None:
        replica.unload_when_idle()
        while not replica.is_idle:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        name, reference = replica.name, weakref.ref(replica.model)
        del replica
        await self._accountant.free_model(reference)
        _log.info("Unloaded %s", name)

    def _finish_unload(self, task: asyncio.Task[None]) -> None:
        self._unload_tasks.remove(task)
        self._memory_freed.set()

    def _set_fatal_error(self, error: Exception) -> None:
        """Record an engine failure, after which the node must be restarted."""
        if not self.fatal_error.done():
            self.fatal_error.set_exception(error)
            self.record_error(f"the engine failed: {error}")
