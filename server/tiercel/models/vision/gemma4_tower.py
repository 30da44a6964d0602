"""Gemma 4's vision transformer, which takes a whole image of any shape."""

import math

import msgspec
import numpy as np

from tiercel.errors import StartError
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import (
    AttentionConfig,
    CheckpointLayout,
    DenseMlpConfig,
    LayerConfig,
    ModelConfig,
    PositiveInt,
    TensorNames,
    VisionConfig,
)
from tiercel.models.files import require_values
from tiercel.models.gathered_rows import GatheredRows
from tiercel.models.row_sources import FloatArray, fuse_rows
from tiercel.models.tensor_table import TensorSpec, list_tensors
from tiercel.models.vision.mmproj_tensors import has_mmproj_tensors
from tiercel.models.vision.tower import (
    COLUMN_AXIS,
    ROW_AXIS,
    AxialRopeParameters,
    TextConfig,
    VisionTower,
    build_axial_rope,
    read_tensor,
    set_tensor,
)

_LAYER = "vision_tower.encoder.layers.{layer}."
_POSITION_TABLE = "vision_tower.patch_embedder.position_embedding_table"
_LAYER_MATRIX_NAMES: TensorNames = {
    "qkv_proj": tuple(f"{_LAYER}self_attn.{part}_proj.linear" for part in "qkv"),
    "o_proj": (_LAYER + "self_attn.o_proj.linear",),
    "gate_up_proj": (_LAYER + "mlp.gate_proj.linear", _LAYER + "mlp.up_proj.linear"),
    "down_proj": (_LAYER + "mlp.down_proj.linear",),
}
_TENSOR_NAMES: TensorNames = _LAYER_MATRIX_NAMES | {
    "patch_proj": ("vision_tower.patch_embedder.input_proj",),
    "position_embeddings": (_POSITION_TABLE,),
    "mixer_norm": (_LAYER + "input_layernorm",),
    "q_norm": (_LAYER + "self_attn.q_norm",),
    "k_norm": (_LAYER + "self_attn.k_norm",),
    "mixer_output_norm": (_LAYER + "post_attention_layernorm",),
    "mlp_norm": (_LAYER + "pre_feedforward_layernorm",),
    "mlp_output_norm": (_LAYER + "post_feedforward_layernorm",),
    "pool_factors": ("vision_tower.std_scale",),
    "merger_output_proj": ("embed_vision.embedding_projection",),
    # convert_tensors() creates the rest.
    "pool_offset": ("pool_offset",),
    "merger_norm": ("merger_norm",),
    **{
        f"{role}_{side}_bounds": (f"layers.{{layer}}.{role}_{side}_bounds",)
        for role in _LAYER_MATRIX_NAMES
        for side in ("input", "output")
    },
}


class _Gemma4TextConfig(TextConfig):
    hidden_size: PositiveInt = 2304


class _Gemma4VisionConfig(msgspec.Struct):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: PositiveInt = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_parameters: AxialRopeParameters | None = None
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10240  # for each axis
    use_clipped_linears: bool = False
    standardize: bool = False

    @property
    def pool_scale(self) -> float:
        return math.sqrt(self.hidden_size) / self.pooling_kernel_size**2


class Gemma4Tower(VisionTower):
    tensor_prefix = "vision_tower."

    text_config: _Gemma4TextConfig
    vision_config: _Gemma4VisionConfig

    def build_config(self) -> ModelConfig:
        config = self.vision_config
        require_values(config, hidden_activation="gelu_pytorch_tanh")
        theta = (config.rope_parameters or AxialRopeParameters()).rope_theta or 100
        layer = LayerConfig(
            mixer=AttentionConfig(
                query_heads=config.num_attention_heads,
                kv_heads=config.num_key_value_heads,
                head_size=config.head_dim,
                rope=build_axial_rope(config.head_dim, theta, (COLUMN_AXIS, ROW_AXIS)),
                scale=math.sqrt(config.head_dim),
                has_qk_norm=True,
                has_value_norm=True,
            ),
            mlp=DenseMlpConfig(intermediate_size=config.intermediate_size, activation="geglu"),
            has_output_norms=True,
        )
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=_TENSOR_NAMES),
            layers=(layer,) * config.num_hidden_layers,
            hidden_size=config.hidden_size,
            vocab_size=0,
            max_model_len=0,
            is_encoder=True,
            norm_epsilon=config.rms_norm_eps,
            position_count=2 * config.position_embedding_size,
            vision=VisionConfig(
                patch_input_size=3 * config.patch_size**2,
                merge_size=config.pooling_kernel_size,
                output_size=self.text_config.hidden_size,
                pool_scale=config.pool_scale,
                has_standardization=config.standardize,
                has_clipping=config.use_clipped_linears,
            ),
        )

    def restore_mmproj_tensors(self, checkpoint: Checkpoint) -> None:
        width, size = self.vision_config.hidden_size, self.vision_config.patch_size
        kernel = read_tensor(checkpoint, "v.patch_embd.weight", width, 3, size, size)
        channels_last = kernel.transpose(0, 2, 3, 1).reshape(width, -1)
        set_tensor(checkpoint, f"{_TENSOR_NAMES['patch_proj'][0]}.weight", channels_last)
        checkpoint.tensors[_POSITION_TABLE] = checkpoint.tensors["v.position_embd.weight"]
        for name in ("std_bias", "std_scale") if self.vision_config.standardize else ():
            set_tensor(
                checkpoint, f"vision_tower.{name}", checkpoint.get_tensor(f"v.{name}", width)
            )

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        config, width = self.vision_config, self.vision_config.hidden_size
        table = read_tensor(checkpoint, _POSITION_TABLE, 2, config.position_embedding_size, width)
        set_tensor(checkpoint, f"{_POSITION_TABLE}.weight", table.reshape(-1, width))
        set_tensor(checkpoint, "merger_norm.weight", np.ones(width))
        if config.standardize:  # The engine adds it to the sum of patches, before pool_scale.
            bias = read_tensor(checkpoint, "vision_tower.std_bias", width)
            set_tensor(checkpoint, "pool_offset", -bias / config.pool_scale)
        for spec in list_tensors(self.build_config()):
            if spec.role in ("q_norm", "k_norm"):
                self._reorder_heads(checkpoint, spec.sources[0].name, spec.columns)
            if spec.role == "qkv_proj":
                for name, rows in spec.sources[:2]:
                    self._reorder_heads(checkpoint, name, rows, spec.columns)
            if spec.role in _LAYER_MATRIX_NAMES and config.use_clipped_linears:
                _convert_clip_bounds(checkpoint, spec)

    def compute_position_embeddings(self, table: FloatArray, rows: int, columns: int) -> FloatArray:
        column_table, row_table = np.split(table, 2)
        if max(rows, columns) > len(row_table):
            raise ValueError(f"a tile of {rows}x{columns} patches exceeds {len(row_table)} a side")
        embeddings: FloatArray = row_table[:rows, None] + column_table[:columns]
        return embeddings

    def scale_patches(self, patches: FloatArray) -> FloatArray:
        return 2 * patches - 1

    def _reorder_heads(self, checkpoint: Checkpoint, module_name: str, *shape: int) -> None:
        """Swap the middle quarters of each head.

        Gemma 4 pairs values within each half of a head, and the engine pairs them across the
        halves. Reordering queries and keys alike leaves their scores unchanged.
        """
        name, quarter_size = f"{module_name}.weight", self.vision_config.head_dim // 4
        order = np.arange(shape[0]).reshape(-1, 2, 2, quarter_size).swapaxes(1, 2).ravel()
        set_tensor(checkpoint, name, GatheredRows(checkpoint.get_tensor(name, *shape), order))


def _convert_clip_bounds(checkpoint: Checkpoint, matrix: TensorSpec) -> None:
    """Expand the scalar bounds of each of the matrix's parts to the vectors of ClipBounds."""

    def read_bound(module_name: str, bound_name: str) -> float:
        name = module_name.removesuffix("linear") + bound_name
        shape = (1,) if has_mmproj_tensors(checkpoint) else ()  # GGUF has no scalars.
        return float(read_tensor(checkpoint, name, *shape).item())

    input_bounds, output_bounds = [], []
    for suffix in ("min", "max"):
        values = {read_bound(name, f"input_{suffix}") for name, _ in matrix.sources}
        if len(values) > 1:
            raise StartError(
                f"input_{suffix} of {matrix.sources[0].name} differs from that of a projection "
                "with the same input, which is not supported"
            )
        input_bounds.append(np.full(matrix.columns, values.pop()))
        parts = [
            np.full(rows, read_bound(name, f"output_{suffix}")) for name, rows in matrix.sources
        ]
        output_bounds.append(fuse_rows(matrix, parts)[:])
    set_tensor(checkpoint, f"{matrix.name}_input_bounds", np.concatenate(input_bounds))
    set_tensor(checkpoint, f"{matrix.name}_output_bounds", np.concatenate(output_bounds))
