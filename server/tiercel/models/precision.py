"""Selects the format of each matrix and embedding table for a precision, and computes sizes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tiercel import _engine
from tiercel._engine import TensorKind
from tiercel.models.config import ModelConfig
from tiercel.models.tensor_table import TensorSpec, is_layer_matrix, list_tensors

# An embedding table in the checkpoint's dtype, which packing substitutes for this placeholder.
CHECKPOINT_DTYPE = "checkpoint"
_DTYPE_BYTES = {CHECKPOINT_DTYPE: 2, "F16": 2, "BF16": 2, "F32": 4}
_GRID_FORMATS = ("q4_unrotated", "fp4")  # These keep the groups of a quantized checkpoint.
# With fewer layers, two down projections in q8 would add over 3% to the size of a q4 model.
_MIN_MIXED_LAYER_COUNT = 16
_LayerRole = tuple[int | None, str]


def assign_formats(
    config: ModelConfig, precision: str, gguf_formats: Mapping[str, str | None] | None
) -> ModelConfig:
    """Return `config` with the formats for `precision`.

    `gguf_formats` maps a GGUF file's tensors to their `grid_format`, which `auto` then follows.
    """
    specs = list_tensors(config)
    role_formats = _predict_grid_formats(config, specs)

    def select_packed_format(spec: TensorSpec) -> str:
        # Both are small. A router's errors change which experts run, and a decay's errors compound.
        if spec.role in ("router", "beta_decay_proj"):
            return "bf16"
        if spec.role == "per_layer_gate_proj":  # It is small, and no norm limits its input.
            return "bf16"
        grid_format = role_formats.get(_get_layer_role(spec))
        if gguf_formats is not None:
            grid_format = _get_common_format(
                gguf_formats.get(f"{source.name}.weight") for source in spec.sources
            )
        if grid_format and precision in ("auto", "q4"):
            return grid_format
        needs_q8 = precision == "auto" or (precision == "q4" and _is_sensitive(config, spec))
        return "q8" if needs_q8 else precision

    formats = {}
    for spec in specs:
        if spec.kind is TensorKind.MATRIX or spec.role == "per_layer_embeddings":
            formats[spec.name] = select_packed_format(spec)
        elif spec.role == "embed_tokens":
            if gguf_formats is None and (precision != "q4" or config.is_encoder):
                formats[spec.name] = CHECKPOINT_DTYPE
            elif not config.has_tied_embeddings:  # Otherwise, lookups read the packed lm_head.
                formats[spec.name] = select_packed_format(spec)
        elif spec.kind is TensorKind.EMBEDDING:
            formats[spec.name] = "F32"
    return replace(config, formats=formats, use_16bit_keys=precision == "bf16")


def _is_sensitive(config: ModelConfig, spec: TensorSpec) -> bool:
    """Return whether a matrix adds so much error for its size that q4 keeps it in q8."""
    if spec.role == "down_proj" and config.own_layer_count >= _MIN_MIXED_LAYER_COUNT:
        return spec.layer_index in (0, config.own_layer_count - 1)
    return spec.role == "lm_head"  # Its error goes directly into the logits.


def _predict_grid_formats(
    config: ModelConfig, specs: list[TensorSpec]
) -> dict[_LayerRole, str | None]:
    """Return the 4-bit format, if any, that quantization_config implies for each matrix."""
    if not (quantization := config.checkpoint.quantization):
        return {}
    # One expert represents its layer, because matching all their names would slow each start.
    matrices = {_get_layer_role(spec): spec for spec in specs if spec.kind is TensorKind.MATRIX}
    if config.has_tied_embeddings:
        matrices.pop((None, "lm_head"), None)
    formats = {}
    for role, spec in matrices.items():
        schemes = (quantization.find_scheme(source.name) for source in spec.sources)
        formats[role] = _get_common_format(
            scheme.grid_format if scheme else None for scheme in schemes
        )
    return formats


def widen_formats(
    config: ModelConfig, find_grid_format: Callable[[list[str]], str | None]
) -> ModelConfig:
    """Return `config` with q8 for each 4-bit matrix that would be rounded to a new grid.

    assign_formats() sees only quantization_config. `find_grid_format` takes the names of a matrix's
    sources, and reports on the weights themselves. A layer's experts are widened together.
    """
    specs = [s for s in list_tensors(config) if config.formats.get(s.name) in _GRID_FORMATS]
    roles = {
        _get_layer_role(spec)
        for spec in specs
        if find_grid_format([source.name for source in spec.sources]) != config.formats[spec.name]
    }
    widened_formats = {spec.name: "q8" for spec in specs if _get_layer_role(spec) in roles}
    return replace(config, formats=config.formats | widened_formats)


def _get_common_format(part_formats: Iterable[str | None]) -> str | None:
    formats = set(part_formats)
    return formats.pop() if len(formats) == 1 else None


def _get_layer_role(spec: TensorSpec) -> _LayerRole:
    return spec.layer_index, spec.role


def get_precision(config: ModelConfig) -> str:
    """Return the narrowest precision among the layers' matrices."""
    precisions = {
        "q4" if format_name in _GRID_FORMATS else format_name
        for name, format_name in config.formats.items()
        if name.startswith("layers.")
    }
    return next(precision for precision in ("q4", "q8", "bf16") if precision in precisions)


@dataclass(frozen=True)
class WeightSizes:
    matrix_bytes: int  # Every step reads the matrices.
    table_bytes: int  # A GPU holds all rows of the embedding tables; the CPU pages them in.
    expert_bytes: list[int]  # each MoE layer's routed experts, which matrix_bytes includes
    layer_shapes: set[tuple[str, int, int]]  # the role, rows and columns of the layers' matrices

    def count_resident_bytes(self, on_gpu: bool) -> int:
        return self.matrix_bytes + (self.table_bytes if on_gpu else 0)


def measure_weights(config: ModelConfig) -> WeightSizes:
    bytes_by_kind, expert_bytes, layer_shapes = Counter[TensorKind](), Counter[int | None](), set()
    for info in _engine.list_tensors(config):  # Resolving the sources would slow every start.
        if not (format_name := config.formats.get(info.name)):
            continue
        if format_name in _DTYPE_BYTES:
            size = info.rows * info.columns * _DTYPE_BYTES[format_name]
        else:
            size = _engine.get_packed_size(info.rows, info.columns, format_name)
        bytes_by_kind[info.kind] += size
        if info.expert_index is not None:
            expert_bytes[info.layer_index] += size
        if is_layer_matrix(info):
            layer_shapes.add((info.role, info.rows, info.columns))
    return WeightSizes(
        bytes_by_kind[TensorKind.MATRIX],
        bytes_by_kind[TensorKind.EMBEDDING],
        list(expert_bytes.values()),
        layer_shapes,
    )


def count_weight_bytes(config: ModelConfig) -> int:
    return measure_weights(config).matrix_bytes
