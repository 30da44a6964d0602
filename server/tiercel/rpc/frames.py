"""The wire format: a 4-byte length, then a MessagePack list of (call id, message) pairs."""

from collections.abc import Iterator
from typing import Union

import msgspec

from tiercel.rpc import batches, control, files, generation, nodes, responses  # noqa: F401  (types)
from tiercel.rpc.common import Message

# The side that starts a call chooses its id, and the replies carry the same id.
Envelope = tuple[int, Message]
NOTIFICATION_ID = 0  # the call id of a message that gets no reply

MAX_FRAME_BYTES = 2**30
_HEADER_BYTES = 4
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(
    list[tuple[int, Union[*Message.__subclasses__()]]]  # type: ignore[misc]
)


class RpcError(ConnectionError):
    """The connection closed, or the peer violated the protocol."""


def encode_frame(envelopes: list[Envelope]) -> bytearray:
    frame = bytearray(_HEADER_BYTES)
    _encoder.encode_into(envelopes, frame, _HEADER_BYTES)
    frame[:_HEADER_BYTES] = (len(frame) - _HEADER_BYTES).to_bytes(_HEADER_BYTES, "little")
    return frame


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def decode_frames(self, data: bytes) -> Iterator[Envelope]:
        """Buffer `data`, and yield the envelopes of every complete frame."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if end > MAX_FRAME_BYTES:
                raise RpcError(f"frame size ({end} bytes) exceeds the limit ({MAX_FRAME_BYTES})")
            if len(buffer) < end:
                return
            try:
                envelopes: list[Envelope] = _decoder.decode(buffer[_HEADER_BYTES:end])
            except (ValueError, RecursionError) as error:
                raise RpcError(f"cannot decode a frame: {error}") from None
            del buffer[:end]
            yield from envelopes
