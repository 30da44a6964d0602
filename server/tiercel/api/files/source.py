"""The services that reading a request's files and images needs, with or without a server."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from subprocess import CompletedProcess

import gevent
from gevent import subprocess
from gevent.event import Event

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.disconnect import CLIENT_DISCONNECTED, DisconnectWatcher
from tiercel.api.files import stored_files
from tiercel.api.http.request import Request
from tiercel.errors import ApiError
from tiercel.process.fair_queue import FairQueue
from tiercel.rpc import control, files
from tiercel.settings import Settings

# Each subprocess may use one core and documents.MAX_MEMORY_BYTES.
_extraction_queue = FairQueue(shared_slots=2, max_slots=4)


class AttachmentSource(ABC):
    settings: Settings

    @abstractmethod
    def reserve_bytes(self, size: int) -> None:
        """Count `size` bytes that the request holds in addition to its body, or raise ApiError."""

    @abstractmethod
    def read_file(
        self, file_id: str, part: files.FilePart
    ) -> tuple[files.FileInfo, Iterator[bytes]]:
        """Return an uploaded file's metadata and its chunks, or raise ApiError."""

    @abstractmethod
    def has_vision_model(self) -> bool:
        """Return whether a served model takes images. The request's own is selected only later."""

    @abstractmethod
    def run_process(
        self, command: list[str], data: bytes, timeout_seconds: float
    ) -> CompletedProcess[bytes]:
        """Run `command` on the input `data` and capture its output, or raise TimeoutExpired."""

    @abstractmethod
    def limit_duration(self, seconds: float, error: Exception) -> AbstractContextManager[object]:
        """Return a context that raises `error` after `seconds`, where I/O can be interrupted."""


class HttpAttachmentSource(AttachmentSource):
    def __init__(self, request: Request) -> None:
        self._request, self.settings = request, request.settings

    def reserve_bytes(self, size: int) -> None:
        self._request.memory_limiter.reserve_bytes(size)

    def read_file(
        self, file_id: str, part: files.FilePart
    ) -> tuple[files.FileInfo, Iterator[bytes]]:
        return stored_files.read_file(self._request, file_id, part)

    def has_vision_model(self) -> bool:
        models = call_coordinator(self._request, control.ListModels(), control.ModelList).models
        return any(model.accepts_images for model in models)

    def run_process(
        self, command: list[str], data: bytes, timeout_seconds: float
    ) -> CompletedProcess[bytes]:
        # On a disconnect, the hub raises the error in this greenlet wherever it is blocked.
        interrupt = partial(gevent.getcurrent().throw, CLIENT_DISCONNECTED.to_error())
        slot_acquired = Event()
        entry = _extraction_queue.add_entry(self._request.credential.token, slot_acquired.set)
        try:
            with closing(DisconnectWatcher(self._request.socket_descriptor, interrupt)):
                if not slot_acquired.wait(timeout_seconds):
                    raise ApiError.unavailable("Too many files are being read; retry later.")
                # subprocess.run kills the process on any exception.
                return subprocess.run(
                    command, input=data, capture_output=True, timeout=timeout_seconds
                )
        finally:
            _extraction_queue.remove_entry(entry)

    def limit_duration(self, seconds: float, error: Exception) -> AbstractContextManager[object]:
        return gevent.Timeout(seconds, error)
