"""Replaces the markers in a PDF's text with images of its scanned pages."""

import re
from collections.abc import Callable

from tiercel.api.files.extraction import render_scanned_pages
from tiercel.api.files.images import ImageReader
from tiercel.api.files.source import AttachmentSource
from tiercel.documents import PAGE_IMAGE_MARKER
from tiercel.documents.errors import create_scanned_error
from tiercel.errors import ApiError
from tiercel.image_limits import MAX_IMAGE_COUNT

_MAX_INSPECTED_PAGES = 10_000  # Their numbers are arguments of the subprocess.
_MAX_HEADER_OFFSET = 1024


def insert_scanned_pages(
    source: AttachmentSource,
    images: ImageReader,
    text: str,
    read_content: Callable[[], bytes],
    param: str,
) -> str:
    """Return `text` with an image marker for each scanned page of the file that it came from.

    A model that takes no images gets the original `text`, or an error if that has only markers.
    """
    numbers = list(dict.fromkeys(map(int, PAGE_IMAGE_MARKER.findall(text))))
    if not numbers:
        return text
    has_text = bool(PAGE_IMAGE_MARKER.sub("", text).strip())
    if has_text and not source.has_vision_model():
        return text
    content = read_content()
    if b"%PDF-" not in content[:_MAX_HEADER_OFFSET]:  # Any file's text can look like a marker.
        return text
    if not has_text and len(numbers) > MAX_IMAGE_COUNT:
        message = f"The PDF has {len(numbers)} scanned pages; the limit is {MAX_IMAGE_COUNT}."
        raise ApiError.invalid(message, param, "too_many_images")
    pages = render_scanned_pages(source, content, numbers[:_MAX_INSPECTED_PAGES])

    def replace_marker(match: re.Match[str]) -> str:
        if (page := pages.pop(int(match[1]), None)) is None:
            return match[0]
        if not has_text:
            return images.add_image(page, param, rejection=create_scanned_error("PDF").args)
        try:
            return images.add_image(page, param, fallback_text=match[0])
        except ApiError:  # The limits on images must not fail a request to a text model.
            return match[0]

    return PAGE_IMAGE_MARKER.sub(replace_marker, text)
