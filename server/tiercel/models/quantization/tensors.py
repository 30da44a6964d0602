"""Quantized weights as float32 tensors that are dequantized a range of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.errors import StartError
from tiercel.models.checkpoint_tensor import WeightGrid
from tiercel.models.quantization.codes import RowReader
from tiercel.models.quantization.scheme import Q4_GROUP_SIZE, WeightScheme
from tiercel.models.safetensors_index import SafetensorsTensor
from tiercel.ops import get_row_chunks


@dataclass(frozen=True)
class QuantizedMatrix:
    shape: tuple[int, int]
    scheme: WeightScheme
    read_codes: RowReader
    read_scales: RowReader  # one element for each block
    read_zero_points: RowReader | None = None  # one element for each block
    group_indices: SafetensorsTensor | None = None  # each column's block, with act-order
    code_offset: int = 0  # is subtracted from each code, in addition to the zero point

    dtype = "F32"

    def find_grid(self) -> WeightGrid | None:
        if not (format_name := self.scheme.grid_format):
            return None
        if not self.group_indices:
            return WeightGrid(format_name)
        indices = self.group_indices[:]
        order = np.argsort(indices, kind="stable")
        block_starts = np.flatnonzero(np.diff(indices[order])) + 1
        if (block_starts % Q4_GROUP_SIZE).any():
            return None
        return WeightGrid(format_name, order.astype(np.int32).tobytes())

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.zeros((0, self.shape[1]), np.float32)
        values = self.read_codes(slice(start, stop)).astype(np.float32, copy=False)
        if self.code_offset:
            values -= self.code_offset
        # Packing reports a weight that is not finite, and names its tensor.
        with np.errstate(over="ignore", invalid="ignore"):
            if self.read_zero_points:
                values -= self._expand_blocks(self.read_zero_points, start, stop)
            values *= self._expand_blocks(self.read_scales, start, stop)
        return values

    def _expand_blocks(self, read_blocks: RowReader, start: int, stop: int) -> NDArray[Any]:
        """Return each weight's block parameter, in a shape that broadcasts to the rows."""
        block_rows, block_columns = self.scheme.block_shape
        row_blocks = np.arange(start, stop) // (block_rows or self.shape[0])
        blocks = read_blocks(slice(int(row_blocks[0]), int(row_blocks[-1]) + 1))
        parameters: NDArray[np.float32] = blocks.astype(np.float32)[row_blocks - row_blocks[0]]
        if parameters.shape[1] == 1:
            return parameters
        if self.group_indices:
            return parameters[:, self.group_indices[:]]
        return parameters.repeat(block_columns, axis=1)[:, : self.shape[1]]


@dataclass(frozen=True)
class InvalidWeight:
    """A weight whose parts do not match its scheme. It raises StartError only if it is used."""

    shape: tuple[int, ...]  # Only the number of experts is known.
    message: str

    @property
    def dtype(self) -> str:
        raise StartError(self.message)

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        raise StartError(self.message)


class QuantizedExperts:
    """The matrices of all experts as one tensor, whose first dimension is the expert."""

    dtype = "F32"

    def __init__(self, matrices: Sequence[QuantizedMatrix], is_transposed: bool) -> None:
        """If `is_transposed`, the tensor's shape is [experts, columns, rows]."""
        self._matrices, self._is_transposed = matrices, is_transposed
        self.shape = (len(matrices), *matrices[0].shape[:: -1 if is_transposed else 1])

    def find_expert_grid(self, index: int, is_transposed: bool) -> WeightGrid | None:
        """`is_transposed` is the reader's orientation. In the other one, groups span its rows."""
        return self._matrices[index].find_grid() if is_transposed == self._is_transposed else None

    def __getitem__(self, experts: slice) -> NDArray[np.float32]:
        matrices = self._matrices[experts]
        values = np.empty((len(matrices), *self._matrices[0].shape), np.float32)
        for index, matrix in enumerate(matrices):
            for rows in get_row_chunks(matrix):
                values[index, rows] = matrix[rows]
        return values.swapaxes(1, 2) if self._is_transposed else values
