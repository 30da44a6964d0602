"""Reads the images of a request from data URLs, base64, stored files and permitted hosts.

No image is parsed here: the node decodes it, because the target size depends on the model.
"""

import base64
import time
from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from tiercel.api.files.image_download import DOWNLOAD_TIMEOUT_SECONDS, download_image
from tiercel.api.files.source import AttachmentSource
from tiercel.errors import ApiError
from tiercel.image_limits import MAX_IMAGE_BYTES, MAX_IMAGE_COUNT
from tiercel.rpc.generation import IMAGE_MARKER, ChatMessage, ImageInput, create_image_marker
from tiercel.settings import MIB

ImageDetail = Literal["auto", "low", "high", "original"]


class ImageReader:
    """Reads one conversation's images. Each method returns a marker for the message's text.

    It limits their total size, because the body limit counts only the short ids and URLs.
    """

    def __init__(self, source: AttachmentSource) -> None:
        self._source = source
        self._images: dict[str, ImageInput] = {}  # by marker
        self._total_bytes = 0
        self._download_seconds = 0.0

    def read_url(self, url: str, param: str, detail: ImageDetail | None = None) -> str:
        """`url` is a data URL, an HTTP URL, or base64 without a header."""
        self._check_count(param)
        scheme, has_scheme, _ = url[:16].lower().partition(":")
        if not has_scheme:
            return self.add_image(_decode_base64(url, param), param, detail=detail)
        if scheme == "data":
            header, _, payload = url.partition(",")
            if not header.lower().endswith(";base64"):
                message = f"The data URL in '{param}' must start with 'data:TYPE;base64,'."
                raise ApiError.invalid(message, param, "invalid_image_url")
            return self.add_image(_decode_base64(payload, param), param, detail=detail)
        start_time, data = time.monotonic(), bytearray()

        def append_chunk(chunk: bytes) -> None:
            self._check_size(len(data) + len(chunk), param)
            self._source.reserve_bytes(len(chunk))
            data.extend(chunk)

        timeout_seconds = max(0, DOWNLOAD_TIMEOUT_SECONDS - self._download_seconds)
        download_image(self._source, url, timeout_seconds, append_chunk, param)
        self._download_seconds += time.monotonic() - start_time
        return self.add_image(bytes(data), param, detail=detail)

    def read_file(self, file_id: str, param: str, detail: ImageDetail | None = None) -> str:
        self._check_count(param)
        try:
            info, chunks = self._source.read_file(file_id, "content")
            self._check_size(info.size, param)
            self._source.reserve_bytes(info.size)
            data = b"".join(chunks)
        except ApiError as error:
            raise ApiError(error.status, error.message, error.code, param) from None
        return self.add_image(data, param, detail=detail)

    def add_image(
        self,
        data: bytes,
        param: str,
        *,
        detail: ImageDetail | None = None,
        fallback_text: str | None = None,
        rejection: tuple[str, str] | None = None,
    ) -> str:
        """Add an image file's content. `ImageInput` describes the last two parameters."""
        self._check_count(param)
        self._check_size(len(data), param)
        self._total_bytes += len(data)
        marker = create_image_marker()
        self._images[marker] = ImageInput(
            marker, data, param, detail == "low", fallback_text, rejection
        )
        return marker

    def attach_images(self, message: ChatMessage) -> ChatMessage:
        """Return `message` with the images whose markers are in its content."""
        if not self._images:
            return message
        markers = IMAGE_MARKER.findall(message.content)
        images = [self._images[marker] for marker in markers if marker in self._images]
        return replace(message, images=images)

    def join_parts(self, parts: Iterable[str]) -> str:
        """Join adjacent texts with a newline. The chat template separates an image from text."""
        pieces: list[str] = []
        for part in parts:
            if pieces and pieces[-1] not in self._images and part not in self._images:
                pieces.append("\n")
            pieces.append(part)
        return "".join(pieces)

    def _check_count(self, param: str) -> None:
        if len(self._images) >= MAX_IMAGE_COUNT:
            message = f"A request may contain at most {MAX_IMAGE_COUNT} images."
            raise ApiError.invalid(message, param, "too_many_images")

    def _check_size(self, size: int, param: str) -> None:
        if size > MAX_IMAGE_BYTES:
            message = f"The image in '{param}' exceeds {MAX_IMAGE_BYTES // MIB} MiB."
            raise ApiError.invalid(message, param, "image_too_large")
        settings = self._source.settings
        max_mib = max(settings.max_body_mib, settings.max_file_mib)
        if self._total_bytes + size > max_mib * MIB:
            message = f"The total size of the request's images exceeds {max_mib} MiB."
            raise ApiError(413, message, "request_too_large", param)


def _decode_base64(text: str, param: str) -> bytes:
    try:
        return base64.b64decode(text.encode("ascii").translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        message = f"The image in '{param}' is not valid base64."
        raise ApiError.invalid(message, param, "invalid_base64") from None
