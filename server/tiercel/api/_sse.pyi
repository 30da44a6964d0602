"""Encodes a token's SSE frame without building and serializing a complete event."""

from typing import final

@final
class TextFrame:
    def __init__(self, frame: bytes, placeholder: bytes) -> None:
        """`frame` is an encoded event whose last `placeholder` is inside a JSON string."""

    def fill(self, text: str) -> bytes:
        """Return the frame with `text`, JSON-escaped, in place of the placeholder."""
