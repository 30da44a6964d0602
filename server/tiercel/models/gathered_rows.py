"""Reorders the rows of a matrix as they are read."""

import numpy as np
from numpy.typing import NDArray

from tiercel.ops import RowSource


class GatheredRows:
    """The rows of a source at `indices`. Each run of consecutive indices is one read."""

    def __init__(self, source: RowSource, indices: NDArray[np.intp]) -> None:
        self._source, self._indices = source, indices
        self.shape = (len(indices), *source.shape[1:])

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        indices = self._indices[rows]
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        chunks = [self._source[int(run[0]) : int(run[-1]) + 1] for run in runs]
        return np.concatenate(chunks, dtype=np.float32)
