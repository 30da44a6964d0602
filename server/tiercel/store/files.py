"""Uploaded files. Each chunk has its own short transaction, so a file blocks no other writer."""

import secrets
import time

import sqlalchemy as sa

from tiercel.errors import ApiError, quote_text
from tiercel.rpc.files import CHUNK_BYTES, BeginFile, FileInfo, FileList, ListFiles, WriteChunk
from tiercel.settings import MIB
from tiercel.store.database import Database, Row, acquire_global_lock, sanitize_text
from tiercel.store.schema import batches, file_chunks, files

_UPLOAD_TIMEOUT_SECONDS = 600  # An upload that is still incomplete after this is deleted.
_MIN_CHARGED_BYTES = 1024  # Quota charged for a smaller file, which limits the file count.
# Kept free for keys, the audit log and the WAL. Deleting a file needs WAL space too.
_RESERVED_BYTES = 32 * MIB
# The input of an unfinished batch keeps its chunks and its quota, even after its deletion.
_IS_BATCH_INPUT = files.c.id.in_(
    sa.select(batches.c.input_file_id).where(batches.c.ended.is_(None))
)


class FileStore:
    """The files of one owner: a key id, or 0 for requests without a key."""

    def __init__(self, database: Database, owner: int, quota_mib: int) -> None:
        self._database, self._owner, self._quota_bytes = database, owner, quota_mib * MIB

    def begin_upload(self, upload: BeginFile) -> FileInfo:
        """Reserve quota for the file. It is not visible until finish_upload()."""
        with self._database.begin_write(durable=False) as connection:
            acquire_global_lock(connection)
            return self.add_incomplete_file(connection, upload, _UPLOAD_TIMEOUT_SECONDS)

    def add_incomplete_file(
        self, connection: sa.Connection, file: BeginFile, timeout_seconds: int | None
    ) -> FileInfo:
        """The caller holds the global lock."""
        self.require_quota(connection, max(file.size + file.text_size, _MIN_CHARGED_BYTES))
        now = time.time()
        insert = files.insert().values(
            id=f"file-{secrets.token_hex(12)}",
            owner=self._owner,
            filename=sanitize_text(file.filename, 1024),
            purpose=sanitize_text(file.purpose, 100),
            size=file.size,
            text_size=file.text_size,
            created=now,
            expires=timeout_seconds and now + timeout_seconds,
            complete=False,
        )
        return _make_file_info(connection.execute(insert.returning(files)).one())

    def require_quota(self, connection: sa.Connection, required_bytes: int) -> None:
        """Raise ApiError unless the quota and the disk have space for `required_bytes` more."""
        size = files.c.size + files.c.text_size
        charged_size = sa.case((size < _MIN_CHARGED_BYTES, _MIN_CHARGED_BYTES), else_=size)
        usage_query = sa.select(sa.func.sum(charged_size)).where(
            files.c.owner == self._owner, _match_unexpired() | _IS_BATCH_INPUT
        )
        used_bytes = int(connection.scalar(usage_query) or 0)
        if used_bytes + required_bytes > self._quota_bytes:
            raise ApiError(
                413,
                f"This file and its text need {required_bytes / MIB:.2f} MiB, and your files "
                f"already use {used_bytes / MIB:.2f} MiB of a quota of "
                f"{self._quota_bytes // MIB} MiB. "
                "Delete some, or ask the operator to raise --file-quota-mib.",
                "file_quota_exceeded",
                "file",
            )
        self._require_space(required_bytes)

    def write_chunk(self, chunk: WriteChunk) -> None:
        self._require_space(len(chunk.data))  # Other uploads may have filled the disk meanwhile.
        with self._database.begin_write(durable=False) as connection:
            number = self.find_row(connection, chunk.id, complete=False).number
            chunk_key = {"file": number, "part": chunk.part, "position": chunk.position}
            connection.execute(file_chunks.insert(), chunk_key | {"data": chunk.data})

    def finish_upload(self, file_id: str, lifetime_seconds: int | None) -> FileInfo:
        with self._database.begin_write() as connection:
            row = self.find_row(connection, file_id, complete=False)
            expires = None if lifetime_seconds is None else row.created + lifetime_seconds
            update = files.update().filter_by(id=file_id).values(complete=True, expires=expires)
            return _make_file_info(connection.execute(update.returning(files)).one())

    def read_chunk(self, file_id: str, part: str, position: int) -> tuple[FileInfo, bytes]:
        """Return the file's info and the chunk at byte `position`, which is empty at the end."""
        with self._database.begin_read() as connection:
            data = read_chunks(connection, _match_id(file_id) & self._match_owned(), part, position)
            # Look up the file second, so that a concurrent deletion gives 404, not truncated data.
            return _make_file_info(self.find_row(connection, file_id)), data

    def list_files(self, page: ListFiles) -> FileList:
        order = files.c.number
        query = sa.select(files).where(self._match_owned(), files.c.complete)
        if page.purpose is not None:
            query = query.filter_by(purpose=sanitize_text(page.purpose, 100))
        with self._database.begin_read() as connection:
            if page.after is not None:
                # Include deleted files: a client may delete files while it paginates.
                cursor = sa.select(order).where(_match_id(page.after), files.c.owner == self._owner)
                if (cursor_number := connection.scalar(cursor)) is None:
                    raise _make_not_found_error(page.after, "after")
                query = query.where(
                    order > cursor_number if page.ascending else order < cursor_number
                )
            query = query.order_by(order if page.ascending else order.desc())
            rows = connection.execute(query.limit(page.limit + 1)).all()
        return FileList(list(map(_make_file_info, rows[: page.limit])), len(rows) > page.limit)

    def delete_file(self, file_id: str, *, complete: bool = True) -> FileInfo:
        with self._database.begin_write() as connection:
            row = self.find_row(connection, file_id, complete=complete)
            tombstone = {"expires": time.time(), "complete": False, "filename": ""}
            connection.execute(files.update().filter_by(id=file_id).values(tombstone))
        return _make_file_info(row)

    def _require_space(self, size: int) -> None:
        if size + _RESERVED_BYTES > self._database.get_available_bytes():
            message = (
                "The server's disk has no space for this file. Delete files, or ask the operator."
            )
            raise ApiError(
                507, message, "insufficient_storage", "file", {"x-should-retry": "false"}
            )

    def _match_owned(self) -> sa.ColumnElement[bool]:
        return _match_unexpired() & (files.c.owner == self._owner)

    def find_row(
        self,
        connection: sa.Connection,
        file_id: str,
        *,
        complete: bool = True,
        param: str = "file_id",
    ) -> Row:
        query = sa.select(files).where(_match_id(file_id), self._match_owned())
        if row := connection.execute(query.filter_by(complete=complete)).first():
            return row
        raise _make_not_found_error(file_id, param)


def read_chunks(
    connection: sa.Connection, matches_file: sa.ColumnElement[bool], part: str, position: int
) -> bytes:
    """Join the chunks that start within CHUNK_BYTES of `position`. A batch writes small ones."""
    start = file_chunks.c.position
    query = sa.select(file_chunks.c.data).filter_by(part=part).join(files).where(matches_file)
    query = query.where(start >= position, start < position + CHUNK_BYTES).order_by(start)
    return b"".join(connection.scalars(query))


def delete_expired_files(database: Database) -> float | None:
    """Delete one chunk of an expired file. Return the time of the next call, or None."""
    now = time.time()
    with database.begin_write(durable=False) as connection:
        acquire_global_lock(connection)  # A new batch may be about to commit.
        erasable = sa.select(files.c.number).where(files.c.expires <= now, ~_IS_BATCH_INPUT)
        expired = sa.select(file_chunks.c.file, file_chunks.c.part, file_chunks.c.position)
        expired = expired.where(file_chunks.c.file.in_(erasable)).limit(1)
        if chunk := connection.execute(expired).first():
            connection.execute(file_chunks.delete().filter_by(**chunk._asdict()))
            return now
        # An expired row is kept for a while, because it may be a client's pagination cursor.
        is_old = files.c.expires <= now - _UPLOAD_TIMEOUT_SECONDS
        connection.execute(files.delete().where(is_old, ~_IS_BATCH_INPUT))
        earliest_expiry = sa.select(sa.func.min(files.c.expires)).where(files.c.expires > now)
        next_run_time: float | None = connection.scalar(earliest_expiry)
    # The WAL holds the erased chunks until a checkpoint, which a long read can prevent.
    return next_run_time if database.checkpoint() else now + 1


def _match_unexpired() -> sa.ColumnElement[bool]:
    return files.c.expires.is_(None) | (files.c.expires > time.time())


def _match_id(file_id: str) -> sa.ColumnElement[bool]:
    return files.c.id == sanitize_text(file_id, 100)


def _make_file_info(row: Row) -> FileInfo:
    expires = None if row.expires is None else int(row.expires)
    sizes = row.size, row.text_size
    return FileInfo(row.id, row.filename, row.purpose, *sizes, int(row.created), expires)


def _make_not_found_error(file_id: str, param: str) -> ApiError:
    return ApiError(404, f"There is no file {quote_text(file_id)}.", "file_not_found", param)
