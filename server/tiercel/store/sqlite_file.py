"""The files of an SQLite database: their creation, locks, checkpoints and replacement.

SQLite keeps writing to a file that was deleted or replaced, and replays a write-ahead log (WAL)
over whichever file has the database's name. It reports neither.
"""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from tiercel.errors import StartError

SUFFIXES = ("", "-wal", "-shm")
RESTORE_HINT = "stop the server and run `tiercel restore FILE`"
_NON_WAL_VERSIONS = b"\x01\x01"  # bytes 18 and 19 of the header of a backup
_CHECKPOINT_TIMEOUT_MS = 100  # the maximum time that a checkpoint blocks the event loop


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._file_paths = [f"{self.path}{suffix}" for suffix in SUFFIXES]

    def lock(self) -> AbstractContextManager[None]:
        """Return the lock to hold while creating, opening or restoring the database."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        return self._lock_file(".lock", fcntl.LOCK_EX)

    def lock_usage(self, *, exclusive: bool) -> AbstractContextManager[None]:
        """Hold the lock that all users of the database share. Acquire `lock()` first."""
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        return self._lock_file(".in-use", mode | fcntl.LOCK_NB)

    def reject_foreign_wal(self) -> None:
        """Raise if a backup was copied over a crashed database. Acquire `lock()` first."""
        has_foreign_wal = False
        # Check only if nobody has it open: closing a descriptor drops this process's SQLite locks.
        with suppress(StartError, FileNotFoundError), self.lock_usage(exclusive=True):
            if Path(self._file_paths[1]).stat().st_size:
                with self.path.open("rb") as file:
                    has_foreign_wal = file.read(20)[18:] == _NON_WAL_VERSIONS
        if has_foreign_wal:
            raise StartError(
                f"{self._file_paths[1]} belongs to a database that was overwritten; {RESTORE_HINT}"
            )

    @contextmanager
    def connect(self) -> Iterator[None]:
        """Create the database if it is absent. Other connections must close before this one."""
        is_new = not self.path.exists()
        if is_new:
            for orphan in self._file_paths[1:]:
                Path(orphan).unlink(missing_ok=True)
            # SQLite gives its other files the mode of this one.
            os.close(os.open(self.path, os.O_CREAT, 0o600))
        elif not self.path.stat().st_size:  # SQLite would delete the WAL of an empty file.
            raise self._make_empty_error()
        self._connection = sqlite3.connect(self.path, check_same_thread=False)
        try:
            if not (is_new or self._query_scalar("SELECT count(*) FROM sqlite_schema")):
                raise self._make_empty_error()
            self._query_scalar("PRAGMA journal_mode=WAL")
            self._query_scalar("PRAGMA schema_version")  # A read opens the other two files.
            self._query_scalar(f"PRAGMA busy_timeout={_CHECKPOINT_TIMEOUT_MS}")
            self._inodes = list(map(_get_inode, self._file_paths))
            yield
        finally:
            self._connection.close()  # The last close checkpoints and deletes the WAL.

    def checkpoint(self) -> bool:
        """Move the WAL into the main file and truncate it. Return False on failure."""
        with suppress(sqlite3.OperationalError):  # The disk may be full; the WAL stays valid.
            return not self._query_scalar("PRAGMA wal_checkpoint(TRUNCATE)")
        return False

    def find_replaced_file(self) -> str | None:
        """Return the path of a file that is no longer the one that this process has open."""
        for file_path, inode in zip(self._file_paths, self._inodes, strict=True):
            if _get_inode(file_path) != inode:
                return file_path
        return None

    def abandon(self) -> None:
        """Prevent this process from writing its WAL into a damaged or foreign file."""
        if _get_inode(self._file_paths[0]) != self._inodes[0]:
            # The open descriptor is still the original's, so this completes that file wherever
            # it was moved, and leaves nothing to replay over the replacement.
            with suppress(sqlite3.Error):
                self.checkpoint()
        self._connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)

    def get_available_bytes(self) -> int:
        """Return free disk space plus free pages, less what a checkpoint may need."""
        free_pages = self._query_scalar("PRAGMA freelist_count") * self._query_scalar(
            "PRAGMA page_size"
        )
        wal_size = Path(self._file_paths[1]).stat().st_size
        return int(shutil.disk_usage(self.path.parent).free + free_pages - wal_size)

    @contextmanager
    def _lock_file(self, suffix: str, flock_operation: int) -> Iterator[None]:
        descriptor = os.open(f"{self.path}{suffix}", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            try:
                fcntl.flock(descriptor, flock_operation)
            except BlockingIOError:
                raise StartError(f"the database {self.path} is in use; stop the server") from None
            yield
        finally:
            os.close(descriptor)

    def _query_scalar(self, statement: str) -> int:
        [(value, *_)] = self._connection.execute(statement).fetchall()
        return value  # type: ignore[no-any-return]

    def _make_empty_error(self) -> StartError:
        return StartError(
            f"the database {self.path} is empty, so its keys are lost; "
            f"{RESTORE_HINT}, or delete it to start without keys"
        )


def open_existing_file(path: Path, mode: Literal["ro", "rw"]) -> sqlite3.Connection:
    """Connect to `path` without creating it. Path.as_uri() would import urllib.request."""
    return sqlite3.connect(f"file://{quote(bytes(path.absolute()))}?mode={mode}", uri=True)


def _get_inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116  (Each transaction calls it, and Path is slower.)
    except OSError:
        return None
