"""Batches, as the workers that run them see them. `tiercel.rpc.batches` describes the protocol."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from tiercel.errors import ApiError
from tiercel.rpc.batches import (
    RESULT_FILES,
    BatchClaim,
    BatchError,
    BatchProgress,
    CommitBatchResults,
    ResultFile,
    WriteBatchResults,
)
from tiercel.store.batches import make_batch_info
from tiercel.store.database import Row
from tiercel.store.files import FileStore, read_chunks
from tiercel.store.schema import batches, file_chunks, files

_SUMMARY_COLUMNS = ("id", "owner", "model", "status", "expires", "coordinator", "claim")


def list_unfinished_batches(connection: sa.Connection) -> Sequence[Row]:
    """Return the _SUMMARY_COLUMNS of each, oldest first."""
    query = sa.select(*batches.c[_SUMMARY_COLUMNS]).where(batches.c.ended.is_(None))
    return connection.execute(query.order_by(batches.c.number)).all()


def claim_batch(connection: sa.Connection, summary: Row, coordinator_id: str) -> BatchClaim | None:
    """Replace the claim that `summary` has. Return None if another coordinator was faster."""
    update = batches.update().filter_by(
        id=summary.id, coordinator=summary.coordinator, claim=summary.claim, ended=None
    )
    update = update.values(coordinator=coordinator_id, claim=secrets.token_hex(16))
    if not (row := connection.execute(update.returning(batches)).first()):
        return None
    result_files = ClaimedBatch(connection, row.id, row.claim).discard_uncommitted_results()
    sizes = {name: file.size for name, file in result_files.items()}
    return BatchClaim(row.claim, row.owner, make_batch_info(row), row.answered, sizes)


def make_claim_lost_error() -> ApiError:
    return ApiError(409, "The claim on the batch was lost.", "claim_lost")


class ClaimedBatch:
    """A batch whose claim stays valid until the write transaction of `connection` ends."""

    def __init__(self, connection: sa.Connection, batch_id: str, token: str) -> None:
        query = sa.select(batches).filter_by(id=batch_id, claim=token).with_for_update()
        if not (row := connection.execute(query).first()):
            raise make_claim_lost_error()
        self._connection, self.row = connection, row

    def read_input(self, position: int) -> bytes:
        return read_chunks(
            self._connection, files.c.id == self.row.input_file_id, "content", position
        )

    def start_requests(self, total_count: int, model: str | None) -> None:
        self._update_row(
            status="in_progress" if self.row.status == "validating" else self.row.status,
            progress=msgspec.to_builtins(BatchProgress(total_count)),
            model=model,
            started=time.time(),
        )

    def write_results(self, call: WriteBatchResults, file_store: FileStore) -> None:
        """Raise ApiError if the quota or the disk of `file_store` has no space for the data."""
        file = self._read_result_file(call.file)
        file_store.require_quota(self._connection, call.position + len(call.data) - file.size)
        chunk = {"part": "content", "position": call.position, "data": call.data}
        self._connection.execute(file_chunks.insert(), chunk | {"file": file.number})

    def commit_results(self, call: CommitBatchResults) -> None:
        for name, size in call.file_sizes.items():
            update = files.update().filter_by(id=self._get_file_id(name))
            self._connection.execute(update.values(size=size))
        self._update_row(progress=msgspec.to_builtins(call.progress), answered=call.answered)

    def discard_uncommitted_results(self) -> dict[ResultFile, Row]:
        """Return the rows of the result files."""
        result_files = {name: self._read_result_file(name) for name in RESULT_FILES}
        for file in result_files.values():
            chunks = file_chunks.delete().filter_by(file=file.number)
            self._connection.execute(chunks.where(file_chunks.c.position >= file.size))
        return result_files

    def release_claim(self) -> None:
        self._update_row(coordinator=None, claim=None)

    def finish_batch(self, status: str, error: BatchError | None = None) -> None:
        """Publish the result files, and delete those that are empty."""
        now, progress = time.time(), msgspec.convert(self.row.progress, BatchProgress)
        for name, file in self.discard_uncommitted_results().items():
            if file.size:
                published = {"complete": True, "expires": now + self.row.result_lifetime}
                update = files.update().filter_by(id=file.id).values(created=now, **published)
                self._connection.execute(update)
            else:
                self._connection.execute(files.delete().filter_by(id=file.id))
                self._update_row(**{f"{name}_file_id": None})
        if error:
            progress.errors.insert(0, error)
        self._update_row(
            status=status, progress=msgspec.to_builtins(progress), ended=now, answered=b""
        )
        self.release_claim()

    def _get_file_id(self, name: ResultFile) -> str:
        return str(getattr(self.row, f"{name}_file_id"))

    def _read_result_file(self, name: ResultFile) -> Row:
        query = sa.select(files).filter_by(id=self._get_file_id(name))
        return self._connection.execute(query).one()

    def _update_row(self, **values: Any) -> None:
        self._connection.execute(batches.update().filter_by(id=self.row.id).values(values))
