"""RPC messages that every role uses."""

from typing import Self

import msgspec

from tiercel.errors import ApiError

CLIENT_CLOSED_REQUEST = 499  # the HTTP status of a request whose client disconnected


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    """Base class of all messages. The wire tag is the class name, and fields are positional."""


class Failure(Message):
    """Ends a call with an error."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: dict[str, str] | None = None

    @classmethod
    def from_error(cls, error: ApiError) -> Self:
        return cls(error.status, error.message, error.code, error.param, error.headers)

    def to_error(self) -> ApiError:
        return ApiError(self.status, self.message, self.code, self.param, self.headers)


class Cancel(Message):
    """Cancels the call with the same call id, which then gets no reply."""


class Ack(Message):
    """An empty reply."""


class Usage(Message):
    """Ends an inference stream. A prompt that several choices share is counted once."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    image_tokens: int = 0  # included in `prompt_tokens`
