"""Streamed chat completions. Receiving is separate from parsing, so parsing can be deferred."""

from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from tiercel.client.transport import (
    Credentials,
    JsonObject,
    ServerError,
    get_error_message,
    post_json,
)


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details or _PromptDetails()).cached_tokens or 0


class ChatEvent(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None

    @property
    def text(self) -> str:
        return "".join(delta.content or "" for delta in self._get_deltas())

    @property
    def reasoning(self) -> str:
        return "".join(
            delta.reasoning_content or delta.reasoning or "" for delta in self._get_deltas()
        )

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason if self.choices else None

    def _get_deltas(self) -> list[_Delta]:
        return [choice.delta for choice in self.choices or () if choice.delta]


def stream_chat(
    url: str, body: JsonObject, credentials: Credentials
) -> Generator[bytes, None, None]:
    """Yield response bytes as they arrive. Closing the generator cancels the request."""
    stream_body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with post_json(url, "/v1/chat/completions", stream_body, credentials) as response:
        yield from iter(response.read1, b"")


class SseParser:
    def __init__(self) -> None:
        self._partial_line = b""

    def parse_chunk(self, chunk: bytes) -> Iterator[ChatEvent]:
        """Yield the events that `chunk` completes. Raise ServerError at an error event."""
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() in (b"[DONE]", b""):
                continue
            try:
                event = msgspec.json.decode(line[5:], type=ChatEvent)
            except ValueError as error:
                raise ServerError(f"cannot parse a stream event: {error}") from None
            if event.error:
                raise ServerError(f"error in the stream: {get_error_message(event.error)}")
            yield event
