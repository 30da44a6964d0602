"""A thread pool that tenants share through a FairQueue."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from tiercel.node.structured.compile_check import STACK_BYTES
from tiercel.process.fair_queue import FairQueue

Result = TypeVar("Result")

_stack_size_lock = threading.Lock()


@asynccontextmanager
async def acquire_slot(queue: FairQueue, tenant: int) -> AsyncIterator[None]:
    started = asyncio.Event()
    entry = queue.add_entry(tenant, started.set)
    try:
        await started.wait()
        yield
    finally:
        queue.remove_entry(entry)


class FairExecutor:
    """Starts its threads on demand. They exit when the executor is garbage-collected."""

    def __init__(self, name: str, *, shared_slots: int, max_slots: int) -> None:
        self._queue = FairQueue(shared_slots, max_slots)
        self._thread_pool = ThreadPoolExecutor(max_slots, name)

    async def run_function(
        self, tenant: int, function: Callable[[threading.Event], Result]
    ) -> Result:
        """Call `function` on a thread once `tenant` has a slot, and return its result.

        Cancelling the caller removes a queued call, or sets the event that a running `function`
        was given. The slot is held until it returns, so a tenant cannot gain threads by cancelling.
        """
        started, cancelled = asyncio.Event(), threading.Event()
        entry = self._queue.add_entry(tenant, started.set)
        try:
            await started.wait()
            future = asyncio.wrap_future(self._submit_function(function, cancelled))
        except BaseException:
            self._queue.remove_entry(entry)
            raise
        future.add_done_callback(lambda _: self._queue.remove_entry(entry))
        try:
            await asyncio.wait([future])  # Unlike `await future`, it does not cancel the future.
        except asyncio.CancelledError:
            cancelled.set()
            future.add_done_callback(asyncio.Future.exception)  # marks any error as retrieved
            raise
        return future.result()

    def _submit_function(
        self, function: Callable[[threading.Event], Result], cancelled: threading.Event
    ) -> Future[Result]:
        # `submit` may start a thread. The stack size is global, and a program that embeds the
        # engine keeps its own.
        with _stack_size_lock:
            previous_size = threading.stack_size(STACK_BYTES)
            try:
                return self._thread_pool.submit(function, cancelled)
            finally:
                threading.stack_size(previous_size)
