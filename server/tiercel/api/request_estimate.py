"""Estimates that the coordinator uses for limits and routing, in place of a request's text."""

import zlib

from tiercel.rpc.generation import (
    IMAGE_MARKER,
    ChatMessage,
    Conversation,
    Embedding,
    Generation,
    InferenceRequest,
    Rerank,
)

_CHARACTERS_PER_TOKEN = 4
_TYPICAL_OUTPUT_TOKENS = 256
_TYPICAL_IMAGE_TOKENS = 1024
_MIN_PREFIX_LENGTH, _MAX_PREFIX_LENGTH = 256, 2**18  # characters


def estimate_request(request: InferenceRequest) -> tuple[int, list[int]]:
    """Return the estimated token count, and hashes of prompt prefixes of increasing length."""
    if isinstance(request, Embedding):
        return _estimate_tokens(request.inputs), []
    if isinstance(request, Rerank):
        repeated_texts = [request.query, request.instruction or ""] * len(request.documents)
        return _estimate_tokens([*request.documents, *repeated_texts]), []
    if not isinstance(request, Generation):
        return 0, []
    output_tokens = request.choice_count * min(
        request.max_tokens or _TYPICAL_OUTPUT_TOKENS, _TYPICAL_OUTPUT_TOKENS
    )
    if isinstance(source := request.source, Conversation):
        tools = [tool.parameters or "" for tool in source.tools.definitions] if source.tools else []
        text = "".join([*tools, *map(_expand_images, source.messages)])
        return _estimate_tokens([text, source.context_tokens]) + output_tokens, _hash_prefixes(text)
    first_prompt = str(source.items[0][:_MAX_PREFIX_LENGTH])
    return _estimate_tokens(source.items) + output_tokens, _hash_prefixes(first_prompt)


def _expand_images(message: ChatMessage) -> str:
    """Replace each random marker with text that identifies its image and is about as costly."""
    if not message.images:
        return message.content
    length = _TYPICAL_IMAGE_TOKENS * _CHARACTERS_PER_TOKEN
    texts = {image.marker: str(zlib.crc32(image.data)).ljust(length) for image in message.images}
    return IMAGE_MARKER.sub(lambda match: texts.get(match[0], match[0]), message.content)


def _estimate_tokens(items: list[str | list[int]]) -> int:
    return sum(
        len(item) // (_CHARACTERS_PER_TOKEN if isinstance(item, str) else 1) for item in items
    )


def _hash_prefixes(text: str) -> list[int]:
    hashes, start, end = [0], 0, _MIN_PREFIX_LENGTH
    while end <= min(len(text), _MAX_PREFIX_LENGTH):
        hashes.append(zlib.crc32(text[start:end].encode(), hashes[-1]))
        start, end = end, end + max(_MIN_PREFIX_LENGTH, end // 4)
    return hashes[1:]
