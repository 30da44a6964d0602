"""Parses the header of a GGUF file, which may be local or on the Hub.

`gguf.GGUFReader` needs the whole file. It also creates several NumPy arrays for each token, which
takes 20 s for Gemma 4's vocabulary.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import gguf
import numpy as np

from tiercel.errors import StartError, quote_text
from tiercel.models.gguf_index import GgufTensor

_RANGE_BYTES = 2**22
_MAX_HEADER_BYTES = 2**27  # A header with a vocabulary of 262,144 tokens has about 16 MiB.
_SUPPORTED_VERSIONS = (2, 3)


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    data: bytearray  # the start of the file, up to at least the end of the header


def read_header(path: str, file_size: int, read_range: Callable[[int, int], bytes]) -> GgufHeader:
    """`read_range` takes a start and an end offset. A corrupt file may raise any exception."""
    reader = _ValueReader(min(file_size, _MAX_HEADER_BYTES), read_range)
    magic, version, tensor_count, field_count = reader.read_fields("IIQQ")
    if magic != gguf.GGUF_MAGIC:
        raise StartError("the file is not GGUF")
    if version not in _SUPPORTED_VERSIONS:  # A big-endian file fails this check too.
        raise StartError(f"GGUF version {version} is not supported; expected little-endian 2 or 3")
    metadata = {}
    for _ in range(field_count):
        key, [value_type] = reader.read_string(), reader.read_fields("I")
        [metadata[key]] = reader.read_values(value_type, 1)
    entries = {}
    for _ in range(tensor_count):
        name, [dimension_count] = reader.read_string(), reader.read_fields("I")
        entries[name] = reader.read_fields(f"{dimension_count}QIQ")
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    data_offset, tensors = reader.offset + -reader.offset % alignment, {}
    for name, (*dimensions, ggml_type, offset) in entries.items():
        if ggml_type not in gguf.GGML_QUANT_SIZES:
            raise StartError(f"tensor {quote_text(name)} has the unsupported type {ggml_type}")
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        start, size = data_offset + offset, math.prod(dimensions) * block_bytes // block_size
        if start + size > file_size:
            raise StartError(f"the file is damaged or incomplete: it ends in {quote_text(name)}")
        tensors[name] = GgufTensor(path, start, size, ggml_type, tuple(reversed(dimensions)))
    return GgufHeader(metadata, tensors, reader.data)


class _ValueReader:
    """Extends `data` on demand, because the format does not store the header's length."""

    def __init__(self, max_size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._max_size, self._read_range = max_size, read_range
        self.data, self.offset = bytearray(), 0

    def read_values(self, value_type: int, count: int) -> list[Any]:
        if value_type == gguf.GGUFValueType.STRING:
            return [self.read_string() for _ in range(count)]
        if value_type == gguf.GGUFValueType.ARRAY:
            return [self.read_values(*self.read_fields("IQ")) for _ in range(count)]
        dtype = np.dtype(gguf.GGUFReader.gguf_scalar_to_np[gguf.GGUFValueType(value_type)])
        return list(np.frombuffer(self._read_bytes(count * dtype.itemsize), dtype).tolist())

    def read_string(self) -> str:
        return self._read_bytes(int.from_bytes(self._read_bytes(8), "little")).decode()

    def read_fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._read_bytes(struct.calcsize(f"<{layout}")))

    def _read_bytes(self, count: int) -> bytearray:
        start, self.offset = self.offset, self.offset + count
        if self.offset > len(self.data):
            if self.offset > self._max_size:
                raise StartError(
                    f"the file is damaged or incomplete: its header exceeds {self._max_size} bytes"
                )
            end = min(self.offset + _RANGE_BYTES, self._max_size)
            self.data += self._read_range(len(self.data), end)
        return self.data[start : self.offset]
