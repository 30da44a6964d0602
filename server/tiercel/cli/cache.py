"""`tiercel cache`."""

import time
from argparse import ArgumentParser, Namespace

from tiercel.cli.options import add_json_flag, parse_timestamp
from tiercel.cli.output import print_rows
from tiercel.errors import format_size
from tiercel.models.cache import list_cache_entries, remove_stale_entries
from tiercel.settings import Settings

_PARTIAL_FILE_GRACE_SECONDS = 600  # A server may still be writing a newer .partial file.


def configure_list(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    parser.set_defaults(handler=_list_entries)


def _list_entries(args: Namespace) -> None:
    rows = [
        entry._asdict()
        | {"path": str(entry.path), "bytes": entry.size, "size": format_size(entry.size)}
        for entry in list_cache_entries(Settings.from_environment().get_cache_directory())
    ]
    print_rows(rows, args.json, "source precision size used")


def configure_prune(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--unused",
        default="30d",
        metavar="DURATION",
        help="Delete models that were not loaded within DURATION. Default: %(default)s.",
    )
    parser.add_argument("--all", action="store_true", help="Delete every packed model.")
    parser.set_defaults(handler=_prune_entries)


def _prune_entries(args: Namespace) -> None:
    directory = Settings.from_environment().get_cache_directory()
    now, freed_bytes = time.time(), 0
    cutoff_time = now if args.all else parse_timestamp(args.unused) or 0
    for entry in list_cache_entries(directory):
        if entry.path.suffix == ".partial" and entry.used > now - _PARTIAL_FILE_GRACE_SECONDS:
            continue
        if entry.used <= cutoff_time or not entry.source:
            entry.remove_files()
            freed_bytes += entry.size
    remove_stale_entries(directory)
    print(f"Freed {format_size(freed_bytes)}.")
