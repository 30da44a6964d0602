"""Every tensor of a model, with its shape and its sources in the checkpoint.

The table is defined once, by for_each_tensor() in csrc/model/weights.cpp, where it also drives
binding and upload. This module adds the checkpoint's names, for loading, packing, LoRA and the
memory plan.
"""

from typing import NamedTuple

from tiercel import _engine
from tiercel._engine import TensorKind
from tiercel.errors import StartError
from tiercel.models.config import ModelConfig

MTP_LAYER_PREFIX = "mtp.layers.0."  # of an MTP head's layer, in a checkpoint


class TensorSource(NamedTuple):
    name: str  # in the checkpoint, without `.weight` or `.bias`
    rows: int


class TensorSpec(NamedTuple):
    """The fields of TensorInfo in csrc/model/weights.h, and its names in the checkpoint."""

    name: str
    role: str
    layer_index: int | None
    expert_index: int | None
    kind: TensorKind
    rows: int
    columns: int
    has_bias: bool
    is_gated: bool
    input_name: str
    part_rows: list[int]
    source_templates: tuple[str, ...]  # see CheckpointLayout, also for the next field
    interleaved_rows: tuple[int, ...]

    @property
    def sources(self) -> list[TensorSource]:
        """They are resolved on demand: a cached model needs few, and may have 100,000 experts."""
        templates, layer = self.source_templates, self.layer_index or 0
        part_rows = self.part_rows if len(templates) > 1 else [sum(self.part_rows)]
        indices = {"layer": layer, "previous_layer": layer - 1, "expert": self.expert_index}
        return [
            TensorSource(template.format_map(indices), rows)
            for template, rows in zip(templates, part_rows, strict=True)
        ]


def list_tensors(config: ModelConfig) -> list[TensorSpec]:
    """Return the tensors, each after its input. Raises StartError if `config` is invalid."""
    return [_build_spec(config, info) for info in _list_infos(config)]


def list_layer_matrices(config: ModelConfig) -> list[TensorSpec]:
    return [_build_spec(config, info) for info in _list_infos(config) if is_layer_matrix(info)]


def is_layer_matrix(info: _engine.TensorInfo) -> bool:
    """Return whether a LoRA adapter may change the tensor: not lm_head, a router or an expert."""
    return (
        info.expert_index is None
        and info.kind is TensorKind.MATRIX
        and info.role not in ("lm_head", "router")
    )


def _list_infos(config: ModelConfig) -> list[_engine.TensorInfo]:
    try:
        return _engine.list_tensors(config)
    except ValueError as error:
        raise StartError(str(error)) from None


def _build_spec(config: ModelConfig, info: _engine.TensorInfo) -> TensorSpec:
    layout, name, role, layer_index = config.checkpoint, info.name, info.role, info.layer_index
    templates = layout.tensor_names.get(name) or layout.tensor_names[role]
    if layer_index == config.own_layer_count:
        templates = tuple(text.replace("layers.{layer}.", MTP_LAYER_PREFIX) for text in templates)
    return TensorSpec(
        name,
        role,
        layer_index,
        info.expert_index,
        info.kind,
        info.rows,
        info.columns,
        info.has_bias,
        info.is_gated,
        info.input_name,
        info.part_rows,
        templates,
        layout.interleaved_rows.get(role, ()),
    )
