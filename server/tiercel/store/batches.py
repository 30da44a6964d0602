"""Batches, as their owners see them."""

import secrets
import time

import msgspec
import sqlalchemy as sa

from tiercel.errors import ApiError, quote_text
from tiercel.rpc.batches import (
    BATCH_ID_PREFIX,
    COMPLETION_WINDOW_SECONDS,
    RESULT_FILES,
    BatchInfo,
    BatchList,
    BatchProgress,
    CreateBatch,
    ListBatches,
)
from tiercel.rpc.files import BeginFile
from tiercel.store.database import Database, Row, acquire_global_lock, sanitize_text
from tiercel.store.files import FileStore
from tiercel.store.schema import batches

_MAX_UNFINISHED_BATCHES = 1000  # of one owner
_RETENTION_SECONDS = 30 * 86400  # of an ended batch, and by default of its result files


class BatchStore:
    """The batches of one owner: a key id, or 0 for requests without a key."""

    def __init__(self, database: Database, owner: int, quota_mib: int) -> None:
        self._database, self._owner = database, owner
        self._file_store = FileStore(database, owner, quota_mib)

    def create_batch(self, call: CreateBatch, coordinator_id: str) -> BatchInfo:
        """Only `coordinator_id` may validate the batch, for as long as it lives."""
        batch_id, now = BATCH_ID_PREFIX + secrets.token_hex(12), time.time()
        with self._database.begin_write() as connection:
            acquire_global_lock(connection)  # The input file cannot be erased until the commit.
            self._check_input_file(connection, call.input_file_id)
            unfinished = sa.select(sa.func.count()).where(
                batches.c.owner == self._owner, batches.c.ended.is_(None)
            )
            if connection.execute(unfinished).scalar_one() >= _MAX_UNFINISHED_BATCHES:
                message = f"This key has {_MAX_UNFINISHED_BATCHES} unfinished batches, the limit."
                raise ApiError(429, message, "too_many_batches")
            result_file_ids = {
                f"{name}_file_id": self._file_store.add_incomplete_file(
                    connection, BeginFile(f"{batch_id}_{name}.jsonl", "batch_output", 0, 0), None
                ).id
                for name in RESULT_FILES
            }
            insert = batches.insert().values(
                id=batch_id,
                owner=self._owner,
                endpoint=call.endpoint,
                input_file_id=call.input_file_id,
                result_lifetime=call.result_lifetime_seconds or _RETENTION_SECONDS,
                labels=call.metadata,
                status="validating",
                progress=msgspec.to_builtins(BatchProgress()),
                answered=b"",
                coordinator=coordinator_id,
                created=now,
                expires=now + COMPLETION_WINDOW_SECONDS,
                **result_file_ids,
            )
            return make_batch_info(connection.execute(insert.returning(batches)).one())

    def get_batch(self, batch_id: str) -> BatchInfo:
        with self._database.begin_read() as connection:
            return make_batch_info(self._find_row(connection, batch_id, "batch_id"))

    def cancel_batch(self, batch_id: str) -> BatchInfo:
        """Ask the batch's worker to stop. Cancelling a batch again has no effect."""
        with self._database.begin_write() as connection:
            update = batches.update().where(
                self._match_id(batch_id), batches.c.status.in_(["validating", "in_progress"])
            )
            connection.execute(update.values(status="cancelling", cancel_requested=time.time()))
            row = self._find_row(connection, batch_id, "batch_id")
        if row.status not in ("cancelling", "cancelled"):
            message = f"A batch with status {row.status!r} cannot be cancelled."
            raise ApiError(409, message, "batch_ended", "batch_id", {"x-should-retry": "false"})
        return make_batch_info(row)

    def list_batches(self, page: ListBatches) -> BatchList:
        query = sa.select(batches).filter_by(owner=self._owner).order_by(batches.c.number.desc())
        with self._database.begin_read() as connection:
            if page.after is not None:
                cursor = self._find_row(connection, page.after, "after")
                query = query.where(batches.c.number < cursor.number)
            rows = connection.execute(query.limit(page.limit + 1)).all()
        return BatchList(list(map(make_batch_info, rows[: page.limit])), len(rows) > page.limit)

    def _check_input_file(self, connection: sa.Connection, file_id: str) -> None:
        purpose = self._file_store.find_row(connection, file_id, param="input_file_id").purpose
        if purpose != "batch":
            message = f"The input file has purpose {purpose!r}; upload it with purpose 'batch'."
            raise ApiError.invalid(message, "input_file_id", "invalid_value")

    def _match_id(self, batch_id: str) -> sa.ColumnElement[bool]:
        return (batches.c.id == sanitize_text(batch_id, 100)) & (batches.c.owner == self._owner)

    def _find_row(self, connection: sa.Connection, batch_id: str, param: str) -> Row:
        if row := connection.execute(sa.select(batches).where(self._match_id(batch_id))).first():
            return row
        raise ApiError(404, f"There is no batch {quote_text(batch_id)}.", "batch_not_found", param)


def make_batch_info(row: Row) -> BatchInfo:
    file_ids = zip(RESULT_FILES, (row.output_file_id, row.error_file_id), strict=True)
    return BatchInfo(
        id=row.id,
        endpoint=row.endpoint,
        input_file_id=row.input_file_id,
        model=row.model,
        metadata=row.labels,
        status=row.status,
        progress=msgspec.convert(row.progress, BatchProgress),
        result_file_ids={name: file_id for name, file_id in file_ids if file_id and row.ended},
        created=row.created,
        expires=row.expires,
        started=row.started,
        cancel_requested=row.cancel_requested,
        ended=row.ended,
    )


def delete_old_batches(database: Database) -> None:
    with database.begin_write(durable=False) as connection:
        is_old = batches.c.ended < time.time() - _RETENTION_SECONDS
        connection.execute(batches.delete().where(is_old))
