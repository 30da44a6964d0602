"""A served model: its queue capacity, and the dispatch of engine outputs to listeners."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tiercel import _engine
from tiercel.errors import ApiError
from tiercel.node.loaded_model import LoadedModel
from tiercel.rpc.nodes import NODE_LOST, ReplicaReport

# Called with each output of one sequence, or with the error that ended the step loop.
OutputListener = Callable[["_engine._EngineOutput | Exception"], None]


class Replica:
    def __init__(
        self, name: str, model: LoadedModel, on_engine_failure: Callable[[Exception], None]
    ) -> None:
        self.name, self.model, self.engine = name, model, model.engine
        self._creation_time, self._on_engine_failure = int(time.time()), on_engine_failure
        self._capacity = model.settings.max_running + model.settings.max_queue
        self._reserved_slots: Counter[int] = Counter()  # by tenant
        self._request_counts: Counter[str] = Counter()  # by coordinator id
        self._is_unloading = False
        self._sequence_ids = itertools.count()
        self._listeners: dict[int, OutputListener] = {}  # by sequence id
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self.engine, self._dispatch_outputs)

    @property
    def is_idle(self) -> bool:
        return not self._request_counts.total()

    @contextmanager
    def track_request(self, coordinator_id: str) -> Iterator[None]:
        self._request_counts[coordinator_id] += 1
        try:
            yield
        finally:
            self._request_counts[coordinator_id] -= 1
            if self._is_unloading:
                self.unload_when_idle()

    def unload_when_idle(self) -> None:
        """Release the event loop's reference to the model once its requests have ended."""
        self._is_unloading = True
        if self.is_idle:
            self._loop.remove_reader(self.engine)

    def reserve_slots(self, tenant: int, count: int) -> None:
        """Reserve a queue slot for each of `count` sequences, or raise ApiError.

        An idle replica accepts any `count`. A full queue still accepts a tenant's fair share, so
        that one tenant cannot starve the others.
        """
        total, tenant_slots = self._reserved_slots.total(), self._reserved_slots[tenant]
        tenant_count = len(self._reserved_slots) + (tenant_slots == 0)
        fair_share = max(1, self._capacity // (2 * tenant_count))
        if total and total + count > self._capacity and tenant_slots + count > fair_share:
            message = f"the queue for {self.name} is full; try again shortly."
            raise ApiError.unavailable(message, "queue_full")
        self._reserved_slots[tenant] += count

    def release_slots(self, tenant: int, count: int) -> None:
        self._reserved_slots[tenant] -= count
        if not self._reserved_slots[tenant]:
            del self._reserved_slots[tenant]

    def start_sequence(self, listener: OutputListener, submit: Callable[[int], None]) -> int:
        """Call `submit` with a new sequence id, and return the id."""
        sequence_id = next(self._sequence_ids)
        submit(sequence_id)
        self._listeners[sequence_id] = listener
        return sequence_id

    def cancel_sequence(self, sequence_id: int) -> None:
        """Cancel the sequence, unless it has finished."""
        if self._listeners.pop(sequence_id, None):
            self.engine.cancel_request(sequence_id)

    def create_report(self, deployment_id: str, coordinator_id: str) -> ReplicaReport:
        model, stats = self.model, self.engine.get_stats()
        return ReplicaReport(
            deployment=deployment_id,
            state="ready",
            created=self._creation_time,
            context=model.max_input_length,
            precision=model.precision,
            task=model.task,
            accepts_images=model.vision is not None,
            details=model.details,
            memory_bytes=model.memory_bytes,
            on_gpu=model.on_gpu,
            fingerprints=model.fingerprints,
            running=stats.num_running,
            waiting=stats.num_waiting,
            elsewhere=self._request_counts.total() - self._request_counts[coordinator_id],
            full=self._reserved_slots.total() >= self._capacity,
            kv_used=stats.num_used_pages / model.page_count,
            preemptions=stats.num_preemptions,
            step_seconds=stats.step_seconds,
        )

    def _dispatch_outputs(self) -> None:
        listeners = self._listeners
        try:
            outputs = self.engine.drain_outputs()
        except Exception as error:
            self._loop.remove_reader(self.engine)
            self._on_engine_failure(error)
            for pending_listener in list(listeners.values()):
                pending_listener(ApiError(500, f"the engine failed: {error}", NODE_LOST))
            return
        for output in outputs:
            sequence_id, finish_reason = output[0], output[3]
            get_listener = listeners.get if finish_reason is None else listeners.pop
            if listener := get_listener(sequence_id, None):
                listener(output)
