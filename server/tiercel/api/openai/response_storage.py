"""Transfers stored responses to and from the coordinator in chunks."""

import logging
from collections.abc import Iterator

import msgspec

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request
from tiercel.api.openai.items import Item
from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError
from tiercel.rpc.common import Ack
from tiercel.rpc.files import CHUNK_BYTES
from tiercel.rpc.generation import ChatMessage
from tiercel.rpc.responses import (
    ReadResponse,
    ResponseChunk,
    ResponseData,
    ResponsePart,
    WriteResponse,
)

_log = logging.getLogger(__name__)


class StoredItem(msgspec.Struct, omit_defaults=True):
    """This is stored as JSON, so existing fields keep their names and meanings."""

    item: Item
    # Set if the item has files or images, so that a later turn need not read them again.
    message: ChatMessage | None = None


def store_response(request: Request, response: Json, input_items: list[StoredItem]) -> bool:
    """Return whether the response was stored. A failure must not fail the request."""
    output_items = list(map(StoredItem, msgspec.convert(response["output"], list[Item])))
    parts: dict[ResponsePart, bytes] = {
        "response": msgspec.json.encode(response),
        "input": msgspec.json.encode(input_items),
        "output": msgspec.json.encode(output_items),
    }
    try:
        for call in _split_into_calls(response["id"], parts):
            call_coordinator(request, call, Ack)
    except ApiError as error:
        _log.warning("Response %s was not stored: %s", response["id"], error.message)
        return False
    return True


def _split_into_calls(
    response_id: str, parts: dict[ResponsePart, bytes]
) -> Iterator[WriteResponse]:
    """Yield calls of about CHUNK_BYTES each, so that most responses need only one."""
    total_size, size = sum(map(len, parts.values())), 0
    call = WriteResponse(response_id, total_size, 0, [])
    for part, data in parts.items():
        for position in range(0, len(data), CHUNK_BYTES):
            call.chunks.append(
                ResponseChunk(part, position, data[position : position + CHUNK_BYTES])
            )
            size += len(call.chunks[-1].data)
            if size - call.written_size >= CHUNK_BYTES or size == total_size:
                yield call
                call = WriteResponse(response_id, total_size, size, [])


def read_part(request: Request, response_id: str, part: ResponsePart) -> bytearray:
    """Return the part, which counts against the request's memory limit. Raise ApiError."""
    data = bytearray()
    while True:
        call = ReadResponse(response_id, part, len(data))
        chunk = call_coordinator(request, call, ResponseData).data
        request.memory_limiter.reserve_bytes(len(chunk))
        data += chunk
        if len(chunk) < CHUNK_BYTES:
            return data


def read_items(request: Request, response_id: str, part: ResponsePart) -> list[StoredItem]:
    return msgspec.json.decode(read_part(request, response_id, part), type=list[StoredItem])
