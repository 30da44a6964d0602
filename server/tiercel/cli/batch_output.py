"""The output file of `tiercel batch`, which is also its only record of progress.

A result's `id` is a digest of its request. So the file itself shows whether it belongs to an input,
and lines can be added to the input or reordered between two runs. Its `weights_digest` identifies
the model that wrote it.
"""

import fcntl
import hashlib
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from tiercel.api.batches.input_file import InputLine
from tiercel.api.batches.results import RESULT_ID_PREFIX, LineResult, encode_record
from tiercel.errors import StartError, quote_text

_RECORD_START = f'{{"id":"{RESULT_ID_PREFIX}'.encode()
_INDEX_SCHEMA = """
CREATE TABLE requests (
    line_number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    custom_id TEXT,
    position INTEGER,  -- of its latest result in the file
    is_completed INTEGER NOT NULL DEFAULT 0,
    weights_digest TEXT,  -- if an earlier run has completed it
    error_message TEXT  -- if it has failed in this run
);
CREATE INDEX requests_custom_id ON requests (custom_id);
"""


class _Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: msgspec.Raw


class _Record(msgspec.Struct):
    id: str
    custom_id: str | None
    line: int
    response: _Response | None
    error: msgspec.Raw
    weights_digest: str | None


class OutputFile:
    """Call `index_requests`, `resume_results`, `append_result` and `sort_results` in that order."""

    def __init__(self, path: Path) -> None:
        """Open or create the file, and lock it. Raise StartError if another run has the lock."""
        self.path, self._file = path, path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder of the lock may have just replaced the file with its sorted copy.
            if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                raise BlockingIOError
        except BlockingIOError:
            self._file.close()
            raise StartError(f"another `tiercel batch` is writing {path}") from None
        self._index = sqlite3.connect("")  # It moves to disk when it exceeds its page cache.
        self._index.executescript(_INDEX_SCHEMA)

    def close(self) -> None:
        self._index.close()
        self._file.close()

    def index_requests(self, lines: Iterable[InputLine]) -> int:
        """Return the number of `lines`."""
        rows = ((line.number, _compute_result_id(line), line.custom_id) for line in lines)
        insert = "INSERT INTO requests (line_number, id, custom_id) VALUES (?, ?, ?)"
        return self._index.executemany(insert, rows).rowcount

    def resume_results(self) -> int:
        """Return the number of completed requests. Failed ones are to run again.

        Raise StartError, and leave the file as it is, unless it holds results of these requests.
        """
        completed_count, end_position, has_match, unmatched_id = 0, 0, False, None
        for position, record in self._iter_records():
            end_position = self._file.tell()
            is_completed = record.response is not None and record.response.status_code == 200
            update = "UPDATE requests SET position = ?, is_completed = ?, weights_digest = ?"
            digest = record.weights_digest if is_completed else None
            parameters = position, is_completed, digest, record.id
            if self._index.execute(
                f"{update} WHERE id = ? AND NOT is_completed", parameters
            ).rowcount:
                completed_count, has_match = completed_count + is_completed, True
            elif is_completed and not self._has_request("id", record.id):
                raise self._make_unmatched_result_error(record.custom_id or "")
            elif self._has_request("custom_id", record.custom_id):
                has_match = True
            else:
                unmatched_id = unmatched_id or record.custom_id
        # The error of a corrected or removed line is dropped, but not the errors of another input.
        if unmatched_id and not has_match:
            raise self._make_unmatched_result_error(unmatched_id)
        self._file.truncate(end_position)
        return completed_count

    def is_pending(self, line: InputLine) -> bool:
        query = "SELECT is_completed FROM requests WHERE id = ? AND line_number = ?"
        if not (
            row := self._index.execute(query, (_compute_result_id(line), line.number)).fetchone()
        ):
            raise _make_changed_input_error()
        return not row[0]

    def get_weights_digest(self, line: InputLine) -> str | None:
        """Return None unless an earlier run has completed `line`."""
        query = "SELECT weights_digest FROM requests WHERE id = ?"
        row = self._index.execute(query, (_compute_result_id(line),)).fetchone()
        return row[0] if row else None

    def append_result(
        self, line: InputLine, result: LineResult, weights_digest: str | None = None
    ) -> None:
        result_id = _compute_result_id(line)
        data = encode_record(result.record | {"id": result_id, "weights_digest": weights_digest})
        query = "SELECT position FROM requests WHERE id = ?"
        [position] = self._index.execute(query, (result_id,)).fetchone()
        if position is None or self._read_line(position) != data:  # An error may be repeated.
            position = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        self._index.execute(
            "UPDATE requests SET position = ?, is_completed = ?, error_message = ? WHERE id = ?",
            (position, not result.error, result.error and result.error.message, result_id),
        )

    def sort_results(self) -> Iterator[str]:
        """Atomically replace the file with the latest result of each request, in input order.

        Return the messages of the requests that have failed.
        """
        unanswered = "SELECT 1 FROM requests WHERE NOT is_completed AND error_message IS NULL"
        if self._index.execute(unanswered).fetchone():
            raise _make_changed_input_error()
        path = self.path.resolve()
        temporary_path = path.with_name(f".{path.name}.sorting")
        temporary_path.unlink(missing_ok=True)  # A killed run may have left it.
        try:
            with temporary_path.open("xb") as copy:
                shutil.copymode(path, temporary_path)
                self._copy_results(copy)
            temporary_path.replace(path)
        except BaseException:
            temporary_path.unlink(missing_ok=True)
            raise
        errors = "SELECT error_message FROM requests WHERE NOT is_completed ORDER BY line_number"
        return (message for [message] in self._index.execute(errors))

    def _copy_results(self, copy: BinaryIO) -> None:
        query = "SELECT line_number, position FROM requests ORDER BY line_number"
        for line_number, position in self._index.execute(query):
            record = msgspec.json.decode(self._read_line(position), type=_Record)
            record.line = line_number
            copy.write(encode_record(msgspec.structs.asdict(record)))
        copy.flush()
        os.fsync(copy.fileno())

    def _iter_records(self) -> Iterator[tuple[int, _Record]]:
        """Yield each record and its position, except a last one that a killed run left torn."""
        file, line_number = self._file, 0
        file.seek(0)
        # The start of each line is checked first, because another file may have no line breaks.
        while start := file.readline(len(_RECORD_START)):
            position, line_number = file.tell() - len(start), line_number + 1
            if not _RECORD_START.startswith(start):
                raise self._make_foreign_file_error(line_number)
            data = start + file.readline()
            is_terminated = data.endswith(b"\n")
            try:
                record = msgspec.json.decode(data, type=_Record)
            except ValueError as error:
                # A torn record is truncated JSON, and never violates the schema of _Record.
                if is_terminated or isinstance(error, msgspec.ValidationError):
                    raise self._make_foreign_file_error(line_number) from None
                return
            if is_terminated:
                yield position, record

    def _has_request(self, column: Literal["id", "custom_id"], value: str | None) -> bool:
        query = f"SELECT 1 FROM requests WHERE {column} = ?"
        return bool(self._index.execute(query, (value,)).fetchone())

    def _make_unmatched_result_error(self, custom_id: str) -> StartError:
        return StartError(
            f"{self.path} has a result for custom_id {quote_text(custom_id)}, whose request is "
            "changed or missing in IN; restore it, delete that result, or choose another OUT"
        )

    def _read_line(self, position: int) -> bytes:
        self._file.seek(position)
        return self._file.readline()

    def _make_foreign_file_error(self, line_number: int) -> StartError:
        return StartError(
            f"line {line_number} of {self.path} is not a result of `tiercel batch`, "
            "so the file was left unchanged; choose another OUT"
        )


def _make_changed_input_error() -> StartError:
    return StartError("IN changed during the run; run the same command to resume")


def _compute_result_id(line: InputLine) -> str:
    # Only a valid line has a unique custom_id.
    identity = [line.custom_id, line.number if line.error else line.url]
    digest = hashlib.blake2b(msgspec.json.encode(identity) + line.body, digest_size=12)
    return RESULT_ID_PREFIX + digest.hexdigest()
