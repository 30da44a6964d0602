"""Reads files and images with blocking calls, so that no gevent hub starts in the process."""

import subprocess
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from tiercel.api.files.source import AttachmentSource
from tiercel.errors import ApiError
from tiercel.rpc.files import FilePart
from tiercel.settings import Settings


class LocalAttachmentSource(AttachmentSource):
    def __init__(self, settings: Settings, accepts_images: bool) -> None:
        self.settings, self._accepts_images = settings, accepts_images

    def reserve_bytes(self, size: int) -> None:
        """Count nothing: the limit protects a server's clients from each other."""

    def read_file(self, file_id: str, part: FilePart) -> NoReturn:
        message = "A 'file_id' needs a server; send the file's content instead."
        raise ApiError.invalid(message, code="unsupported_parameter")

    def has_vision_model(self) -> bool:
        return self._accepts_images

    def run_process(
        self, command: list[str], data: bytes, timeout_seconds: float
    ) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(command, input=data, capture_output=True, timeout=timeout_seconds)

    def limit_duration(self, seconds: float, error: Exception) -> AbstractContextManager[object]:
        return nullcontext()  # A blocking socket has only its own timeout.
