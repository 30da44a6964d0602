"""Periodic work: reload the configuration, publish the server's status and finish rollouts."""

import os
import socket
import time
from contextlib import suppress

from sqlalchemy import Connection

from tiercel import __version__
from tiercel.coordinator.circuit_breaker import DatabaseUnavailableError
from tiercel.coordinator.state import CoordinatorState
from tiercel.store import audit, deployments, servers

# Every node state change triggers an iteration, so iterations can be far more frequent than this.
_MIN_REFRESH_INTERVAL_SECONDS = 0.25


class MaintenanceLoop:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._published_status: servers.ServerStatus | None = None
        self._next_heartbeat_time = self._next_refresh_time = 0.0

    def run_iteration(self) -> None:
        state, now = self._state, time.monotonic()
        state.node_manager.reconcile_nodes()  # Routing must not depend on the database.
        if now >= self._next_refresh_time:
            self._next_refresh_time = now + _MIN_REFRESH_INTERVAL_SECONDS
            state.try_refresh_config()
        state.on_demand.reconcile_models()
        with suppress(DatabaseUnavailableError), state.circuit_breaker.guard_access():
            self._publish_status()
            self._finish_rollouts()

    def _publish_status(self) -> None:
        state, now = self._state, time.monotonic()
        status = servers.ServerStatus(
            id=state.server_id,
            coordinator=state.coordinator_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            startup=state.startup_deployments,
            nodes=[node.get_status() for node in state.node_manager.nodes],
            version=__version__,
            on_demand=list(state.on_demand.deployments),
        )
        is_heartbeat_due = now >= self._next_heartbeat_time
        if status == self._published_status and not is_heartbeat_due:
            return
        with state.database.begin_write(durable=False) as connection:
            servers.save_status(connection, status)
            if is_heartbeat_due:
                live_ids = [server.coordinator for server in servers.read_live_servers(connection)]
                audit.mark_lost_requests(connection, live_ids)
                servers.delete_stale_servers(connection)
        self._published_status = status
        if is_heartbeat_due:
            self._next_heartbeat_time = now + servers.HEARTBEAT_SECONDS

    def _finish_rollouts(self) -> None:
        """Promote each new version once every server can route to all of its replicas."""
        state = self._state
        for deployment in state.registry.deployments:
            ready_count = len(state.node_manager.get_ready_replicas(deployment))
            if not deployment.rollout or ready_count < deployment.replicas:
                continue
            # Check in a read transaction first, so that polling does not take the write lock.
            with state.database.begin_read() as connection:
                if _get_server_ids_if_ready(connection, deployment) is None:
                    continue
            with state.database.begin_config_change() as connection:
                if (server_ids := _get_server_ids_if_ready(connection, deployment)) is not None:
                    deployments.promote_deployment(connection, deployment, server_ids)


def _get_server_ids_if_ready(
    connection: Connection, deployment: deployments.Deployment
) -> list[str] | None:
    """Return the ids of all live servers, or None if `deployment` is not ready on one of them."""
    live_servers = servers.read_live_servers(connection)
    if all(server.is_deployment_ready(deployment) for server in live_servers):
        return [server.id for server in live_servers]
    return None
