"""Transfers files to and from the coordinator in chunks."""

import io
from collections.abc import Iterator
from typing import IO

from tiercel.api.coordinator_client import call_coordinator, notify_coordinator
from tiercel.api.http.request import Request
from tiercel.api.http.upload import Upload
from tiercel.rpc import files
from tiercel.rpc.common import Ack


def store_file(
    request: Request, file: Upload, purpose: str, text: bytes, ttl_seconds: int | None
) -> files.FileInfo:
    begin_call = files.BeginFile(file.name, purpose, file.size, len(text))
    file_id = call_coordinator(request, begin_call, files.FileInfo).id
    file.content.seek(0)
    parts: dict[files.FilePart, IO[bytes]] = {"content": file.content, "text": io.BytesIO(text)}
    try:
        for part, stream in parts.items():
            while chunk := stream.read(files.CHUNK_BYTES):
                offset = stream.tell() - len(chunk)
                call_coordinator(request, files.WriteChunk(file_id, part, offset, chunk), Ack)
        return call_coordinator(request, files.FinishFile(file_id, ttl_seconds), files.FileInfo)
    except BaseException:
        notify_coordinator(request, files.AbortFile(file_id))
        raise


def read_file(
    request: Request, file_id: str, part: files.FilePart
) -> tuple[files.FileInfo, Iterator[bytes]]:
    """Return the file's metadata and its chunks. Raise ApiError now if it does not exist."""
    first_chunk = call_coordinator(request, files.ReadChunk(file_id, part, 0), files.FileData)

    def iter_chunks() -> Iterator[bytes]:
        data, offset = first_chunk.data, 0
        while data:
            yield data
            offset += len(data)
            data = call_coordinator(
                request, files.ReadChunk(file_id, part, offset), files.FileData
            ).data

    return first_chunk.info, iter_chunks()
