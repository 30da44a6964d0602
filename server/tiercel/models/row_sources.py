"""Matrices that are read a range of rows at a time, so that none is held whole in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.models.gathered_rows import GatheredRows
from tiercel.models.tensor_table import TensorSpec
from tiercel.ops import TILE, RowSource

FloatArray = NDArray[np.float32]


def to_float32(values: Any) -> FloatArray:
    return np.asarray(values, np.float32)


class StackedRows:
    """The rows of several sources, one after another."""

    def __init__(self, parts: Sequence[RowSource]) -> None:
        self._parts = parts
        self.shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])

    def __getitem__(self, rows: slice) -> FloatArray:
        start, stop, _ = rows.indices(self.shape[0])
        chunks = [np.zeros((0, *self.shape[1:]), np.float32)]
        for part in self._parts:
            if max(start, 0) < min(stop, part.shape[0]):
                chunks.append(to_float32(part[max(start, 0) : min(stop, part.shape[0])]))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return chunks[1] if len(chunks) == 2 else np.concatenate(chunks)


class ShiftedRows:
    """The rows of a source, each plus the vector `shift`."""

    def __init__(self, source: RowSource, shift: FloatArray) -> None:
        self._source, self._shift, self.shape = source, shift, source.shape

    def __getitem__(self, rows: slice) -> FloatArray:
        return to_float32(self._source[rows]) + self._shift


class PermutedColumns:
    """The rows of a source, with column `order[k]` at index k."""

    def __init__(self, source: RowSource, order: NDArray[np.int32]) -> None:
        self._source, self._order, self.shape = source, order, source.shape

    def __getitem__(self, rows: slice) -> FloatArray:
        return to_float32(self._source[rows]).take(self._order, axis=1)


class InterleavedRows:
    """Half a tile of gate rows, then the matching up rows, and so on. Read whole tiles only."""

    def __init__(self, gate_then_up: StackedRows, rows: int) -> None:
        self._source, self.shape = gate_then_up, (rows, *gate_then_up.shape[1:])

    def __getitem__(self, rows: slice) -> FloatArray:
        start, stop, _ = rows.indices(self.shape[0])
        gate_rows, row_shape = self._source.shape[0] // 2, self.shape[1:]
        first, last = min(start // 2, gate_rows), min(stop // 2, gate_rows)
        halves = np.zeros((2, (stop - start) // 2, *row_shape), np.float32)
        for half in range(2):
            offset = half * gate_rows
            halves[half, : last - first] = self._source[offset + first : offset + last]
        return halves.reshape(2, -1, TILE // 2, *row_shape).swapaxes(0, 1).reshape(-1, *row_shape)


def fuse_rows(matrix: TensorSpec, parts: Sequence[RowSource]) -> StackedRows | InterleavedRows:
    """Return the rows of `parts` in the order of the fused matrix."""
    if pattern := matrix.interleaved_rows:
        kinds = np.resize(np.repeat(np.arange(len(pattern)), pattern), parts[0].shape[0])
        parts = [GatheredRows(parts[0], np.argsort(kinds, kind="stable")), *parts[1:]]
    stacked = StackedRows(parts)
    return InterleavedRows(stacked, matrix.rows) if matrix.is_gated else stacked
