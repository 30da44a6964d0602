"""Kills the actors of other Tiercel versions once no server uses them.

An actor outlives the server that started it, and neither its methods nor its RPC messages are
compatible across versions. Each version therefore has its own Ray namespace, so that servers and
actors of different versions never connect. An outdated actor still holds its CPUs and GPU.
"""

import logging
import time
from contextlib import suppress
from typing import Any

from tiercel import __version__
from tiercel.store.servers import ServerStatus

# A running server is briefly not listed when its coordinator or the database restarts.
_GRACE_SECONDS = 5
_log = logging.getLogger(__name__)


class OutdatedActorReaper:
    def __init__(self, ray: Any, namespace_prefix: str) -> None:
        self._ray, self._namespace_prefix = ray, namespace_prefix
        self.current_namespace = self._get_namespace(__version__)
        self._kill_times: dict[str, float] = {}  # by namespace
        self._reported_server_ids: set[str] = set()

    def reap_actors(self, actors: list[dict[str, str]], live_servers: list[ServerStatus]) -> None:
        """`actors` holds the "name" and "namespace" of every named actor in the cluster."""
        outdated_namespaces = {
            actor["namespace"]
            for actor in actors
            if actor["namespace"].startswith(self._namespace_prefix)
        } - {self.current_namespace}
        unused_namespaces = outdated_namespaces.copy()
        for server in live_servers:
            if (namespace := self._get_namespace(server.version)) in outdated_namespaces:
                unused_namespaces.discard(namespace)
                self._report_server(server)
        now = time.monotonic()
        self._kill_times = {
            namespace: self._kill_times.get(namespace, now + _GRACE_SECONDS)
            for namespace in unused_namespaces
        }
        for actor in actors:
            if (
                actor["namespace"] in unused_namespaces
                and now >= self._kill_times[actor["namespace"]]
            ):
                self._kill_actor(actor["name"], actor["namespace"])

    def _get_namespace(self, version: str) -> str:
        """Return the namespace of `version`. Releases up to 0.2.1 use the bare prefix."""
        return f"{self._namespace_prefix}-{version}" if version else self._namespace_prefix

    def _report_server(self, server: ServerStatus) -> None:
        if server.id not in self._reported_server_ids:
            self._reported_server_ids.add(server.id)
            _log.warning(
                "The server on %s runs Tiercel %s, not %s. Its Ray actors keep their CPUs and GPUs "
                "until it stops, so this server's replicas may have to wait for resources.",
                server.host,
                server.version or "0.2.1 or earlier",
                __version__,
            )

    def _kill_actor(self, name: str, namespace: str) -> None:
        with suppress(ValueError):  # Another controller has already killed it.
            self._ray.kill(self._ray.get_actor(name, namespace=namespace))
            _log.info(
                "Killed replica %s of another Tiercel version (namespace %s)", name, namespace
            )
