"""The vision transformer of Qwen3-VL and Qwen3.5, which takes a whole image of any shape."""

import math

import msgspec
import numpy as np
from msgspec.structs import replace

from tiercel.errors import StartError
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import (
    CheckpointLayout,
    DenseMlpConfig,
    LayerConfig,
    ModelConfig,
    PositiveInt,
    TensorNames,
    VisionConfig,
    build_biased_attention,
)
from tiercel.models.files import require_values
from tiercel.models.row_sources import FloatArray
from tiercel.models.vision.tower import (
    COLUMN_AXIS,
    ROW_AXIS,
    AxialRopeParameters,
    VisionTower,
    build_axial_rope,
    flatten_convolution,
    read_tensor,
    set_tensor,
)

_LAYER = "visual.blocks.{layer}."
_TENSOR_NAMES: TensorNames = {
    "patch_proj": ("visual.patch_embed.proj",),
    "position_embeddings": ("visual.pos_embed",),
    "mixer_norm": (_LAYER + "norm1",),
    "qkv_proj": (_LAYER + "attn.qkv",),
    "o_proj": (_LAYER + "attn.proj",),
    "mlp_norm": (_LAYER + "norm2",),
    "gate_up_proj": (_LAYER + "mlp.linear_fc1",),
    "down_proj": (_LAYER + "mlp.linear_fc2",),
    "final_norm": ("visual.merger.norm",),
    "merger_hidden_proj": ("visual.merger.linear_fc1",),
    "merger_output_proj": ("visual.merger.linear_fc2",),
}
_DEEPSTACK_MODULES = {
    "merger_norm": "norm",
    "merger_hidden_proj": "linear_fc1",
    "merger_output_proj": "linear_fc2",
}


class _QwenVisionConfig(msgspec.Struct):
    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    in_channels: int = 3
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    out_hidden_size: PositiveInt = 3584
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)
    rope_parameters: AxialRopeParameters | None = None

    @property
    def patch_shape(self) -> tuple[int, ...]:
        return self.in_channels, self.temporal_patch_size, self.patch_size, self.patch_size


class Qwen35Tower(VisionTower):
    tensor_prefix = "visual."
    has_grouped_patches = True

    vision_config: _QwenVisionConfig

    def get_deepstack_layers(self) -> tuple[int, ...]:
        return ()

    def build_config(self) -> ModelConfig:
        config, deepstack_layers = self.vision_config, self.get_deepstack_layers()
        require_values(config, hidden_act="gelu_pytorch_tanh", in_channels=3)
        if math.isqrt(count := config.num_position_embeddings) ** 2 != count:
            raise StartError(f"num_position_embeddings ({count}) must be a square")
        attention = build_biased_attention(config.hidden_size, config.num_heads)
        theta = (config.rope_parameters or AxialRopeParameters()).rope_theta or 10_000
        rope = build_axial_rope(attention.head_size, theta, (ROW_AXIS, COLUMN_AXIS))
        layer = LayerConfig(
            mixer=replace(attention, rope=rope),
            mlp=DenseMlpConfig(
                intermediate_size=config.intermediate_size, activation="gelu_tanh", has_bias=True
            ),
        )
        deepstack_names: TensorNames = {
            f"layers.{layer_index}.{role}": (f"visual.deepstack_merger_list.{level}.{module}",)
            for level, layer_index in enumerate(deepstack_layers)
            for role, module in _DEEPSTACK_MODULES.items()
        }
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=_TENSOR_NAMES | deepstack_names),
            layers=(layer,) * config.depth,
            hidden_size=config.hidden_size,
            vocab_size=0,
            max_model_len=0,
            is_encoder=True,
            norm_epsilon=1e-6,
            use_layer_norm=True,
            position_count=config.num_position_embeddings,
            vision=VisionConfig(
                patch_input_size=math.prod(config.patch_shape),
                merge_size=config.spatial_merge_size,
                output_size=config.out_hidden_size,
                has_patch_bias=True,
                has_final_norm=True,
                has_merger_mlp=True,
                deepstack_layers=deepstack_layers,
            ),
        )

    def restore_mmproj_tensors(self, checkpoint: Checkpoint) -> None:
        shape = self.vision_config.hidden_size, 3, *[self.vision_config.patch_size] * 2
        names = "v.patch_embd.weight", "v.patch_embd.weight.1"  # one for each frame
        frames = [read_tensor(checkpoint, name, *shape) for name in names]
        set_tensor(checkpoint, "visual.patch_embed.proj.weight", np.stack(frames, axis=2))

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        shape = self.vision_config.hidden_size, *self.vision_config.patch_shape
        flatten_convolution(checkpoint, "visual.patch_embed.proj.weight", *shape)

    def compute_position_embeddings(self, table: FloatArray, rows: int, columns: int) -> FloatArray:
        side = math.isqrt(len(table))
        resized_rows = _resize_first_axis(table.reshape(side, side, -1), rows)
        return _resize_first_axis(resized_rows.swapaxes(0, 1), columns).swapaxes(0, 1)


class Qwen3VlTower(Qwen35Tower):
    def get_deepstack_layers(self) -> tuple[int, ...]:
        indices = self.vision_config.deepstack_visual_indexes
        if list(indices) != sorted(set(indices)):
            raise StartError(f"deepstack_visual_indexes {list(indices)} must be ascending")
        return indices


def _resize_first_axis(grid: FloatArray, size: int) -> FloatArray:
    """Interpolate linearly, so that the first and last elements keep their values."""
    positions = np.linspace(0, len(grid) - 1, size, dtype=np.float32)
    lower = positions.astype(np.intp)
    fractions = (positions % 1)[:, None, None]
    resized: FloatArray = grid[lower] * (1 - fractions)
    resized += grid[np.minimum(lower + 1, len(grid) - 1)] * fractions
    return resized
