"""Reads an email message and its attachments."""

import email
import email.policy
from collections.abc import Callable
from contextlib import suppress
from email.message import EmailMessage

from tiercel.documents import markdown
from tiercel.documents.errors import DocumentError
from tiercel.documents.html import convert_html
from tiercel.documents.text import decode_text

# Returns the text for an attachment's content, file name and media type, or raises DocumentError.
ReadAttachment = Callable[[bytes, str, str], str]
_HEADER_NAMES = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
_ENCRYPTED_TYPES = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")


def read_email(data: bytes, read_attachment: ReadAttachment) -> str:
    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):  # An editor has saved it.
        data = decode_text(data).encode()
    message = email.message_from_bytes(data.lstrip(), policy=email.policy.default)
    return _format_message(message, read_attachment)


def _format_message(message: EmailMessage, read_attachment: ReadAttachment) -> str:
    headers = [
        f"{name}: {_decode_header(value)}"
        for name in _HEADER_NAMES
        for key, value in message.raw_items()
        if key.lower() == name.lower()
    ]
    return "\n\n".join(filter(None, ["\n".join(headers), _format_part(message, read_attachment)]))


def _decode_header(value: str) -> str:
    """Decode `value` as unstructured text. The address parser fails on some malformed headers."""
    data = value.encode(errors="surrogateescape")
    try:
        text = decode_text(data)
    except DocumentError:  # The header may start like a binary file.
        text = data.decode(errors="replace")
    return " ".join(
        str(email.policy.default.header_factory("Subject", " ".join(text.split()))).split()
    )


def _format_part(part: EmailMessage, read_attachment: ReadAttachment) -> str:
    media_type, name = part.get_content_type(), part.get_filename("")
    if media_type in _ENCRYPTED_TYPES:
        return markdown.format_unread("Encrypted or S/MIME content")
    if part.is_multipart():
        children = [child for child in part.get_payload() if isinstance(child, EmailMessage)]
        if media_type in ("message/rfc822", "message/global"):
            texts = ["[Attached message]", *(_format_message(c, read_attachment) for c in children)]
        elif media_type == "multipart/alternative":
            # The last alternative is the most faithful one. An invitation adds to the text instead.
            extras, bodies = (
                [item for item in children if (item.get_content_subtype() == "calendar") == flag]
                for flag in (True, False)
            )
            alternatives = (_format_part(child, read_attachment) for child in reversed(bodies))
            texts = [next(filter(None, alternatives), "")]
            texts += [_format_part(child, read_attachment) for child in extras]
        else:
            texts = [_format_part(child, read_attachment) for child in children]
        return "\n\n".join(filter(None, texts))

    is_attachment = bool(name) or part.is_attachment()
    if media_type.startswith(("text/css", "font/")) and not is_attachment:
        return ""  # It is a resource of an HTML part.
    data = part.get_payload(decode=True)
    assert isinstance(data, bytes)
    if part.get_content_maintype() == "image":
        return markdown.format_unread("Image", name)
    if part.get_content_maintype() == "text" and (charset := part.get_content_charset()):
        charset = "cp1252" if charset == "iso-8859-1" else charset  # as mail clients read it
        with suppress(LookupError, ValueError):  # If it is wrong, the encoding is detected.
            data = data.decode(charset).encode("utf-8-sig")
    try:
        if media_type in ("text/plain", "text/html") and not is_attachment:
            text = decode_text(data)
            return convert_html(text) if media_type == "text/html" else text.strip()
        text = read_attachment(data, name, media_type).strip()
    except DocumentError as error:
        return markdown.format_unread(f"Attachment {name or media_type}", error.args[1])
    return f"[Attachment {name or media_type}]\n\n{text}"
