"""A node inside a Ray actor. Its private key is never sent to another process."""

import asyncio
import logging
import os
import socket
import ssl
import tempfile
from functools import partial
from pathlib import Path

import msgspec
import ray

from tiercel.process import logs
from tiercel.rpc import tls
from tiercel.rpc.nodes import Assignment, Placement, get_restart_timeout
from tiercel.settings import Settings
from tiercel.store.certificate_authority import (
    encode_private_key,
    encode_public_key,
    generate_private_key,
)


class NodeActor:
    def __init__(
        self, label: str, assignment: Assignment, setting_overrides: dict[str, object]
    ) -> None:
        """Settings absent from `setting_overrides` come from this machine's environment."""
        self._name = f"{socket.gethostname()}/{label}"
        self._index = int(label.rpartition(".")[2])
        self._assignment, self._private_key = assignment, generate_private_key()
        self._settings = msgspec.structs.replace(Settings.from_environment(), **setting_overrides)
        self._ssl_context: ssl.SSLContext | None = None
        self._listen_lock = asyncio.Lock()
        logs.configure_logging()

    async def get_public_key(self) -> bytes:
        return encode_public_key(self._private_key)

    async def listen(self, certificate: bytes, ca_certificate: bytes) -> Placement:
        """Start the node on the first call. Later calls replace its certificate."""
        async with self._listen_lock:
            with tempfile.TemporaryDirectory() as directory:
                identity_path, ca_path = Path(directory, "node.pem"), Path(directory, "ca.pem")
                identity_path.write_bytes(certificate + encode_private_key(self._private_key))
                ca_path.write_bytes(ca_certificate)
                context = tls.create_tls_context(identity_path, ca_path, server_side=True)
                if self._ssl_context:
                    self._ssl_context.load_cert_chain(identity_path)
            if not self._ssl_context:
                self._placement = await self._start_node(context)
                self._ssl_context = context
        return self._placement

    async def get_idle_seconds(self) -> float:
        return self._node.idle_seconds if self._ssl_context else float("inf")

    async def _start_node(self, context: ssl.SSLContext) -> Placement:
        from tiercel.node.service import NodeProtocol, NodeService

        self._node = node = NodeService(self._name, self._settings)
        node.replica_manager.set_assignments([self._assignment])
        self._node_task = asyncio.create_task(node.run_until_failure())
        self._watchdog = asyncio.create_task(self._watch_steps())
        for task in (self._node_task, self._watchdog):
            task.add_done_callback(_exit_process)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        loop = asyncio.get_running_loop()
        server = await loop.create_server(partial(NodeProtocol, node), host, 0, ssl=context)
        return Placement(self._name, f"{host}:{server.sockets[0].getsockname()[1]}", self._index)

    async def _watch_steps(self) -> None:
        """Raise if an engine step hangs. The Ray controller restarts an unresponsive process."""
        timeout = get_restart_timeout(self._settings.stall_seconds)
        replicas = self._node.replica_manager.replicas
        while all(
            replica.engine.get_stats().step_seconds <= timeout for replica in replicas.values()
        ):
            await asyncio.sleep(1)
        raise TimeoutError(f"an engine step has run for over {timeout:.0f} s")


def _exit_process(task: asyncio.Task[None]) -> None:
    logging.getLogger(__name__).error("The node failed", exc_info=task.exception())
    os._exit(1)  # Ray restarts the actor.
