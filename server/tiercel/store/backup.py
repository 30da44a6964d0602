"""Backup and restore of an SQLite database as a single, verified file."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tiercel.errors import StartError
from tiercel.settings import Settings
from tiercel.store import schema
from tiercel.store.database import get_sqlite_path
from tiercel.store.sqlite_file import SUFFIXES, SqliteFile, open_existing_file


class RestoreResult(NamedTuple):
    path: Path
    previous_path: Path | None  # where the replaced database is kept
    kept_revocations: bool  # False if the replaced database was absent or unreadable
    key_count: int


def create_backup(settings: Settings, destination: Path) -> Path:
    """Copy the database, which may be in use, and return its path. Raise StartError on failure."""
    source = _require_sqlite(settings, "pg_dump")
    if os.path.lexists(destination):
        raise StartError(f"{destination} already exists; choose another file")
    with _translate_errors(f"back up {source}"), _copy_verified(source, destination) as copy:
        _publish_file(copy, destination)
    return source


def restore_backup(settings: Settings, source: Path) -> RestoreResult:
    """Replace the database, which must not be in use. Raise StartError on failure."""
    file = SqliteFile(_require_sqlite(settings, "pg_restore"))
    with (
        _translate_errors(f"restore {source}"),
        file.lock(),
        file.lock_usage(exclusive=True),
        _copy_verified(source, file.path) as copy,
    ):
        revocations = _read_revocations(file.path)
        with closing(sqlite3.connect(copy)) as connection, connection:
            revoke = "UPDATE keys SET revoked = ? WHERE digest = ? AND revoked IS NULL"
            connection.executemany(revoke, revocations or [])
            [key_count] = connection.execute("SELECT count(*) FROM keys").fetchone()
        previous = Path(f"{file.path}.before-restore-{time.time_ns()}")
        # The main file stays until it is replaced, so no crash leaves a home without keys.
        with suppress(FileNotFoundError):
            previous.hardlink_to(file.path)
        for suffix in SUFFIXES[1:]:
            with suppress(FileNotFoundError):
                Path(f"{file.path}{suffix}").rename(f"{previous}{suffix}")
        _publish_file(copy, file.path)
    previous_path = previous if previous.exists() else None
    return RestoreResult(file.path, previous_path, revocations is not None, key_count)


def _require_sqlite(settings: Settings, alternative: str) -> Path:
    if path := get_sqlite_path(settings):
        return path
    raise StartError(f"TIERCEL_DATABASE_URL does not name an SQLite file; use {alternative}")


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StartError(f"cannot {action}: {error}") from None


def _connect_existing(path: Path) -> "closing[sqlite3.Connection]":
    if not path.stat().st_size:
        raise sqlite3.DatabaseError("the file is empty")
    return closing(open_existing_file(path, "rw"))


@contextmanager
def _copy_verified(source: Path, destination: Path) -> Iterator[Path]:
    """Yield a private snapshot of `source` and its WAL, in the directory of `destination`."""
    with tempfile.TemporaryDirectory(".partial", "tiercel-", destination.parent) as directory:
        copy = Path(directory, "copy.db")
        copy.touch(0o600)
        with _connect_existing(source) as connection:
            [result] = connection.execute("PRAGMA integrity_check(1)").fetchone()
            if result != "ok":
                raise sqlite3.DatabaseError(f"it is damaged: {' '.join(result.split())}")
            [revision] = connection.execute(
                "SELECT max(version_num) FROM alembic_version"
            ).fetchone()
            if not revision or revision > schema.REVISION:
                raise sqlite3.DatabaseError(f"unsupported schema revision {revision}")
            connection.execute("VACUUM INTO ?", [str(copy.absolute())])
        yield copy


def _read_revocations(path: Path) -> list[tuple[float, str]] | None:
    """Return (time, digest) of each revoked key, or None if the database is unreadable.

    Closing the connection also checkpoints a WAL left by a crash.
    """
    with suppress(OSError, sqlite3.Error), _connect_existing(path) as connection:
        return connection.execute("SELECT revoked, digest FROM keys WHERE revoked").fetchall()
    return None


def _publish_file(source: Path, destination: Path) -> None:
    _sync_path(source)
    source.replace(destination)
    _sync_path(destination.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
