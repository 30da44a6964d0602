"""The entry point of a supervised process: the coordinator, a node or the Ray controller."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

from tiercel.errors import StartError
from tiercel.process.garbage_collection import enable_gc_after_imports
from tiercel.settings import Settings


class SupervisorChannel:
    """The role's end of the socket to the supervisor, which is its standard input.

    Each message is one byte: 0 reports readiness, and N + 1 requests N local nodes.
    """

    before_exit: Callable[[], None] | None = None

    def report_ready(self) -> None:
        self._send_message(0)

    def request_node_count(self, count: int) -> None:
        self._send_message(count + 1)

    def answer_ping(self) -> bool:
        """Read a ping and answer it. Return False if the supervisor closed the socket."""
        with suppress(ConnectionError):
            if os.read(0, 1):
                self.report_ready()
                return True
        return False

    def _send_message(self, message: int) -> None:
        with suppress(OSError):  # The supervisor is stopping, so this process will exit too.
            os.write(0, bytes([message]))


def run_role(name: str, *arguments: int) -> None:
    """Run role `name`. Exit when the supervisor disconnects, without joining loader threads."""
    gc.disable()  # Imports allocate many objects but produce little garbage.
    serve, supervisor = import_module(f"tiercel.{name}.service").serve, SupervisorChannel()
    enable_gc_after_imports()

    def answer_ping_or_exit() -> None:
        if supervisor.answer_ping():
            return
        try:
            if supervisor.before_exit:
                supervisor.before_exit()
        finally:
            os._exit(0)

    async def serve_until_exit() -> None:
        asyncio.get_running_loop().add_reader(0, answer_ping_or_exit)
        try:
            await serve(Settings.from_environment(), supervisor, *arguments)
        except StartError as error:
            print(f"tiercel: {error}", file=sys.stderr, flush=True)
        except Exception:
            logging.getLogger(__name__).exception("The %s failed", name)
        os._exit(1)

    asyncio.run(serve_until_exit())
