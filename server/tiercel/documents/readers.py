"""Selects the reader for a document. Each reader imports its libraries on first use."""

import re
from functools import partial

from tiercel.documents import get_format_hint
from tiercel.documents.errors import (
    DocumentError,
    create_corrupt_error,
    create_encrypted_error,
    create_unsupported_error,
)
from tiercel.documents.text import decode_text

_COMPOUND_FILE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # legacy or encrypted Office files
# The name of a stream that identifies each format of compound file.
_COMPOUND_FORMATS = {
    "__substg1.0_": "an Outlook MSG file; save it as EML",
    "PowerPoint Document": "a legacy PPT file; save it as PPTX",
    "WordDocument": "a legacy DOC file; save it as DOCX",
    "Workbook": "a legacy XLS file; save it as XLSX",
}
_ODF_PREFIX = "application/vnd.oasis.opendocument."
_UNSUPPORTED_MEDIA_TYPES = {
    _ODF_PREFIX + "spreadsheet": "an ODS spreadsheet; save it as XLSX",
    _ODF_PREFIX + "presentation": "an ODP presentation; save it as PPTX",
    "application/epub+zip": "an EPUB book",
}
_HTML_START = re.compile(r"\s*<(!doctype\s+html|html)\b", re.IGNORECASE)
_MIME_HEADERS = re.compile(rb"(?:[-\w]+:.*\n(?:[ \t].*\n)*+)*?mime-version:", re.IGNORECASE)
_RTF_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?=\{\\rtf)")
_MAX_ATTACHMENT_DEPTH = 5


def read_document(data: bytes, format_hint: str, depth: int = 0) -> str:
    """Return the text of `data`, or raise DocumentError.

    `format_hint` is the result of `get_format_hint`. A file signature overrides it. `depth` is the
    number of email messages that enclose the document.
    """
    text = _read_by_format(data, format_hint, depth) if data else ""
    if not text.strip():
        raise DocumentError("file_empty", "The file contains no text.")
    return re.sub("\r\n?", "\n", text)


def _read_by_format(data: bytes, format_hint: str, depth: int) -> str:
    if data.startswith(_COMPOUND_FILE_SIGNATURE):
        raise _create_compound_file_error(data)
    if data.startswith(b"PK\x03\x04"):
        return _read_package(data, format_hint)
    if match := _RTF_START.match(data):
        from tiercel.documents.rtf import read_rtf

        return read_rtf(data[match.end() :])
    if format_hint == "pdf" or data.startswith(b"%PDF-"):
        from tiercel.documents.pdf import read_pdf

        return read_pdf(data)
    if format_hint in ("docx", "xlsx", "pptx", "odt"):
        raise create_corrupt_error(format_hint.upper(), "it is not a ZIP archive")
    if format_hint == "eml" or (not format_hint and _MIME_HEADERS.match(data[: 2**16])):
        from tiercel.documents.email_message import read_email

        return read_email(data, partial(_read_attachment, depth=depth + 1))
    text = decode_text(data)
    if format_hint == "html" or (not format_hint and _HTML_START.match(text)):
        from tiercel.documents.html import convert_html

        return convert_html(text)
    return text


def _read_attachment(data: bytes, name: str, media_type: str, depth: int) -> str:
    if depth > _MAX_ATTACHMENT_DEPTH:
        message = f"It is nested in more than {_MAX_ATTACHMENT_DEPTH} messages."
        raise DocumentError("file_too_large", message)
    return read_document(data, get_format_hint(name, media_type), depth)


def _create_compound_file_error(data: bytes) -> DocumentError:
    if "EncryptedPackage".encode("utf-16-le") in data:
        return create_encrypted_error("document")
    names = (text for name, text in _COMPOUND_FORMATS.items() if name.encode("utf-16-le") in data)
    return create_unsupported_error(next(names, "a legacy Office file"))


def _read_package(data: bytes, format_hint: str) -> str:
    from tiercel.documents import docx, odt, pptx, xlsx
    from tiercel.documents.package import Package, get_name

    package = Package(data, format_hint.upper() if format_hint not in ("", "text") else "archive")
    if "mimetype" in package.paths:
        media_type = package.read_part("mimetype")[:100].decode("latin-1").strip()
        if media_type.startswith(_ODF_PREFIX + "text"):
            return odt.read_odt(package)
        description = _UNSUPPORTED_MEDIA_TYPES.get(media_type, f"an archive of type {media_type!r}")
        raise create_unsupported_error(description)
    readers = {
        "document": docx.read_docx,
        "workbook": xlsx.read_xlsx,
        "presentation": pptx.read_pptx,
    }
    usual_paths = ("word/document.xml", "xl/workbook.xml", "ppt/presentation.xml")
    for path in (*package.list_related_paths("", "officeDocument"), *usual_paths):
        if path.endswith(".bin"):
            raise create_unsupported_error("a binary XLSB workbook; save it as XLSX")
        if path in package.paths and (reader := readers.get(get_name(package.load_xml(path)))):
            return reader(package, path)
    raise create_unsupported_error("a ZIP archive that is not an office document")
