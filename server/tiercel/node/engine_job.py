"""The base class of the jobs that submit sequences to the engine."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from tiercel.errors import ApiError
from tiercel.node.job import Job
from tiercel.node.replica import OutputListener
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.rpc.common import Message


class EngineJob(Job):
    """Reserves a queue slot for each sequence. On any exit, releases and cancels what remains."""

    def __init__(
        self, replica: ReplicaHandle, emit: Callable[[Message], None], sequence_count: int
    ) -> None:
        super().__init__(replica, emit)
        self.sequence_ids: list[int] = []  # of the sequences that were submitted
        self._unfinished_count = sequence_count
        self._completion: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @abstractmethod
    async def submit_request(self) -> None:
        """Validate the request, submit its sequences and count their prompt tokens."""

    @abstractmethod
    async def emit_results(self, completion: Awaitable[None]) -> None:
        """Emit Accepted before any other event, and await `completion`."""

    async def run(self) -> None:
        self.replica.reserve_slots(self._unfinished_count)
        try:
            await self.submit_request()
            await self.emit_results(self._completion)
        finally:
            self.replica.release_slots(self._unfinished_count)
            for sequence_id in self.sequence_ids:
                self.replica.cancel_sequence(sequence_id)

    def guard_listener(self, process_output: Callable[[Any], None]) -> OutputListener:
        """Wrap `process_output` so that its errors fail this job, not the others in the step."""

        def guarded_listener(output: Any) -> None:
            if not self._completion.done():
                try:
                    if isinstance(output, Exception):
                        raise output
                    process_output(output)
                except Exception as error:
                    self._completion.set_exception(error)

        return guarded_listener

    def finish_sequence(self) -> None:
        self.replica.release_slots(1)
        self._unfinished_count -= 1
        if self._unfinished_count == 0:
            self._completion.set_result(None)


def create_unsupported_model_error(reason: str) -> ApiError:
    return ApiError.invalid(f"This model {reason}.", "model", "unsupported_model")


def create_non_finite_output_error() -> ApiError:
    return ApiError(500, "the model's output is not finite", "engine_failed")
