"""Readers that decode a range of a matrix's rows from its stored codes."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tiercel.models.safetensors_index import SafetensorsTensor

# Its argument has an explicit start and stop, both within the matrix.
RowReader = Callable[[slice], NDArray[Any]]

E4M3_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
# The two float32 values of each byte, as one element, so that one lookup decodes both.
_E2M1_PAIRS = (
    _E2M1_VALUES.take([[byte & 15, byte >> 4] for byte in range(256)]).view(np.uint64).ravel()
)


def transpose_tensor(tensor: SafetensorsTensor) -> RowReader:
    return lambda rows: np.ascontiguousarray(tensor[:, rows].T)


def look_up_codes(read_codes: RowReader, values: NDArray[Any]) -> RowReader:
    """Return a reader that replaces each one-byte code with its element of `values`."""
    return lambda rows: values.take(read_codes(rows).view(np.uint8))


def unpack_columns(read_words: RowReader, bits: int, column_count: int) -> RowReader:
    """Return a reader for words that each hold consecutive columns, from the lowest bits up."""

    def read_rows(rows: slice) -> NDArray[np.uint8]:
        packed = read_words(rows).view(np.uint8)
        fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        codes = np.stack(fields, axis=-1).reshape(len(packed), packed.shape[1] * len(fields))
        return codes[:, :column_count]

    return read_rows


def decode_fp4_pairs(read_bytes: RowReader) -> RowReader:
    """Return a reader for bytes that each hold two E2M1 codes, with the first in the low bits."""
    return lambda rows: _E2M1_PAIRS.take(read_bytes(rows)).view(np.float32)


def unpack_rows(read_words: RowReader, bits: int, field_order: Sequence[int] = ()) -> RowReader:
    """Return a reader for 32-bit words that each hold consecutive rows of one column.

    A word's row i is in its bit field `field_order[i]`, or by default in field i.
    """
    field_count = 32 // bits
    shifts = bits * np.array(field_order or range(field_count), np.int32)[:, None]

    def read_rows(rows: slice) -> NDArray[np.uint8]:
        words = read_words(slice(rows.start // field_count, -(-rows.stop // field_count)))
        fields = (words[:, None] >> shifts).astype(np.uint8) & 2**bits - 1
        codes: NDArray[np.uint8] = fields.reshape(-1, words.shape[1])
        return codes[rows.start % field_count :][: rows.stop - rows.start]

    return read_rows
