"""Server heartbeats, which the CLI and other servers read. The structs are stored as JSON."""

import socket
import time
from pathlib import Path

import msgspec
import sqlalchemy as sa

from tiercel.rpc.nodes import ReplicaReport
from tiercel.store.deployments import Deployment, read_deployments, read_withdrawals
from tiercel.store.schema import servers, withdrawals

HEARTBEAT_SECONDS = 10
_RETENTION_SECONDS = 86400


class NodeStatus(msgspec.Struct, kw_only=True):
    name: str
    address: str
    state: str  # up | silent | down
    pid: int | None
    device: str
    replicas: list[ReplicaReport]
    last_error: str
    last_error_time: float


class ServerStatus(msgspec.Struct, kw_only=True):
    id: str
    coordinator: str  # the coordinator's id, which changes at each restart
    host: str
    pid: int
    startup: list[Deployment]  # the models given to `tiercel serve`
    nodes: list[NodeStatus]
    version: str = ""  # of Tiercel; releases up to 0.2.1 do not report it
    on_demand: list[Deployment] = []  # whether they are loaded or not

    def get_replicas(self, deployment_id: str) -> dict[str, ReplicaReport]:
        """Return the deployment's replicas on nodes that are up, by node name."""
        return {
            node.name: replica
            for node in self.nodes
            for replica in node.replicas
            if replica.deployment == deployment_id and node.state == "up"
        }

    def is_deployment_ready(self, deployment: Deployment) -> bool:
        states = [replica.state for replica in self.get_replicas(deployment.id).values()]
        return states.count("ready") >= deployment.replicas

    def has_exited(self) -> bool:
        """Return whether the process has exited. Always False for a server on another host."""
        if self.host != socket.gethostname():
            return False
        try:
            return b"tiercel" not in Path(f"/proc/{self.pid}/cmdline").read_bytes()
        except OSError:
            return True


def collect_replicas(statuses: list[ServerStatus], deployment_id: str) -> dict[str, ReplicaReport]:
    """Return the deployment's replicas that any of the servers reports, by node name."""
    return {
        node_name: replica
        for status in statuses
        for node_name, replica in status.get_replicas(deployment_id).items()
    }


def read_live_servers(connection: sa.Connection) -> list[ServerStatus]:
    recent = servers.c.seen > time.time() - 3 * HEARTBEAT_SECONDS
    statuses = connection.scalars(sa.select(servers.c.status).where(recent).order_by(servers.c.id))
    candidates = (msgspec.convert(status, ServerStatus) for status in statuses)
    return [server for server in candidates if not server.has_exited()]


def read_all_deployments(connection: sa.Connection) -> list[Deployment]:
    """Return the startup deployments of live servers, followed by the stored deployments."""
    startup = {
        deployment.id: deployment
        for server in read_live_servers(connection)
        for deployment in server.startup
        if deployment.model not in read_withdrawals(connection, server.id)
    }
    return [*startup.values(), *read_deployments(connection)]


def save_status(connection: sa.Connection, status: ServerStatus) -> None:
    row = {"seen": time.time(), "status": msgspec.to_builtins(status)}
    if not connection.execute(servers.update().filter_by(id=status.id).values(row)).rowcount:
        connection.execute(servers.insert().values(row | {"id": status.id}))


def delete_stale_servers(connection: sa.Connection) -> None:
    connection.execute(servers.delete().where(servers.c.seen < time.time() - _RETENTION_SECONDS))
    connection.execute(
        withdrawals.delete().where(withdrawals.c.server.not_in(sa.select(servers.c.id)))
    )
