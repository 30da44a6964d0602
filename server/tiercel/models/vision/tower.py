"""What the families' vision towers share. Each family is a struct of the fields of config.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercel.errors import StartError
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import ModelConfig, PositiveFloat, PositiveInt, RopeConfig
from tiercel.models.row_sources import FloatArray, to_float32
from tiercel.ops import RowSource

ROW_AXIS, COLUMN_AXIS = 1, 2  # in RopeConfig.axes


class TextConfig(msgspec.Struct):
    hidden_size: PositiveInt


class AxialRopeParameters(msgspec.Struct):
    rope_theta: PositiveFloat | None = None


class VisionTower(msgspec.Struct):
    """A vision transformer and its projector."""

    tensor_prefix: ClassVar[str]  # of the transformer's tensors in the checkpoint
    # If so, a tile's patches are already ordered by token. Otherwise they are in raster order.
    has_grouped_patches: ClassVar[bool] = False

    def build_config(self) -> ModelConfig:
        """Return the encoder's config, without formats. Raises StartError if it is unsupported."""
        raise NotImplementedError

    def restore_mmproj_tensors(self, checkpoint: Checkpoint) -> None:
        """Reverse what llama.cpp's converter does to the tensors, apart from renaming them."""

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        """Give `checkpoint` the tensors that build_config() names, in the engine's shapes."""
        raise NotImplementedError

    def compute_position_embeddings(self, table: FloatArray, rows: int, columns: int) -> FloatArray:
        """Return [rows, columns, hidden_size]. Raises ValueError for an unsupported grid."""
        raise NotImplementedError

    def scale_patches(self, patches: FloatArray) -> FloatArray:
        """Return the input of the patch projection."""
        return patches


@dataclass(frozen=True)
class _ConvertedTensor:
    source: RowSource
    dtype: str = "F32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def __getitem__(self, rows: slice) -> FloatArray:
        return to_float32(self.source[rows])


def set_tensor(checkpoint: Checkpoint, name: str, values: RowSource) -> None:
    checkpoint.tensors[name] = _ConvertedTensor(values)


def read_tensor(checkpoint: Checkpoint, name: str, *shape: int) -> FloatArray:
    return to_float32(checkpoint.get_tensor(name, *shape)[:])


def flatten_convolution(checkpoint: Checkpoint, name: str, *shape: int) -> None:
    """Replace the weight of a convolution over disjoint patches with the equivalent matrix."""
    set_tensor(checkpoint, name, read_tensor(checkpoint, name, *shape).reshape(shape[0], -1))


def build_axial_rope(head_size: int, theta: float, axes: Sequence[int]) -> RopeConfig:
    """Rotate the first half of a head's pairs by `axes[0]`, and the second half by `axes[1]`."""
    if head_size % 4:
        raise StartError(f"the vision encoder's head size ({head_size}) must be a multiple of 4")
    pair_count = head_size // 4
    frequencies = tuple(theta ** -(index / pair_count) for index in range(pair_count))
    return RopeConfig(2 * frequencies, 1, tuple(axis for axis in axes for _ in frequencies))


def list_patches_by_token(rows: int, columns: int, merge_size: int) -> NDArray[np.intp]:
    """Return the raster index of each patch, in an order that makes a token's patches adjacent."""
    if rows % merge_size or columns % merge_size:
        raise ValueError(f"a tile of {rows}x{columns} patches is not divisible by {merge_size}")
    indices = np.arange(rows * columns).reshape(-1, merge_size, columns // merge_size, merge_size)
    return indices.swapaxes(1, 2).ravel()
