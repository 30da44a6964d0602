"""Extracts a document's text.

`python -m tiercel.documents FORMAT_HINT` reads the document from standard input and prints its text
as UTF-8. On failure it prints an error code and message, and exits with REJECTED_EXIT_CODE. For a
PDF that has only scanned pages, it prints their markers and exits with SCANNED_EXIT_CODE.

With RENDER_OPTION and page numbers as its arguments, it prints a MessagePack map from the number of
each of those pages that is scanned to a JPEG file.
"""

import re
from pathlib import PurePosixPath

TIMEOUT_SECONDS = 60
MAX_MEMORY_BYTES = 2**31
MAX_TEXT_BYTES = 2**27
REJECTED_EXIT_CODE = 3
SCANNED_EXIT_CODE = 4
RENDER_OPTION = "--render"
# The lines that `read_pdf` writes for a page's images. The group is the page number.
PAGE_IMAGE_MARKER = re.compile(
    r"^\[Page (\d{1,9}) (?:is an image, and|has an image, which) was not read\.\]$", re.MULTILINE
)
RESOURCE_LIMIT_MESSAGE = (
    f"The file is too large: extraction exceeds {TIMEOUT_SECONDS} s or "
    f"{MAX_MEMORY_BYTES >> 30} GiB of memory, "
    f"or yields more than {MAX_TEXT_BYTES >> 20} MiB of text."
)
_FORMATS_BY_SUFFIX = {
    **{f".{name}": name for name in ("pdf", "docx", "xlsx", "pptx", "odt")},
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".eml", ".mht", ".mhtml"), "eml"),
}
_FORMATS_BY_MEDIA_TYPE = {"application/pdf": "pdf", "text/html": "html", "message/rfc822": "eml"}


def get_format_hint(name: str, media_type: str) -> str:
    """Return the format that a file's name or else its media type suggests, or ""."""
    if suffix := PurePosixPath(name).suffix.lower():
        return _FORMATS_BY_SUFFIX.get(suffix, "text")
    return _FORMATS_BY_MEDIA_TYPE.get(media_type.lower(), "")
