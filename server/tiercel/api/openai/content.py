"""Message content, in the format that chat, Responses and Realtime share."""

from typing import Literal

import msgspec

from tiercel.api.files.attachments import AttachmentReader, FileReference
from tiercel.api.files.images import ImageDetail, ImageReader
from tiercel.api.translation.fields import raise_missing_parameter, reject_content_part

Role = Literal["system", "developer", "user", "assistant", "tool"]


class ImageUrl(msgspec.Struct, omit_defaults=True):
    url: str
    detail: ImageDetail | None = None


class ContentPart(FileReference, kw_only=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    file: FileReference | None = None
    image_url: ImageUrl | str | None = None
    detail: ImageDetail | None = None


def extract_content_text(
    content: str | list[ContentPart] | None, attachments: AttachmentReader, param: str
) -> str:
    if not isinstance(content, list):
        return content or ""
    return attachments.images.join_parts(
        _extract_part_text(part, attachments, f"{param}[{i}]") for i, part in enumerate(content)
    )


def _extract_part_text(part: ContentPart, attachments: AttachmentReader, param: str) -> str:
    match part.type:
        case "text" | "input_text" | "output_text" | "reasoning_text":
            return raise_missing_parameter(f"{param}.text") if part.text is None else part.text
        case "refusal":
            return (
                raise_missing_parameter(f"{param}.refusal")
                if part.refusal is None
                else part.refusal
            )
        case "file" | "input_file":
            return attachments.read_text(part.file or part, param)
        case "image_url" | "input_image":
            return _read_image(part, attachments.images, param)
    return reject_content_part(param, part.type)


def _read_image(part: ContentPart, images: ImageReader, param: str) -> str:
    if isinstance(part.image_url, ImageUrl):
        return images.read_url(part.image_url.url, param, part.image_url.detail)
    if part.image_url:
        return images.read_url(part.image_url, param, part.detail)
    file_id = part.file_id or raise_missing_parameter(f"{param}.image_url")
    return images.read_file(file_id, param, part.detail)
