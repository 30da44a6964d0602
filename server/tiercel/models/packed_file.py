"""The file of packed weights: aligned tensors, a JSON manifest, its length, and a CRC-32."""

import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tiercel.models.config import ModelConfig
from tiercel.models.files import get_file_identity
from tiercel.models.load_context import get_load_context

_ALIGNMENT = 64
_UINT32 = struct.Struct("<I")
_MADV_POPULATE_READ = 22  # Linux 5.14
# madvise() holds the GIL while it reads from disk, which stops the node's event loop.
_PREFAULT_BYTES = 16 * 2**20
# The page cache keeps an aligned write of this size in one huge page, which a mapping then uses.
_HUGE_PAGE_BYTES = 2 * 2**20


class Manifest(msgspec.Struct):
    source: str
    config: ModelConfig
    byte_ranges: dict[str, tuple[int, int]] = {}  # of each tensor: begin and end


@dataclass(frozen=True)
class MappedFile:
    path: Path
    status: os.stat_result  # at the time of mapping

    def is_modified(self) -> bool:
        """Return whether the file was written in place, which changes the mapped pages.

        Deleting or replacing the file does not change them.
        """
        with suppress(OSError):
            current = self.path.stat()
            same_file = os.path.samestat(current, self.status)
            return same_file and current.st_mtime_ns != self.status.st_mtime_ns
        return False


@dataclass(frozen=True)
class PackedModel:
    key: str  # a hash of the checkpoint's content and the packed format
    config: ModelConfig
    tensors: dict[str, memoryview]  # views of the mapped file
    file: MappedFile


def get_stamp_path(path: Path) -> Path:
    """Return the path that records the file's identity when its CRC was last verified.

    Each load rewrites it, so its modification time is the time of last use.
    """
    return path.with_suffix(".checked")


def write_packed_file(
    path: Path, chunks: Iterable[tuple[str, memoryview]], get_manifest: Callable[[], Manifest]
) -> None:
    """Write `path` atomically. The caller must exclude other writers.

    Consecutive chunks with the same name form one tensor. `get_manifest` is called after the last.
    """
    partial_path, checksum = path.with_suffix(".partial"), 0
    byte_ranges: dict[str, tuple[int, int]] = {}
    try:
        with partial_path.open("wb", buffering=_HUGE_PAGE_BYTES) as file:

            def append_bytes(data: bytes | memoryview) -> None:
                nonlocal checksum
                checksum = zlib.crc32(data, checksum)
                while data:
                    size = _HUGE_PAGE_BYTES - file.tell() % _HUGE_PAGE_BYTES
                    file.write(data[:size])
                    data = data[size:]

            for name, values in chunks:
                if name not in byte_ranges:
                    append_bytes(bytes(-file.tell() % _ALIGNMENT))
                begin = byte_ranges[name][0] if name in byte_ranges else file.tell()
                append_bytes(values)
                byte_ranges[name] = (begin, file.tell())
            manifest = msgspec.structs.replace(get_manifest(), byte_ranges=byte_ranges)
            encoded = msgspec.json.encode(manifest)
            append_bytes(encoded + _UINT32.pack(len(encoded)))
            file.write(_UINT32.pack(checksum))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
        get_stamp_path(path).write_text(get_file_identity(path))
    finally:
        partial_path.unlink(missing_ok=True)


def read_manifest(path: Path) -> tuple[mmap.mmap, Manifest] | None:
    """Map the file and decode its manifest, without verifying the CRC."""
    try:
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        [length] = _UINT32.unpack(mapping[-8:-4])
        return mapping, msgspec.json.decode(mapping[-8 - length : -8], type=Manifest)
    except (FileNotFoundError, ValueError, RecursionError, struct.error):
        return None


def read_packed_file(path: Path) -> PackedModel | None:
    """Map the file, or return None if it is missing or corrupt."""
    if not (mapped := read_manifest(path)):
        return None
    (mapping, manifest), stamp_path = mapped, get_stamp_path(path)
    data = memoryview(mapping)
    # Reading gigabytes would slow every start, so the CRC is verified only after a change.
    is_verified = (
        stamp_path.exists() and stamp_path.read_bytes() == get_file_identity(path).encode()
    )
    if not is_verified and _UINT32.pack(zlib.crc32(data[:-4])) != mapping[-4:]:
        return None
    with suppress(OSError):  # The cache may be read-only.
        stamp_path.write_text(get_file_identity(path))
    # Prefault everything before the tables of tokens, which are last. Both hints are optional.
    tables = (manifest.byte_ranges.get(name) for name in ("per_layer_embeddings", "embed_tokens"))
    prefault_size = min((begin for begin, _ in filter(None, tables)), default=len(mapping))
    with suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, prefault_size)
    context = get_load_context()
    with suppress(OSError):
        for begin in range(0, prefault_size, _PREFAULT_BYTES):
            context.progress = "reading", begin / prefault_size
            mapping.madvise(_MADV_POPULATE_READ, begin, min(_PREFAULT_BYTES, prefault_size - begin))
    context.progress = "starting", None
    tensors = {name: data[begin:end] for name, (begin, end) in manifest.byte_ranges.items()}
    return PackedModel(path.stem, manifest.config, tensors, MappedFile(path, path.stat()))
