"""Flags and value parsers that several commands use."""

import math
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from tiercel.errors import StartError, quote_text
from tiercel.settings import parse_duration

MAX_DATABASE_INTEGER = 10**15  # fits a BIGINT column, and is exact as a double
_MAX_TIMESTAMP = 2.0**37  # in the year 6325, which `datetime` can still format


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object per line.")


def make_range_parser(
    number_type: type[int] | type[float], minimum: int, maximum: float = math.inf
) -> Callable[[str], float]:
    """Return an argparse `type` that accepts a number from `minimum` to `maximum`, inclusive."""

    def parse_number(text: str) -> float:
        with suppress(ValueError):
            if minimum <= (value := number_type(text)) <= maximum:
                return value
        kind = "an integer" if number_type is int else "a number"
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ArgumentTypeError(f"{quote_text(text)} is not {kind} {bounds}")

    return parse_number


def parse_timestamp(text: str | None, *, future: bool = False) -> float | None:
    """Parse an ISO date, or a duration such as 30d before now (after now, if `future`)."""
    if text is None:
        return None
    if (seconds := parse_duration(text)) is not None:
        return min(time.time() + (seconds if future else -seconds), _MAX_TIMESTAMP)
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        message = f"{quote_text(text)} should be a duration such as 30d, or an ISO date"
        raise StartError(message) from None
