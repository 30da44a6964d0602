"""Presents the experts of every checkpoint layout as one matrix per expert and projection.

The common names are those of Qwen3's checkpoints: `mlp.gate` for the router, and
`mlp.experts.N.gate_proj`, `up_proj` and `down_proj` for expert N. Gemma 4 keeps its own names,
without `mlp.`, because its `mlp` is a dense MLP that a quantization_config may treat differently.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tiercel.models.checkpoint_tensor import Tensor, WeightGrid

# Mixtral's, Granite's, LFM2's and Gemma 4's names, replaced in this order.
_REPLACEMENTS = {
    ".block_sparse_moe.": ".mlp.",
    ".feed_forward.": ".mlp.",
    ".mlp.router.layer.": ".mlp.gate.",
    ".mlp.router.": ".mlp.gate.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    ".moe.experts.": ".experts.",
    ".router.scale": ".router.scale.weight",  # It is the weight of a norm.
}
_MOE_TENSOR = re.compile(
    r"\.(block_sparse_moe|experts|router|(mlp|feed_forward)\.(gate|input_linear|output_linear))"
    r"(\.|$)"
)
# Weights are [experts, rows, columns], and an expert's gate rows precede its up rows. gpt-oss alone
# has biases [experts, rows]. Its weights are transposed, and its gate and up rows alternate.
_STACKED_TENSOR = re.compile(
    r"(?P<weight>(?P<prefix>.*\.experts)\.(?P<projection>gate_up|down)_proj)(?P<bias>_bias)?"
)


def is_moe_tensor(name: str) -> bool:
    """Return whether a checkpoint's tensor or module belongs to a router or a routed expert."""
    return _MOE_TENSOR.search(name) is not None


class _ExpertReader:
    """Reads an expert from a stacked tensor. It caches one, which packing reads several times."""

    def __init__(self) -> None:
        self._cached: tuple[Tensor, int, NDArray[Any]] | None = None

    def read_expert(self, stacked: Tensor, index: int) -> NDArray[Any]:
        if not self._cached or self._cached[0] is not stacked or self._cached[1] != index:
            self._cached = stacked, index, stacked[index : index + 1][0]
        return self._cached[2]


@dataclass(frozen=True)
class _ExpertSlice:
    reader: _ExpertReader
    stacked: Tensor
    expert_index: int
    is_transposed: bool
    part_rows: slice  # of the expert, after any transposition
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        return self.stacked.dtype

    def find_grid(self) -> WeightGrid | None:
        find_grid = getattr(self.stacked, "find_expert_grid", None)
        return find_grid(self.expert_index, self.is_transposed) if find_grid else None

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        expert = self.reader.read_expert(self.stacked, self.expert_index)
        return (expert.swapaxes(0, -1) if self.is_transposed else expert)[self.part_rows][rows]


def split_expert_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `tensors`, with the common names and with stacked experts split. No data is read."""
    renamed = {_rename_tensor(name): tensor for name, tensor in tensors.items()}
    result, reader = dict(renamed), _ExpertReader()
    for name, tensor in renamed.items():
        match = _STACKED_TENSOR.fullmatch(name)
        if not match or len(tensor.shape) != (2 if match["bias"] else 3):
            continue
        is_gpt_oss = f"{match['weight']}_bias" in renamed
        row_count, *columns = tensor.shape[:0:-1] if is_gpt_oss else tensor.shape[1:]
        parts, suffix = match["projection"].split("_"), "bias" if match["bias"] else "weight"
        for index, part in enumerate(parts):
            first, end = (i * row_count // len(parts) for i in (index, index + 1))
            rows = slice(index, None, len(parts)) if is_gpt_oss else slice(first, end)
            shape = len(range(row_count)[rows]), *columns
            for expert in range(tensor.shape[0]):
                result[f"{match['prefix']}.{expert}.{part}_proj.{suffix}"] = _ExpertSlice(
                    reader, tensor, expert, is_gpt_oss, rows, shape
                )
    return result


def _rename_tensor(name: str) -> str:
    if is_moe_tensor(name):
        for old, new in _REPLACEMENTS.items():
            name = name.replace(old, new)
    return name
