"""Converts the image markers in a message's text to the input of a chat template."""

from collections.abc import Container, Iterator

from msgspec.structs import replace

from tiercel.errors import ApiError, StartError
from tiercel.node.chat_template import ChatTemplate, Json
from tiercel.rpc.generation import IMAGE_MARKER, ChatMessage, Conversation, ImageInput


class ImageTemplate:
    def __init__(self, template: ChatTemplate, placeholder: str) -> None:
        """`placeholder` is the control token that the template must write once for each image."""
        self._placeholder, self._markup = placeholder, template.render_image_markup()
        if self._markup.count(placeholder) != 1:
            raise StartError(f"its chat template does not write {placeholder} for an image")

    def convert_content(
        self, content: str, markers: Container[str], *, use_markup: bool
    ) -> str | list[Json]:
        """Return content parts, or with `use_markup` a text with the markup of each image."""
        pieces = list(split_content(content, markers))
        if not any(piece in markers for piece in pieces):
            return content
        if use_markup:
            return "".join(self._markup if piece in markers else piece for piece in pieces)
        return [
            {"type": "image"} if piece in markers else {"type": "text", "text": piece}
            for piece in pieces
        ]

    def check_present(self, prompt: str, image_count: int, param: str) -> None:
        if (count := prompt.count(self._placeholder)) != image_count:
            message = f"The model's chat template writes {count} images instead of {image_count}."
            raise ApiError.invalid(message, param)


def split_content(content: str, markers: Container[str]) -> Iterator[str]:
    """Yield the `markers` in `content`, and the non-empty texts around them."""
    start = 0
    for match in IMAGE_MARKER.finditer(content):
        if match[0] in markers:
            yield from filter(None, (content[start : match.start()], match[0]))
            start = match.end()
    yield from filter(None, [content[start:]])


def remove_images(conversation: Conversation, reason: str) -> Conversation:
    """Replace each image with its fallback text, or raise ApiError. `reason` names the cause."""

    def get_fallback_text(image: ImageInput) -> str:
        if image.fallback_text is not None:
            return image.fallback_text
        cause = f"This model accepts text only, because {reason}, but '{image.param}' is an image."
        code, message = image.rejection or ("image_not_supported", cause)
        raise ApiError.invalid(message, image.param, code)

    def convert_message(message: ChatMessage) -> ChatMessage:
        texts = {image.marker: get_fallback_text(image) for image in message.images}
        pieces = (texts.get(piece, piece) for piece in split_content(message.content, texts))
        return replace(message, content="".join(pieces), images=[])

    return replace(conversation, messages=list(map(convert_message, conversation.messages)))
