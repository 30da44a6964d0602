"""Prints rows as a table, as JSON lines or as CSV."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

_TIME_FIELDS = (
    "started",
    "ended",
    "created",
    "expires",
    "revoked",
    "used",
    "pulled",
    "last_error_time",
)
# C0, C1 and bidirectional controls.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA_PREFIXES = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # East Asian locales accept full width.


def print_rows(rows: Iterable[Mapping[str, Any]], as_json: bool, columns: str = "") -> None:
    """Print every field as JSON, or a table of `columns`, which are separated by spaces.

    An empty `columns` selects all fields. Lines are never truncated or wrapped.
    """
    if as_json:
        for row in rows:
            print(json.dumps(_format_timestamps(row)))
        return
    formatted_rows = list(map(_format_timestamps, rows))
    if not formatted_rows:
        print("There are none.", file=sys.stderr)
        return
    names = columns.split() or list(formatted_rows[0])
    lines = [
        [name.upper() for name in names],
        *([_format_table_cell(name, row[name]) for name in names] for row in formatted_rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def print_csv(rows: Iterable[Mapping[str, Any]], header: Sequence[str] = ()) -> None:
    """`header` is printed even if there are no rows. By default, it has the first row's names."""
    writer = csv.writer(sys.stdout)
    if header:
        writer.writerow(header)
    for index, row in enumerate(map(_format_timestamps, rows)):
        if index == 0 and not header:
            writer.writerow(row)
        writer.writerow(map(_escape_csv_cell, row.values()))


def _format_timestamps(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `row` with its time fields in ISO 8601."""
    return {**row} | {
        name: datetime.fromtimestamp(row[name], UTC).isoformat(timespec="milliseconds")
        for name in _TIME_FIELDS
        if row.get(name)
    }


def _format_table_cell(name: str, value: Any) -> str:
    if value in (None, "", []) or (name in _TIME_FIELDS and not value):
        return "-"
    text = ",".join(value) if isinstance(value, list) else str(value)
    if name in _TIME_FIELDS:
        return text[:19] + "Z"
    # Text from a client may contain terminal escape sequences.
    return text if text.isprintable() else repr(text)


def _escape_csv_cell(value: Any) -> Any:
    """Escape terminal control characters, and prevent spreadsheet formula injection."""
    if not isinstance(value, str):
        return value
    # Use JSON's escape, so that the `prompt` and `reply` cells still parse to the same text.
    text = _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
