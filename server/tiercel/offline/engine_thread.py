"""A thread whose event loop runs the node's jobs on one replica."""

import asyncio
import os
import sys
import threading
from concurrent.futures import Future

from msgspec.structs import replace

from tiercel.node.job_factory import create_job
from tiercel.node.loaded_model import LoadedModel
from tiercel.node.replica import Replica
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.generation import InferenceRequest
from tiercel.rpc.protocol import to_failure

# The events between Accepted and Usage with the usage, a failure, or None if the job was cancelled.
# A job never ends with an exception, whose traceback would keep the model in memory.
JobOutcome = tuple[list[Message], Usage] | Failure | None

CLOSED_MESSAGE = "the model was closed"


class EngineThread:
    """Owns the model until `stop`. Any thread may call its methods."""

    def __init__(self, name: str, model: LoadedModel) -> None:
        self._process_id = os.getpid()
        self._lock = threading.Lock()  # No job is submitted after the stop request.
        self._is_stopped = False
        self._engine_error = ""
        # With a factory, the runner does not become the calling thread's current event loop.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop, self._stop_event = self._runner.get_loop(), asyncio.Event()
        self._replica: Replica | None = None
        # Callers limit their own requests, so the queue never rejects one.
        model.settings = replace(model.settings, max_queue=sys.maxsize)
        self._loop.call_soon(self._create_replica, name, model)
        # The interpreter joins other threads before it runs the exit handler that calls `stop`.
        self._thread = threading.Thread(target=self._run_loop, name="tiercel", daemon=True)
        self._thread.start()

    def submit_job(self, request: InferenceRequest, adapter: str) -> Future[JobOutcome]:
        """Return a future whose cancellation cancels the job. `stop` cancels it too."""
        if os.getpid() != self._process_id:
            raise RuntimeError("the model was loaded before a fork; load it in the child process")
        with self._lock:
            if self._is_stopped:
                raise RuntimeError(CLOSED_MESSAGE)
            return asyncio.run_coroutine_threadsafe(
                self._run_checked_job(request, adapter), self._loop
            )

    def stop(self) -> None:
        """Cancel all jobs and release the model. Call it once."""
        if os.getpid() != self._process_id:  # A forked child has neither thread nor engine.
            return
        with self._lock:
            self._is_stopped = True
            self._loop.call_soon_threadsafe(self._stop_event.set)
        if threading.current_thread() is not self._thread:  # The garbage collector may call this.
            self._thread.join()

    def _run_loop(self) -> None:
        with self._runner:
            self._runner.run(self._stop_event.wait())
        self._replica = None

    def _create_replica(self, name: str, model: LoadedModel) -> None:
        self._replica = Replica(name, model, self._record_engine_error)

    def _record_engine_error(self, error: Exception) -> None:
        self._engine_error = f"the engine failed: {error}"

    async def _run_checked_job(self, request: InferenceRequest, adapter: str) -> JobOutcome:
        outcome = None if self._engine_error else await self._run_job(request, adapter)
        if error := self._find_fatal_error():
            raise RuntimeError(error)
        return outcome

    async def _run_job(self, request: InferenceRequest, adapter: str) -> JobOutcome:
        assert self._replica
        events: list[Message] = []
        job = create_job(ReplicaHandle(self._replica, 0, adapter), request, events.append)
        try:
            await job.run()
        except Exception as error:
            return to_failure(error)
        except asyncio.CancelledError:
            return None
        return events[1:], job.usage

    def _find_fatal_error(self) -> str:
        """Describe a fault after which a server would restart its node, or return ""."""
        assert self._replica
        for file in self._replica.model.weights_files:
            if file.is_modified():
                return f"the packed weights {file.path} were modified while in use"
        return self._engine_error
