"""Decodes token ids to bytes, one token at a time."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import tokenizers

END_OF_TEXT = -1  # a pseudo token that flushes a decode stream
DecodeToken = Callable[[int], bytes]


class TokenDecoder:
    def __init__(
        self, backend: tokenizers.Tokenizer, vocab_size: int, special_token_ids: frozenset[int]
    ) -> None:
        self._backend, self._vocab_size = backend, vocab_size
        self._special_token_ids = special_token_ids
        decoder_types = {step["type"] for step in _list_decoder_steps(backend)}
        self._is_byte_level = "ByteLevel" in decoder_types
        self._has_byte_fallback = "ByteFallback" in decoder_types
        # Returns the bytes of a token that is not the first of its text.
        self.get_token_bytes: DecodeToken = _TokenBytesCache(self._compute_token_bytes).__getitem__

    def decode(self, tokens: list[int]) -> str:
        # Unlike `decode`, `decode_batch` releases the GIL.
        return str(self._backend.decode_batch([tokens], skip_special_tokens=False)[0])

    def create_stream(self, hidden_ids: frozenset[int], *, at_text_start: bool) -> DecodeToken:
        """Return a function that maps successive tokens to their bytes, consistently with `decode`.

        Passing END_OF_TEXT returns any buffered bytes. Tokens in `hidden_ids` produce none.
        `at_text_start` is false if the tokens continue an earlier text.
        """
        fallback_bytes = bytearray()

        def get_visible_bytes(token: int) -> bytes:
            return b"" if token in hidden_ids else self.get_token_bytes(token)

        if self._is_byte_level:
            return get_visible_bytes

        def decode_token(token: int) -> bytes:
            nonlocal at_text_start
            token_bytes = get_visible_bytes(token)
            if token != END_OF_TEXT and (token in hidden_ids or token >= self._vocab_size):
                return b""
            is_fallback = token in self._byte_fallback_ids
            if at_text_start and token_bytes and (token_bytes.isascii() or not is_fallback):
                # A decoder may treat the first token differently, as by stripping its space.
                token_bytes = self.decode([token]).encode()
            at_text_start = False
            if is_fallback:  # One invalid byte turns the whole run into U+FFFD, so it is buffered.
                fallback_bytes.extend(token_bytes)
                return b""
            buffered = bytes(fallback_bytes)
            fallback_bytes.clear()
            is_valid_utf8 = buffered.decode(errors="ignore").encode() == buffered
            return (buffered if is_valid_utf8 else "\ufffd".encode() * len(buffered)) + token_bytes

        return decode_token

    def _compute_token_bytes(self, token: int) -> bytes:
        """Return no bytes for an id that only pads the model's vocabulary."""
        text: str = (0 <= token < self._vocab_size and self._backend.id_to_token(token)) or ""
        if self._is_byte_level:
            in_alphabet = all(character in _BYTE_BY_CHARACTER for character in text)
            return (
                bytes(map(_BYTE_BY_CHARACTER.__getitem__, text)) if in_alphabet else text.encode()
            )
        if token in self._byte_fallback_ids:
            return bytes.fromhex(text[3:5])
        if not text or not self._backend.decoder or token in self._special_token_ids:
            return text.encode()
        return str(self._backend.decoder.decode(["a", text]))[1:].encode()

    @cached_property
    def _byte_fallback_ids(self) -> frozenset[int | None]:
        names = (f"<0x{byte:02X}>" for byte in range(256 * self._has_byte_fallback))
        return frozenset(map(self._backend.token_to_id, names))


class _TokenBytesCache(dict[int, bytes]):
    """Filled on demand, since decoding a whole vocabulary would slow down startup."""

    def __init__(self, compute_bytes: DecodeToken) -> None:
        self._compute_bytes = compute_bytes

    def __missing__(self, token: int) -> bytes:
        return self.setdefault(token, self._compute_bytes(token))


def _list_decoder_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if backend.decoder is None:
        return []
    decoder: dict[str, Any] = msgspec.json.decode(backend.decoder.__getstate__())
    steps: list[dict[str, Any]] = decoder.get("decoders", [decoder])
    return steps


def _build_byte_level_alphabet() -> dict[str, int]:
    """Map printable bytes from their own code points, and the others from 256 upwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    unprintable = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(unprintable)
    }


_BYTE_BY_CHARACTER = _build_byte_level_alphabet()
