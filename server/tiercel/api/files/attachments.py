"""Inserts the text of attached files into a conversation."""

import base64
from collections.abc import Iterator
from functools import partial

import msgspec

from tiercel.api.files.extraction import extract_text
from tiercel.api.files.images import ImageReader
from tiercel.api.files.scanned_pages import insert_scanned_pages
from tiercel.api.files.source import AttachmentSource
from tiercel.api.translation.fields import reject_parameter
from tiercel.errors import ApiError
from tiercel.rpc.files import FileInfo
from tiercel.settings import MIB

_MAX_FILES = 100
_MAX_BYTES_PER_CHARACTER = 4


class FileReference(msgspec.Struct, kw_only=True, omit_defaults=True):
    file_id: str | None = None
    file_data: str | None = None  # base64, or a data URL
    file_url: str | None = None
    filename: str | None = None


class AttachmentReader:
    """Reads one conversation's files.

    It limits their total text length, because the body limit counts only the short file ids.
    """

    def __init__(self, source: AttachmentSource) -> None:
        self._source = source
        self.images = ImageReader(source)
        self.file_count = self._character_count = 0

    def read_text(self, file: FileReference, param: str) -> str:
        self.file_count += 1
        if self.file_count > _MAX_FILES:
            raise ApiError.invalid(f"A request may contain at most {_MAX_FILES} files.", param)
        if file.file_url is not None:
            reject_parameter(
                param, "is a URL, which the server does not fetch; send 'file_data' or 'file_id'"
            )
        name = file.filename or ""
        try:
            if file.file_id is not None:
                info, chunks = read_file_text(self._source, file.file_id)
                if not info.text_size:  # Only an image is stored without text.
                    return self.images.read_file(file.file_id, param)
                self._check_total_length(info.text_size // _MAX_BYTES_PER_CHARACTER)
                self._source.reserve_bytes(info.text_size)
                name, text = name or info.filename, b"".join(chunks).decode()
                read_content = partial(_read_stored_content, self._source, file.file_id)
            else:
                data, media_type = _decode_inline_file(file.file_data)
                text = extract_text(self._source, data, name, media_type)
                read_content = partial(bytes, data)
            self._check_total_length(len(text))
            text = insert_scanned_pages(self._source, self.images, text, read_content, param)
        except ApiError as error:
            raise ApiError(error.status, error.message, error.code, param) from None
        self._character_count += len(text)
        return format_document(name, text)

    def _check_total_length(self, added_length: int) -> None:
        max_mib = self._source.settings.max_body_mib
        if self._character_count + added_length > max_mib * MIB:
            raise ApiError(413, f"The total text of the attached files exceeds {max_mib} MiB.")


def read_file_text(source: AttachmentSource, file_id: str) -> tuple[FileInfo, Iterator[bytes]]:
    """Return a stored file's metadata and its text. A batch's files are stored without text."""
    info, chunks = source.read_file(file_id, "text")
    if info.text_size or not info.purpose.startswith("batch"):
        return info, chunks
    if info.size > (max_mib := source.settings.max_file_mib) * MIB:
        message = f"Text is extracted only from a file of up to {max_mib} MiB."
        raise ApiError(413, message, "file_too_large", "file_id")
    text = extract_text(source, _read_stored_content(source, file_id), info.filename, "").encode()
    return msgspec.structs.replace(info, text_size=len(text)), iter([text])


def format_document(name: str, text: str) -> str:
    name_attribute = f" name={msgspec.json.encode(name).decode()}" if name else ""
    return f"<file{name_attribute}>\n{text}\n</file>\n"


def _read_stored_content(source: AttachmentSource, file_id: str) -> bytes:
    info, chunks = source.read_file(file_id, "content")
    source.reserve_bytes(info.size)
    return b"".join(chunks)


def _decode_inline_file(encoded: str | None) -> tuple[bytes, str]:
    """Return the file's content and its media type, which may be empty."""
    if encoded is None:
        raise ApiError.invalid("A file requires 'file_id' or 'file_data'.")
    header, _, payload = encoded.rpartition(",")
    try:
        data = base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise ApiError.invalid("The file's data is not valid base64.") from None
    return data, header.removeprefix("data:").partition(";")[0]
