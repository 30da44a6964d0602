"""RPC messages for stored responses. Each call accesses only the responses of the caller's key.

A response is transferred in chunks, so that no frame or transaction is large.
"""

from typing import Literal

import msgspec

from tiercel.rpc.common import Message

# The response object, and its input and output items. Each is JSON that only the api reads.
ResponsePart = Literal["response", "input", "output"]


class ResponseChunk(msgspec.Struct, array_like=True, gc=False):
    part: ResponsePart
    position: int  # byte offset within the part
    data: bytes


class WriteResponse(Message):
    """Reply: Ack. The response becomes visible once all of its bytes have been written."""

    id: str
    total_size: int  # of all parts
    written_size: int  # by earlier calls
    chunks: list[ResponseChunk]


class ReadResponse(Message):
    """Reply: ResponseData."""

    id: str
    part: ResponsePart
    position: int


class ResponseData(Message):
    data: bytes  # A chunk of fewer than CHUNK_BYTES is the last of its part.


class DeleteResponse(Message):
    """Reply: Ack."""

    id: str


ResponseCall = WriteResponse | ReadResponse | DeleteResponse
