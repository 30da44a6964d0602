"""/v1/files."""

from typing import Annotated, Literal

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.files import stored_files
from tiercel.api.files.attachments import read_file_text
from tiercel.api.files.extraction import extract_text
from tiercel.api.files.source import HttpAttachmentSource
from tiercel.api.http.request import Request, parse_input
from tiercel.api.http.upload import Upload, make_size_error
from tiercel.api.openai.pagination import format_page
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import send_json
from tiercel.errors import ApiError
from tiercel.rpc import files
from tiercel.settings import MIB


class FileForm(msgspec.Struct):
    file: Upload
    purpose: Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"]
    ttl_seconds: Annotated[int, Meta(ge=1, le=10**9)] | None = msgspec.field(
        name="expires_after[seconds]", default=None
    )


class FileQuery(msgspec.Struct):
    purpose: str | None = None
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"


class FilesResource:
    @parse_input(FileForm, "form")
    def on_post(self, request: Request, response: falcon.Response, form: FileForm) -> None:
        """Store an image or a batch's input, or store a document and extract its text."""
        file, settings, is_batch = form.file, request.settings, form.purpose == "batch"
        if file.size > (settings.max_batch_mib if is_batch else settings.max_file_mib) * MIB:
            raise make_size_error(settings)
        text = b"" if is_batch else _extract_upload_text(request, file).encode()
        info = stored_files.store_file(request, file, form.purpose, text, form.ttl_seconds)
        send_json(response, _format_file(info))

    @parse_input(FileQuery, "query")
    def on_get(self, request: Request, response: falcon.Response, query: FileQuery) -> None:
        """List your files."""
        call = files.ListFiles(query.purpose, query.after, query.limit, query.order == "asc")
        page = call_coordinator(request, call, files.FileList)
        send_json(response, format_page(list(map(_format_file, page.files)), page.has_more))

    def on_get_item(self, request: Request, response: falcon.Response, file_id: str) -> None:
        """Get a file's metadata."""
        send_json(response, _format_file(stored_files.read_file(request, file_id, "text")[0]))

    def on_delete_item(self, request: Request, response: falcon.Response, file_id: str) -> None:
        """Delete a file."""
        info = call_coordinator(request, files.DeleteFile(file_id), files.FileInfo)
        send_json(response, {"id": info.id, "object": "file", "deleted": True})

    def on_get_content(self, request: Request, response: falcon.Response, file_id: str) -> None:
        """Download a file's original content."""
        info, response.stream = stored_files.read_file(request, file_id, "content")
        response.content_type, response.content_length = "application/octet-stream", info.size
        response.set_header("Content-Disposition", "attachment")

    def on_get_text(self, request: Request, response: falcon.Response, file_id: str) -> None:
        """Download a file's text."""
        try:
            info, response.stream = read_file_text(HttpAttachmentSource(request), file_id)
        finally:
            request.memory_limiter.release_bytes()
        response.content_type, response.content_length = falcon.MEDIA_TEXT, info.text_size
        response.set_header("X-Content-Type-Options", "nosniff")


def _extract_upload_text(request: Request, file: Upload) -> str:
    """Return the text of a document, or "" for an image."""
    from tiercel import images  # Pillow would slow the worker's start.

    data = file.content.read()
    if not images.has_image_signature(data):
        return extract_text(HttpAttachmentSource(request), data, file.name, file.media_type)
    try:
        images.read_image_header(data)
    except images.ImageError as error:
        raise ApiError.invalid(str(error), "file", error.code) from None
    return ""


def _format_file(file: files.FileInfo) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created,
        "expires_at": file.expires,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }
