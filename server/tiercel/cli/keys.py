"""`tiercel keys`."""

import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

import msgspec

from tiercel.cli.database import open_database
from tiercel.cli.options import (
    MAX_DATABASE_INTEGER,
    add_json_flag,
    make_range_parser,
    parse_timestamp,
)
from tiercel.cli.output import print_rows
from tiercel.errors import StartError
from tiercel.store.keys import ApiKey, create_key, read_keys, revoke_key, update_key

_MAX_NAME_LENGTH = 200
_LIMIT_OPTIONS = {"type": make_range_parser(int, 1, MAX_DATABASE_INTEGER), "metavar": "N"}
# For each restriction: its field of ApiKey, the flag that sets it, that flag's options and help,
# and the flag of `keys update` that removes it.
_RESTRICTIONS: tuple[tuple[str, str, dict[str, Any], str, str], ...] = (
    (
        "models",
        "model",
        {"action": "append"},
        "Allow only this model; may be repeated.",
        "all-models",
    ),
    ("pool", "pool", {}, "Allow only replicas in this pool.", "all-pools"),
    (
        "expires",
        "expires",
        {"metavar": "TIME"},
        "A duration from now, such as 30d, or an ISO date.",
        "no-expiry",
    ),
    ("requests_per_minute", "rpm", _LIMIT_OPTIONS, "Maximum requests per minute.", "no-rpm"),
    ("tokens_per_minute", "tpm", _LIMIT_OPTIONS, "Maximum tokens per minute.", "no-tpm"),
    (
        "concurrency",
        "concurrency",
        _LIMIT_OPTIONS,
        "Maximum concurrent requests.",
        "no-concurrency",
    ),
)


def configure_create(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="A name for the key.")
    for _, flag, options, description, _ in _RESTRICTIONS:
        parser.add_argument(f"--{flag}", help=description, **options)
    parser.add_argument("--metrics", action="store_true", help="Allow only /metrics.")
    parser.set_defaults(handler=_create_key)


def _read_key_fields(args: Namespace) -> dict[str, Any]:
    """Return the fields of ApiKey that the flags set."""
    fields = {
        field: value
        for field, flag, *_ in _RESTRICTIONS
        if (value := getattr(args, flag)) is not None
    }
    if args.pool == "":  # as from an unset shell variable
        raise StartError("--pool cannot be empty")
    if (expiry_time := parse_timestamp(args.expires, future=True)) is not None:
        if expiry_time <= time.time():
            raise StartError(f"--expires ({args.expires}) is in the past")
        fields["expires"] = expiry_time
    if args.metrics is not None:
        fields["role"] = "metrics" if args.metrics else "application"
    return fields


def _create_key(args: Namespace) -> None:
    if not (0 < len(args.name.strip()) <= _MAX_NAME_LENGTH and args.name.isprintable()):
        raise StartError(f"NAME must be 1 to {_MAX_NAME_LENGTH} printable characters")
    fields = _read_key_fields(args)
    database = open_database()
    token = create_key(database, args.name, **fields)
    print(token)
    print(f"Stored the key in {database.name}.", file=sys.stderr)
    print("Save this key now: it cannot be shown again.", file=sys.stderr)


def configure_update(parser: ArgumentParser) -> None:
    parser.epilog = "Anything that no flag names keeps its value. --model replaces the whole list."
    parser.add_argument("name", metavar="NAME", help="The key's name or prefix.")
    for field, flag, options, description, removal_flag in _RESTRICTIONS:
        group = parser.add_mutually_exclusive_group()
        group.add_argument(f"--{flag}", help=description, **options)
        group.add_argument(
            f"--{removal_flag}",
            action="append_const",
            const=field,
            dest="removed_fields",
            help=f"Remove the restriction of --{flag}.",
        )
    parser.add_argument(
        "--metrics", action=BooleanOptionalAction, help="Allow only /metrics, or only the API."
    )
    add_json_flag(parser)
    parser.set_defaults(handler=_update_key)


def _update_key(args: Namespace) -> None:
    unrestricted = ApiKey(id=0, name="")
    fields = {field: getattr(unrestricted, field) for field in args.removed_fields or ()}
    fields |= _read_key_fields(args)
    if not fields:
        raise StartError("there is nothing to change; see `tiercel keys update --help`")
    _print_keys([update_key(open_database(), args.name, **fields)], args.json)


def configure_list(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    parser.set_defaults(handler=_list_keys)


def _list_keys(args: Namespace) -> None:
    with open_database().begin_read() as connection:
        stored_keys = read_keys(connection)
    _print_keys(stored_keys, args.json)


def _print_keys(keys: list[ApiKey], as_json: bool) -> None:
    rows = [msgspec.structs.asdict(key) | {"state": key.state} for key in keys]
    for row in rows:
        del row["digest"]
        row["rpm"], row["tpm"] = row.pop("requests_per_minute"), row.pop("tokens_per_minute")
    print_rows(rows, as_json, "name prefix state role models pool rpm tpm concurrency expires")


def configure_revoke(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="The key's name or prefix.")
    parser.set_defaults(handler=_revoke_key)


def _revoke_key(args: Namespace) -> None:
    revoke_key(open_database(), args.name)
