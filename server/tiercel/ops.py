"""The engine's matmul, KV cache and sampling on NumPy arrays. See docs/numpy-api.md."""

from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tiercel import _engine
from tiercel._engine import TILE, KVCache, Processor, Sample, Sampling, sample, supported_isas

__all__ = [
    "TILE",
    "KVCache",
    "Matrix",
    "Processor",
    "Sample",
    "Sampling",
    "sample",
    "supported_isas",
]

_MAX_CHUNK_ELEMENTS = 2**22  # converted to float32 at a time


class RowSource(Protocol):
    """A matrix that can be read in row slices, such as an array or a tensor on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, rows: slice, /) -> ArrayLike: ...


def get_row_chunks(matrix: RowSource) -> list[slice]:
    """Return row slices of whole tiles that are each small enough to convert to float32."""
    rows, columns = matrix.shape
    chunk_rows = max(1, _MAX_CHUNK_ELEMENTS // (columns * TILE)) * TILE
    return [slice(first, min(first + chunk_rows, rows)) for first in range(0, rows, chunk_rows)]


class Matrix:
    """Weights [rows, columns], packed as `q8`, `q4` or `bf16`. A call returns x @ weights.T.

    `balance` [columns] divides the weights and multiplies the inputs. That leaves the product
    unchanged, and moves rounding error from the operand that has outliers to the other.
    """

    def __init__(
        self,
        cpu: Processor | _engine.Gpu,
        weights: RowSource,
        balance: ArrayLike | None = None,
        format: str = "q8",
    ) -> None:
        if len(weights.shape) != 2:
            raise ValueError(f"weights must be [rows, columns], got {list(weights.shape)}")
        self.cpu, self.format = cpu, format
        self.rows, self.columns = weights.shape
        self.packed = np.empty(_engine.get_packed_size(self.rows, self.columns, format), np.uint8)
        if balance is None:
            balance = np.ones(self.columns, np.float32)
        for chunk in get_row_chunks(weights):
            _engine.pack_rows(cpu.cpu, weights[chunk], balance, chunk.start, self.packed, format)

    def __call__(self, x: ArrayLike) -> NDArray[np.float32]:
        """Map [tokens, columns] to [tokens, rows]. No token's result depends on the others."""
        return self._matmul(x)

    @cached_property
    def _matmul(self) -> _engine.Matmul:
        return _engine.Matmul(self.cpu, self.packed, self.rows, self.columns, self.format)
