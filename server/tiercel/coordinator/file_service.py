"""Handles RPC calls on stored files, and erases deleted and expired files."""

import asyncio
import logging
import time
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from tiercel.errors import ApiError
from tiercel.rpc import files
from tiercel.rpc.common import Ack, Message
from tiercel.store.database import Database, format_database_error
from tiercel.store.files import FileStore, delete_expired_files

_CLEANUP_PAUSE_SECONDS = 0.002  # between chunk deletions, so that admissions can run
_CLEANUP_RETRY_SECONDS = 10
_SHUTDOWN_TIMEOUT_SECONDS = 2
_log = logging.getLogger(__name__)


class FileService:
    def __init__(self, database: Database, quota_mib: int) -> None:
        self._database, self._quota_mib = database, quota_mib
        self._cleanup_timer = asyncio.get_running_loop().call_later(1, self._run_cleanup)

    def handle_call(self, key_id: int, call: files.FileCall) -> Message:
        try:
            return self._dispatch_call(key_id, call)
        except DBAPIError as error:
            _log.error("Cannot store or read a file: %s", format_database_error(error))
            message = "The server cannot access its file store; see the server log."
            raise ApiError.unavailable(message) from None

    def erase_expired_files(self) -> None:
        """Erase files at shutdown, for at most _SHUTDOWN_TIMEOUT_SECONDS.

        The next start erases any that remain.
        """
        deadline = time.time() + _SHUTDOWN_TIMEOUT_SECONDS
        with suppress(DBAPIError):
            while next_due_at := delete_expired_files(self._database):
                if not next_due_at <= time.time() < deadline:
                    return

    def _dispatch_call(self, key_id: int, call: files.FileCall) -> Message:
        store = FileStore(self._database, key_id, self._quota_mib)
        if isinstance(
            call, files.BeginFile | files.FinishFile | files.AbortFile | files.DeleteFile
        ):
            self.schedule_cleanup()
        match call:
            case files.BeginFile():
                return store.begin_upload(call)
            case files.WriteChunk():
                store.write_chunk(call)
                return Ack()
            case files.FinishFile(file_id, lifetime_seconds):
                return store.finish_upload(file_id, lifetime_seconds)
            case files.AbortFile(file_id):
                return store.delete_file(file_id, complete=False)
            case files.ReadChunk(file_id, part, position):
                return files.FileData(*store.read_chunk(file_id, part, position))
            case files.ListFiles():
                return store.list_files(call)
            case files.DeleteFile(file_id):
                return store.delete_file(file_id)

    def schedule_cleanup(self, delay: float = _CLEANUP_PAUSE_SECONDS) -> None:
        self._cleanup_timer.cancel()
        self._cleanup_timer = asyncio.get_running_loop().call_later(delay, self._run_cleanup)

    def _run_cleanup(self) -> None:
        try:
            if next_due_at := delete_expired_files(self._database):
                self.schedule_cleanup(max(_CLEANUP_PAUSE_SECONDS, next_due_at - time.time()))
        except DBAPIError as error:
            _log.warning("Cannot erase expired files; will retry: %s", format_database_error(error))
            self.schedule_cleanup(_CLEANUP_RETRY_SECONDS)
