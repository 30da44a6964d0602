"""The location of each tensor in a GGUF file, keyed by its name in transformers."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import astuple, replace

from tiercel.errors import StartError
from tiercel.models.checkpoint_tensor import WeightGrid

if TYPE_CHECKING:
    from numpy.typing import NDArray

INDEX_FILE_NAME = "gguf-index.json"
_FP4_TYPES = (39, 40)  # MXFP4 and NVFP4. Importing gguf for their names would slow every start.


class HeadTiling(msgspec.Struct, frozen=True):
    """Along `axis`, from `start` on, a DeltaNet's value heads cycle through its key heads."""

    axis: int
    start: int
    key_heads: int
    head_size: int


class GgufTensor(msgspec.Struct, frozen=True):
    """Caches outlive a release, so the JSON field names must not change."""

    path: str
    offset: int
    size: int  # in bytes
    ggml_type: int = msgspec.field(name="kind")
    shape: tuple[int, ...]
    # If not 0, the rows are heads of this size whose RoPE pairs are adjacent. Reading moves each
    # pair's elements to the two halves of the head, as in transformers.
    interleaved_head_size: int = msgspec.field(default=0, name="paired_head")
    scale: float = 1  # multiplies the dequantized values
    head_tiling: HeadTiling | None = None  # Reading makes each key head's value heads adjacent.
    is_negated_exp: bool = False  # If so, the file stores -exp(x) for each value x.

    @property
    def dtype(self) -> str:
        return "F32"

    @property
    def grid_format(self) -> str | None:
        """The 4-bit format that keeps the file's groups, so that weights are not rounded twice."""
        if self.ggml_type in _FP4_TYPES:
            return "fp4"
        return "q4_unrotated" if 8 * self.size <= 5 * math.prod(self.shape) else None

    def find_grid(self) -> WeightGrid | None:
        return WeightGrid(self.grid_format) if self.grid_format else None

    def __getitem__(self, rows: slice) -> "NDArray[Any]":
        if self.is_negated_exp or self.head_tiling:
            return self._read_delta_net_rows(rows)
        start, stop, _ = rows.indices(self.shape[0])
        if not (head_size := self.interleaved_head_size):
            return self._read_rows(start, stop)
        first = start - start % head_size
        values = self._read_rows(first, stop + -stop % head_size)
        heads = values.reshape(-1, head_size // 2, 2, *self.shape[1:])
        return heads.swapaxes(1, 2).reshape(-1, *self.shape[1:])[start - first : stop - first]

    def _read_delta_net_rows(self, rows: slice) -> "NDArray[Any]":
        import numpy as np

        from tiercel.models.gathered_rows import GatheredRows

        if self.is_negated_exp:
            with np.errstate(divide="ignore"):  # -inf is valid: that head does not decay.
                return np.asarray(np.log(-replace(self, is_negated_exp=False)[rows]))
        assert self.head_tiling
        axis, start, key_heads, head_size = astuple(self.head_tiling)
        indices = np.arange(self.shape[axis])
        indices[start:] = indices[start:].reshape(-1, key_heads, head_size).swapaxes(0, 1).flatten()
        stored = replace(self, head_tiling=None)
        return stored[rows].take(indices, axis) if axis else GatheredRows(stored, indices)[rows]

    def _read_rows(self, start: int, stop: int) -> "NDArray[Any]":
        import numpy as np
        from gguf import GGMLQuantizationType, dequantize

        row_bytes = self.size // self.shape[0]
        data = np.fromfile(
            self.path, np.uint8, (stop - start) * row_bytes, offset=self.offset + start * row_bytes
        )
        if len(data) != (stop - start) * row_bytes:
            raise StartError(f"{self.path} is damaged or incomplete")
        ggml_type = GGMLQuantizationType(self.ggml_type)
        try:
            values = dequantize(data.reshape(-1, row_bytes), ggml_type).reshape(-1, *self.shape[1:])
        except NotImplementedError:
            raise StartError(f"tensors of type {ggml_type.name} are not supported") from None
        return values if self.scale == 1 else values * np.float32(self.scale)


class GgufIndex(msgspec.Struct):
    files: list[str]
    tensors: dict[str, GgufTensor]


def read_gguf_index(directory: Path) -> GgufIndex | None:
    path = directory / INDEX_FILE_NAME
    return msgspec.json.decode(path.read_bytes(), type=GgufIndex) if path.is_file() else None
