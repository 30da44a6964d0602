"""The interface of a tensor in a checkpoint, whatever its storage."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def __getitem__(self, rows: slice, /) -> "NDArray[Any]": ...


class WeightGrid(NamedTuple):
    """How to pack a quantized matrix in 4 bits, without rounding its weights to a new grid."""

    format: str
    # The int32 indices of the columns, in an order that makes each group adjacent. It is empty if
    # the groups already are. As bytes, it can be compared and hashed.
    column_order: bytes = b""
