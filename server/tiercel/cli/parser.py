"""The command tree and its argument parser.

Only the selected command's module is imported, so `tiercel serve` loads nothing that it does not
need. It uses argparse because typer adds a tenth of a second to every start.
"""

import os
from argparse import PARSER, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from importlib import import_module

from tiercel import __version__
from tiercel.settings import get_variable_name

# For each command: its summary, and the function in this package that adds its arguments and sets
# its `handler`. A command without a function only groups its subcommands.
_COMMANDS = {
    "tiercel": ("A fast OpenAI-compatible LLM server for your own machines.", None),
    "tiercel serve": ("Serve models over the OpenAI API.", "serve.configure_serve"),
    "tiercel pull": (
        "Download and pack a model, for `serve --on-demand`.",
        "pull.configure_pull",
    ),
    "tiercel list": ("List the pulled models.", "pulled_models.configure_list"),
    "tiercel rm": (
        "Delete a pulled model's downloaded files and packed weights.",
        "pulled_models.configure_remove",
    ),
    "tiercel chat": ("Chat with a running server.", "chat.configure_chat"),
    "tiercel batch": (
        "Run a JSONL file of requests without a server, or resume such a run.",
        "batch.configure_batch",
    ),
    "tiercel bench": (
        "Measure the latency and throughput of any OpenAI-compatible server.",
        "bench.configure_bench",
    ),
    "tiercel deploy": ("Serve a model, or a new version of one.", "deploy.configure_deploy"),
    "tiercel undeploy": (
        "Stop serving a model. Running requests finish.",
        "deploy.configure_undeploy",
    ),
    "tiercel alias": (
        "Set or remove an alias that requests can send as `version`.",
        "deploy.configure_alias",
    ),
    "tiercel doctor": (
        "Report the CPU, memory and GPUs, and whether a model is supported and fits.",
        "doctor.configure_doctor",
    ),
    "tiercel models": ("List every version of every model.", "status.configure_models"),
    "tiercel nodes": ("List the nodes of the running servers.", "status.configure_nodes"),
    "tiercel usage": ("Sum requests and tokens by key.", "audit.configure_usage"),
    "tiercel ca": ("Print the CA certificate for clients to trust.", "ca.configure_ca"),
    "tiercel backup": (
        "Copy the database to one file. The server may be running.",
        "backup.configure_backup",
    ),
    "tiercel restore": (
        "Replace the database with a backup. The server must be stopped.",
        "backup.configure_restore",
    ),
    "tiercel cache": ("List or prune the packed weights in TIERCEL_CACHE.", "cache.configure_list"),
    "tiercel cache list": ("List the packed models.", "cache.configure_list"),
    "tiercel cache prune": (
        "Delete unused and unreadable packed models. They are packed again when needed.",
        "cache.configure_prune",
    ),
    "tiercel keys": ("Create, list, update and revoke API keys.", None),
    "tiercel keys create": (
        "Create a key and print it once. Once a key exists, every request needs one.",
        "keys.configure_create",
    ),
    "tiercel keys list": ("List the keys, without their secrets.", "keys.configure_list"),
    "tiercel keys update": (
        "Change a key's limits or scope. Its next request has the new ones.",
        "keys.configure_update",
    ),
    "tiercel keys revoke": ("Revoke a key. Its next request is rejected.", "keys.configure_revoke"),
    "tiercel audit": ("Show or export the audit log, oldest first.", "audit.configure_audit"),
    "tiercel audit prune": ("Delete old audit records of all keys.", "audit.configure_prune"),
}


def run_command(arguments: list[str]) -> None:
    args = parse_arguments(arguments)
    for field in ("home", "config"):
        if value := getattr(args, field):
            os.environ[get_variable_name(field)] = value
    args.handler(args)


def parse_arguments(arguments: list[str], command: str = "tiercel") -> Namespace:
    """Parse the `arguments` that follow `command`. The result's `handler` runs the command."""
    parser = _create_parser(command)
    subcommands = {
        name.split()[-1]: summary
        for name, (summary, _) in _COMMANDS.items()
        if name.rpartition(" ")[0] == command
    }
    if not subcommands:
        return parser.parse_intermixed_args(arguments)  # This allows `serve a --port 80 b`.

    # add_subparsers() would construct a parser for every command, and allows no intermixed parsing.
    parser.add_argument(
        "subcommand", nargs=PARSER, choices=subcommands, metavar="COMMAND", help="See below."
    ).required = False
    parser.epilog = "commands:" + "".join(
        f"\n  {name:<10}{summary}" for name, summary in subcommands.items()
    )
    args = parser.parse_args(arguments)
    if args.subcommand:
        name, *subcommand_arguments = args.subcommand
        vars(args).update(vars(parse_arguments(subcommand_arguments, f"{command} {name}")))
    return args


def _create_parser(command: str) -> ArgumentParser:
    summary, configure_name = _COMMANDS[command]
    parser = ArgumentParser(
        command,
        description=summary,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.suggest_on_error = True  # Python 3.12 does not accept it as an argument.
    parser.set_defaults(handler=lambda _: parser.exit(2, parser.format_help()))
    if command == "tiercel":
        parser.add_argument(
            "--home", metavar="DIR", help="Directory for keys, the audit log and other state."
        )
        parser.add_argument("--config", metavar="FILE", help="TOML file with settings and models.")
        parser.add_argument("--version", action="version", version=f"tiercel {__version__}")
    if configure_name:
        module_name, function_name = configure_name.split(".")
        getattr(import_module(f"tiercel.cli.{module_name}"), function_name)(parser)
    return parser
