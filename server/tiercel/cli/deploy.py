"""`tiercel deploy`, `undeploy` and `alias`."""

import os
import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import get_args

from tiercel.cli.database import open_database
from tiercel.cli.options import make_range_parser
from tiercel.cli.setting_flags import describe_setting_flags
from tiercel.errors import StartError, quote_text
from tiercel.model_spec import MODEL_SETTINGS, ModelSpec, add_adapters, validate_label
from tiercel.rpc.nodes import WeightsSpec, format_node_error
from tiercel.settings import DEFAULT_POOL, STARTUP_VERSION, Precision, Settings, get_variable_name
from tiercel.store import deployments
from tiercel.store.database import Database
from tiercel.store.deployments import DEFAULT_ALIAS, Deployment
from tiercel.store.servers import collect_replicas, read_all_deployments, read_live_servers

_PROGRESS_HINT_SECONDS = 15


def configure_deploy(parser: ArgumentParser) -> None:
    parser.epilog = "Without --version, the new version replaces the default one once it is ready."
    parser.add_argument(
        "model", metavar="MODEL", help="A Hub id, a directory or a GGUF file, or NAME=MODEL."
    )
    parser.add_argument("--version", help="Add or scale this version, and keep the others.")
    parser.add_argument(
        "--replicas",
        type=make_range_parser(int, 1, 250),
        default=1,
        metavar="N",
        help="Number of replicas. Default: %(default)s.",
    )
    parser.add_argument(
        "--pool", default=DEFAULT_POOL, help="Pool of the replicas. Default: %(default)s."
    )
    parser.add_argument(
        "--precision", choices=get_args(Precision), default="", help="Weight format. Default: auto."
    )
    for flag, description in (
        ("--adapter", "A LoRA adapter to serve alongside the base model; may be repeated."),
        ("--merge-adapter", "A LoRA adapter to merge into the base model."),
    ):
        parser.add_argument(
            flag, action="append", default=[], metavar="NAME=PATH", help=description
        )
    parser.add_argument(
        "--draft", default="", metavar="MODEL", help="A smaller model that drafts tokens."
    )
    for flag, description in (
        ("--default", "Make it the default version once it is ready. On by default."),
        ("--wait", "Wait until it is ready. On by default."),
    ):
        parser.add_argument(flag, action=BooleanOptionalAction, default=True, help=description)
    group = parser.add_argument_group(
        "settings of this model", "Default: its table in the configuration file, or the server's."
    )
    for flag, options in describe_setting_flags(MODEL_SETTINGS, show_defaults=False):
        group.add_argument(flag, **options)
    parser.set_defaults(handler=_deploy_model)


def _parse_model_spec(args: Namespace) -> ModelSpec:
    """Return the model of the flags and its table, with paths made absolute."""
    spec = ModelSpec.parse(args.model)
    spec.draft, spec.precision = args.draft, args.precision
    add_adapters([spec], args.adapter, args.merge_adapter)
    flag_values = {
        field: value
        for field in MODEL_SETTINGS
        if (value := getattr(args, get_variable_name(field))) is not None
    }
    flag_settings = Settings.from_values(flag_values)
    spec.settings = {field: getattr(flag_settings, field) for field in flag_values}
    spec = Settings.from_environment().resolve_model_spec(spec)
    spec.source, spec.draft = _make_absolute(spec.source), spec.draft and _make_absolute(spec.draft)
    spec.adapters = {name: _make_absolute(source) for name, source in spec.adapters.items()}
    return spec


def _deploy_model(args: Namespace) -> None:
    spec = _parse_model_spec(args)
    deployment = Deployment(
        model=spec.name,
        version=validate_label(args.version, "a version") if args.version else "",
        pool=validate_label(args.pool, "a pool"),
        replicas=args.replicas,
        weights=WeightsSpec.from_model_spec(spec, "auto"),
        rollout="beside" if not args.default else "default" if args.version else "replace",
    )
    database = open_database()
    with database.begin_config_change() as connection:
        servers = read_live_servers(connection)
        startup_deployments = [entry for server in servers for entry in server.startup]
        deployment = deployments.add_deployment(connection, deployment, startup_deployments)
    if not servers:
        print("No server is running; the next one to start will load it.", file=sys.stderr)
    elif args.wait:
        _wait_until_ready(database, deployment)
    print(f"Deployed {deployment.model}, version {deployment.version}.")


def configure_undeploy(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="The model's name.")
    parser.add_argument("--version", help="Undeploy only this version.")
    parser.add_argument("--pool", help="Undeploy only from this pool.")
    parser.set_defaults(handler=_undeploy_model)


def _undeploy_model(args: Namespace) -> None:
    model = args.model
    with open_database().begin_config_change() as connection:
        versions = [entry for entry in read_all_deployments(connection) if entry.model == model]
        selected = [
            entry
            for entry in versions
            if args.version in (None, entry.version) and args.pool in (None, entry.pool)
        ]
        if not selected:
            raise StartError(f"no deployment of {quote_text(model)} matches; see `tiercel models`")
        remaining_versions = {entry.version for entry in versions if entry not in selected}
        aliases = deployments.read_aliases(connection)
        default_version = deployments.get_default_version(versions, aliases)
        if remaining_versions and default_version not in remaining_versions:
            raise StartError(
                f"version {default_version} is the default; "
                f"first run `tiercel alias {model} default VERSION`"
            )
        for deployment in selected:
            if deployment.version == STARTUP_VERSION:
                server_ids = [server.id for server in read_live_servers(connection)]
                deployments.withdraw_startup_model(connection, model, server_ids)
            else:
                deployments.remove_deployment(connection, deployment)


def configure_alias(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="The model's name.")
    parser.add_argument(
        "alias", metavar="NAME", help="The alias. `default` serves requests without a version."
    )
    parser.add_argument(
        "version", nargs="?", metavar="VERSION", help="Omit it to remove the alias."
    )
    parser.set_defaults(handler=_set_alias)


def _set_alias(args: Namespace) -> None:
    model, alias, version = args.model, args.alias, args.version
    with open_database().begin_config_change() as connection:
        versions = {
            entry.version for entry in read_all_deployments(connection) if entry.model == model
        }
        if validate_label(alias, "an alias") in versions:
            raise StartError(f"{quote_text(alias)} is already a version")
        if version not in versions and (version or alias == DEFAULT_ALIAS or not versions):
            raise StartError(f"{quote_text(model)} has no such version; see `tiercel models`")
        if version is None and (model, alias) not in deployments.read_aliases(connection):
            raise StartError(
                f"there is no alias {quote_text(alias)} to remove; add VERSION to create it"
            )
        deployments.set_alias(connection, model, alias, version)


def _make_absolute(source: str) -> str:
    """Make `source` absolute if it is a path, because a node has another working directory."""
    path = Path(source).expanduser()
    return os.path.abspath(path) if path.exists() else source  # noqa: PTH100  (keeps symlinks)


def _wait_until_ready(database: Database, deployment: Deployment) -> None:
    """Poll the servers' heartbeats. If a replica fails during the rollout, remove `deployment`."""
    start_time, has_printed_hint = time.monotonic(), False
    while True:
        with database.begin_read() as connection:
            servers = read_live_servers(connection)
            stored = deployments.read_deployments(connection)
        if not servers:
            raise StartError("the server has stopped")
        current = next((entry for entry in stored if entry.id == deployment.id), None)
        if not current:
            raise StartError(f"version {deployment.version} was undeployed before it was ready")
        if not current.rollout and all(server.is_deployment_ready(current) for server in servers):
            return
        replicas = collect_replicas(servers, deployment.id)
        for node_name, replica in replicas.items():
            if replica.state == "failed":
                if current.rollout:
                    with database.begin_config_change() as connection:
                        deployments.remove_deployment(connection, current)
                raise StartError(format_node_error(node_name, replica.error))
        if time.monotonic() - start_time > _PROGRESS_HINT_SECONDS and not has_printed_hint:
            has_printed_hint = True
            print(
                f"Still loading; {len(replicas)} of {deployment.replicas} replicas have a node. "
                "Ctrl-C stops waiting, and loading continues.",
                file=sys.stderr,
            )
        time.sleep(0.1)
