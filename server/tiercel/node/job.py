"""The base class of the jobs that run requests on a replica."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import msgspec

from tiercel.node.replica_handle import ReplicaHandle
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.generation import InferenceRequest
from tiercel.rpc.nodes import TokenTiming

Result = TypeVar("Result")

_LARGE_REQUEST_BYTES = 2**18


class Job(ABC):
    """Runs one request. `usage` and `timing` stay current, so they are valid after a failure."""

    max_inline_bytes = 0  # Requests of up to this size are tokenized on the event loop.

    def __init__(self, replica: ReplicaHandle, emit: Callable[[Message], None]) -> None:
        self.replica, self.model, self.emit = replica, replica.model, emit
        self.usage, self.timing = Usage(), TokenTiming()

    @abstractmethod
    async def run(self) -> None:
        """Emit Accepted and then the request's events, or raise ApiError."""

    async def run_tokenizer(
        self, request: InferenceRequest, tokenize: Callable[[threading.Event], Result]
    ) -> Result:
        """Call `tokenize`, with an event that is set if the job is cancelled during the call."""
        size, model = len(msgspec.msgpack.encode(request)), self.model
        if size <= self.max_inline_bytes:
            return tokenize(threading.Event())
        # Large requests have their own queue, so a tenant's short prompts do not wait for them.
        is_large = size > _LARGE_REQUEST_BYTES
        executor = model.large_input_executor if is_large else model.tokenizer_executor
        return await executor.run_function(self.replica.tenant, tokenize)
