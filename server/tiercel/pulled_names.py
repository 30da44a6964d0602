"""Resolves the names that `tiercel pull` has registered, wherever a model is named."""

import hashlib
import os
from pathlib import Path

import msgspec

from tiercel.errors import StartError


class PulledSource(msgspec.Struct, frozen=True, kw_only=True):
    """Stored as JSON: fields may be added, but not renamed or redefined."""

    name: str
    origin: str  # the Hub id or absolute path that was pulled
    source: str = ""  # `origin`, with the commit of a Hub id; "" until a pull has completed
    requested_precision: str = "auto"


def get_records_directory(home: Path) -> Path:
    return home / "models"


def get_record_path(home: Path, name: str) -> Path:
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()
    return get_records_directory(home) / f"{digest[:32]}.json"


def find_pulled_source(home: Path, name: str) -> PulledSource | None:
    """Return None if no pull of `name` has completed, or if `name` is also the path of a model."""
    local_path = os.path.expanduser(name)  # noqa: PTH111  (never raises)
    if os.path.isfile(local_path) or os.path.isfile(f"{local_path}/config.json"):  # noqa: PTH113
        return None
    path = get_record_path(home, name)
    try:
        record = msgspec.json.decode(path.read_bytes(), type=PulledSource)
    except OSError:  # A program that uses no pulled model may have no usable home directory.
        return None
    except ValueError as error:
        raise StartError(f"{path} is not valid: {error}; delete it and pull {name} again") from None
    return record if record.source else None
