"""RPC messages for stored files. Each call accesses only the files of the caller's key.

Files are transferred in chunks, so that no frame or transaction is large.
"""

from typing import Literal

from tiercel.rpc.common import Message

CHUNK_BYTES = 2**18
FilePart = Literal["content", "text"]  # the uploaded bytes, or the extracted text as UTF-8


class FileInfo(Message):
    id: str
    filename: str
    purpose: str
    size: int
    text_size: int
    created: int
    expires: int | None


class BeginFile(Message):
    """Reply: FileInfo."""

    filename: str
    purpose: str
    size: int
    text_size: int


class WriteChunk(Message):
    id: str
    part: FilePart
    position: int
    data: bytes


class FinishFile(Message):
    """Reply: FileInfo."""

    id: str
    lifetime_seconds: int | None


class AbortFile(Message):
    id: str


class ReadChunk(Message):
    id: str
    part: FilePart
    position: int


class FileData(Message):
    info: FileInfo
    data: bytes  # empty at the end of the file


class ListFiles(Message):
    purpose: str | None
    after: str | None  # the last file id of the previous page
    limit: int
    ascending: bool  # sort order by upload time


class FileList(Message):
    files: list[FileInfo]
    has_more: bool


class DeleteFile(Message):
    """Reply: the FileInfo of the deleted file."""

    id: str


FileCall = BeginFile | WriteChunk | FinishFile | AbortFile | ReadChunk | ListFiles | DeleteFile
