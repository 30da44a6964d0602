"""The location of each tensor in a safetensors file.

The safetensors library validates the file, but it cannot return FP8 tensors as NumPy arrays, and it
parses the whole header each time the file is opened.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tiercel.errors import StartError

FLOAT_DTYPES = ("F32", "F16", "BF16")
HEADER_LENGTH_BYTES = 8
_NUMPY_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I64": "int64",
    "I32": "int32",
    "I8": "int8",
    "U8": "uint8",
}
READABLE_DTYPES = _NUMPY_DTYPES.keys()


@dataclass(frozen=True)
class SafetensorsTensor:
    path: Path
    offset: int  # in bytes, from the start of the file
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: slice | tuple[slice, ...]) -> NDArray[Any]:
        # The result is a copy, so the pages are unmapped on return. This bounds resident memory.
        try:
            mapping = np.memmap(self.path, self._get_numpy_dtype(), "r", self.offset, self.shape)
        except (ValueError, OSError) as error:
            raise StartError(f"{self.path} is damaged or incomplete: {error}") from None
        return np.array(np.atleast_1d(mapping)[index])  # A scalar is read as one row.

    def select_subtensor(self, index: int) -> "SafetensorsTensor":
        """Return element `index` of the first dimension, without reading it."""
        stride = math.prod(self.shape[1:]) * self._get_numpy_dtype().itemsize
        return replace(self, offset=self.offset + index * stride, shape=self.shape[1:])

    def _get_numpy_dtype(self) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401  (adds dtypes to NumPy; too slow for a top-level import)

        return np.dtype(_NUMPY_DTYPES[self.dtype])


class HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def parse_header(data: bytes) -> dict[str, HeaderEntry]:
    """Return the entry of each tensor. Raises ValueError."""
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    fields.pop("__metadata__", None)
    return {name: msgspec.json.decode(field, type=HeaderEntry) for name, field in fields.items()}


def read_header_json(path: Path) -> bytes:
    """Return the file's unparsed header. Raises StartError if the file is not valid."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            return file.read(int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little"))
    except (SafetensorError, OSError, ValueError) as error:
        raise StartError(f"{path} is damaged or incomplete: {error}") from None


def read_safetensors_index(path: Path) -> dict[str, SafetensorsTensor]:
    """Return the file's tensors by name. Raises StartError if the file is not valid."""
    header = read_header_json(path)
    entries, data_offset = parse_header(header), HEADER_LENGTH_BYTES + len(header)
    return {
        name: SafetensorsTensor(path, data_offset + entry.data_offsets[0], entry.shape, entry.dtype)
        for name, entry in entries.items()
    }
