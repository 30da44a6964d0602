"""Reads a document in a subprocess, so that a bad file cannot crash or block a worker."""

import subprocess
import sys

import msgspec

from tiercel.api.files.source import AttachmentSource
from tiercel.documents import (
    REJECTED_EXIT_CODE,
    RENDER_OPTION,
    RESOURCE_LIMIT_MESSAGE,
    SCANNED_EXIT_CODE,
    TIMEOUT_SECONDS,
    get_format_hint,
)
from tiercel.documents.errors import create_scanned_error
from tiercel.errors import ApiError


def extract_text(source: AttachmentSource, data: bytes, name: str, media_type: str) -> str:
    """Return the text of `data`, or raise ApiError with a code that identifies the problem."""
    output, is_scanned = _run_subprocess(source, data, [get_format_hint(name, media_type)])
    if is_scanned and not source.has_vision_model():
        code, message = create_scanned_error("PDF").args
        raise ApiError.invalid(message, "file", code)
    return output.decode()


def render_scanned_pages(
    source: AttachmentSource, data: bytes, page_numbers: list[int]
) -> dict[int, bytes]:
    """Return a JPEG file for each of these pages of a PDF that is scanned."""
    output, _ = _run_subprocess(source, data, [RENDER_OPTION, *map(str, page_numbers)])
    return msgspec.msgpack.decode(output, type=dict[int, bytes])


def _run_subprocess(
    source: AttachmentSource, data: bytes, arguments: list[str]
) -> tuple[bytes, bool]:
    """Return the output of `tiercel.documents`, and whether `data` has only scanned pages."""
    command = [sys.executable, "-P", "-m", "tiercel.documents", *arguments]
    try:
        result = source.run_process(command, data, TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ApiError(413, RESOURCE_LIMIT_MESSAGE, "file_too_large", "file") from None
    if result.returncode in (0, SCANNED_EXIT_CODE):
        return result.stdout, result.returncode == SCANNED_EXIT_CODE
    if result.returncode != REJECTED_EXIT_CODE:
        message = (
            f"The file is corrupt or too large: extraction exited with status {result.returncode}."
        )
        raise ApiError.invalid(message, "file", "file_corrupt")
    code, _, message = result.stdout.decode().partition(" ")
    raise ApiError(413 if code == "file_too_large" else 400, message, code, "file")
