"""`tiercel nodes` and `tiercel models`."""

from argparse import ArgumentParser, Namespace

from sqlalchemy import Connection

from tiercel.cli.database import open_database
from tiercel.cli.options import add_json_flag
from tiercel.cli.output import print_rows
from tiercel.store.deployments import DEFAULT_ALIAS, Deployment, get_default_version, read_aliases
from tiercel.store.servers import (
    ServerStatus,
    collect_replicas,
    read_all_deployments,
    read_live_servers,
)


def configure_nodes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--wide", action="store_true", help="Add the pid, address, device and last error."
    )
    add_json_flag(parser)
    parser.set_defaults(handler=_list_nodes)


def _list_nodes(args: Namespace) -> None:
    with open_database().begin_read() as connection:
        servers = read_live_servers(connection)
        labels = {
            deployment.id: f"{deployment.model}@{deployment.version}"
            for deployment in _read_served_deployments(connection, servers)
        }
    node_by_address = {node.address: node for server in servers for node in server.nodes}
    rows = [
        {
            "node": node.name,
            "state": node.state,
            "models": [
                labels.get(replica.deployment, "draining")
                + ("" if replica.state == "ready" else f"({replica.state})")
                for replica in node.replicas
            ],
            "running": sum(replica.running for replica in node.replicas),
            "waiting": sum(replica.waiting for replica in node.replicas),
            "kv_used": round(max((replica.kv_used for replica in node.replicas), default=0), 2),
            "pid": node.pid,
            "address": node.address,
            "device": node.device,
            "last_error_time": node.last_error_time or None,
            "last_error": node.last_error,
        }
        for node in node_by_address.values()
    ]
    print_rows(rows, args.json, "" if args.wide else "node state models running waiting kv_used")


def configure_models(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    parser.set_defaults(handler=_list_models)


def _list_models(args: Namespace) -> None:
    with open_database().begin_read() as connection:
        servers, aliases = read_live_servers(connection), read_aliases(connection)
        deployments = _read_served_deployments(connection, servers)
    for model in {deployment.model for deployment in deployments}:
        versions = [deployment for deployment in deployments if deployment.model == model]
        aliases[model, DEFAULT_ALIAS] = get_default_version(versions, aliases)
    rows = [
        {
            "model": deployment.model,
            "version": deployment.version,
            "aliases": [
                alias
                for (model, alias), version in aliases.items()
                if (model, version) == (deployment.model, deployment.version)
            ],
            "pool": deployment.pool,
            "ready": sum(
                replica.state == "ready"
                for replica in collect_replicas(servers, deployment.id).values()
            ),
            "replicas": deployment.replicas,
            "adapters": list(deployment.weights.adapters),
            "merged": deployment.weights.merged,
            "source": deployment.weights.source,
            "settings": [
                f"{name}={str(value).lower()}"
                for name, value in deployment.weights.settings.items()
            ],
        }
        for deployment in deployments
    ]
    print_rows(rows, args.json)


def _read_served_deployments(
    connection: Connection, servers: list[ServerStatus]
) -> list[Deployment]:
    on_demand = {entry.id: entry for server in servers for entry in server.on_demand}
    return [*on_demand.values(), *read_all_deployments(connection)]
