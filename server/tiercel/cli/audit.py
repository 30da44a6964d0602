"""`tiercel audit` and `tiercel usage`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

import msgspec

from tiercel.cli.database import open_database
from tiercel.cli.options import (
    MAX_DATABASE_INTEGER,
    add_json_flag,
    make_range_parser,
    parse_timestamp,
)
from tiercel.cli.output import print_csv, print_rows
from tiercel.errors import StartError
from tiercel.store.audit import (
    AuditFilter,
    aggregate_usage,
    list_usage_columns,
    prune_records,
    search_records,
)

_OUTCOMES = ("running", "ok", "refused", "cancelled", "failed", "lost")
_DEFAULT_TABLE_LIMIT = 50
_TABLE_COLUMNS = (
    "started request_id key route model version node prompt_tokens output_tokens outcome status "
    "user"
)
_USAGE_GROUPS = ("model", "user")
_TIME_HELP = "a duration before now, such as 7d, or an ISO date."


def configure_audit(parser: ArgumentParser) -> None:
    parser.add_argument("--id", dest="request_id", help="Filter by x-request-id.")
    _add_filter_flags(parser)
    parser.add_argument("--node", help="Filter by the node that ran the request.")
    parser.add_argument("--outcome", choices=_OUTCOMES, help="Filter by outcome.")
    parser.add_argument(
        "--limit",
        type=make_range_parser(int, 1, MAX_DATABASE_INTEGER),
        metavar="N",
        help=f"Show only the newest N records. Default: {_DEFAULT_TABLE_LIMIT} in a table.",
    )
    _add_format_flags(parser)
    parser.set_defaults(handler=_print_records)


def _print_records(args: Namespace) -> None:
    audit_filter = msgspec.structs.replace(
        _build_filter(args), request_id=args.request_id, node=args.node, outcome=args.outcome
    )
    limit = args.limit or (None if args.json or args.csv else _DEFAULT_TABLE_LIMIT)
    rows = search_records(open_database(), audit_filter, limit)
    if args.csv:
        print_csv(rows)
    else:
        print_rows((row | _decode_content(row) for row in rows), args.json, _TABLE_COLUMNS)


def configure_prune(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--before",
        required=True,
        metavar="TIME",
        help=f"Delete records of requests that started before TIME: {_TIME_HELP}",
    )
    parser.set_defaults(handler=_prune_records)


def _prune_records(args: Namespace) -> None:
    # In `audit --key app prune`, ignoring the filter would delete more than the user intends.
    audit_flags = (*AuditFilter.__struct_fields__, "limit", "json", "csv")
    if any(getattr(args, name) not in (None, False) for name in audit_flags):
        raise StartError("prune accepts no filter except --before; nothing was deleted")
    print(f"Deleted {prune_records(open_database(), parse_timestamp(args.before) or 0)} rows.")


def configure_usage(parser: ArgumentParser) -> None:
    _add_filter_flags(parser)
    for column in _USAGE_GROUPS:
        parser.add_argument(
            f"--by-{column}", action="store_true", help=f"Group by {column} as well as by key."
        )
    _add_format_flags(parser)
    parser.set_defaults(handler=_print_usage)


def _print_usage(args: Namespace) -> None:
    group_by = [column for column in _USAGE_GROUPS if getattr(args, f"by_{column}")]
    rows = aggregate_usage(open_database(), _build_filter(args), group_by)
    if args.csv:
        print_csv(rows, list_usage_columns(group_by))
    else:
        print_rows(rows, args.json)


def _add_format_flags(parser: ArgumentParser) -> None:
    add_json_flag(parser)
    parser.add_argument("--csv", action="store_true", help="Print CSV.")


def _add_filter_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--key", help="Filter by a key's name or prefix.")
    parser.add_argument("--user", help="Filter by the end user that the request named.")
    parser.add_argument("--model", help="Filter by the model that served the request.")
    parser.add_argument("--since", metavar="TIME", help=f"Start of the period: {_TIME_HELP}")
    parser.add_argument("--until", metavar="TIME", help=f"End of the period: {_TIME_HELP}")


def _build_filter(args: Namespace) -> AuditFilter:
    since, until = parse_timestamp(args.since), parse_timestamp(args.until)
    return AuditFilter(key=args.key, user=args.user, model=args.model, since=since, until=until)


def _decode_content(row: dict[str, Any]) -> dict[str, Any]:
    return {name: json.loads(row[name]) for name in ("prompt", "reply") if row[name]}
