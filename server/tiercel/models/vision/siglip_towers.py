"""SigLIP's vision transformer, with the projectors of Idefics3 and Gemma 3."""

import math

import msgspec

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
    TextConfig,
    VisionTower,
    flatten_convolution,
    read_tensor,
    set_tensor,
)

_GEMMA_NORM = "multi_modal_projector.mm_soft_emb_norm"
_GEMMA_PROJECTION = "multi_modal_projector.mm_input_projection"


class _SiglipConfig(msgspec.Struct):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    num_channels: int = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size


class _Idefics3VisionConfig(_SiglipConfig):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class _GemmaTextConfig(TextConfig):
    hidden_size: PositiveInt = 2304


class _SiglipTower(VisionTower):
    text_config: TextConfig
    vision_config: _SiglipConfig

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        config, name = self.vision_config, f"{self.tensor_prefix}embeddings.patch_embedding.weight"
        flatten_convolution(checkpoint, name, config.hidden_size, 3, *[config.patch_size] * 2)

    def compute_position_embeddings(self, table: FloatArray, rows: int, columns: int) -> FloatArray:
        if (rows, columns) != (size := self.vision_config.grid_size, size):
            raise ValueError(f"a tile must have {size}x{size} patches, got {rows}x{columns}")
        return table.reshape(rows, columns, -1)

    def _build_tower_config(
        self, projector_names: TensorNames, merge_size: int, pool_scale: float = 0
    ) -> ModelConfig:
        config, prefix = self.vision_config, self.tensor_prefix
        require_values(config, hidden_act="gelu_pytorch_tanh", num_channels=3)
        if not merge_size or config.grid_size % merge_size:
            raise StartError(
                f"{config.grid_size} patches per side cannot be merged in groups of {merge_size}"
            )
        layer = prefix + "encoder.layers.{layer}."
        names: TensorNames = {
            "patch_proj": (prefix + "embeddings.patch_embedding",),
            "position_embeddings": (prefix + "embeddings.position_embedding",),
            "mixer_norm": (layer + "layer_norm1",),
            "qkv_proj": tuple(f"{layer}self_attn.{part}_proj" for part in "qkv"),
            "o_proj": (layer + "self_attn.out_proj",),
            "mlp_norm": (layer + "layer_norm2",),
            "gate_up_proj": (layer + "mlp.fc1",),
            "down_proj": (layer + "mlp.fc2",),
            "final_norm": (prefix + "post_layernorm",),
        }
        layer_config = LayerConfig(
            mixer=build_biased_attention(config.hidden_size, config.num_attention_heads),
            mlp=DenseMlpConfig(
                intermediate_size=config.intermediate_size, activation="gelu_tanh", has_bias=True
            ),
        )
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=names | projector_names),
            layers=(layer_config,) * config.num_hidden_layers,
            hidden_size=config.hidden_size,
            vocab_size=0,
            max_model_len=0,
            is_encoder=True,
            norm_epsilon=config.layer_norm_eps,
            use_layer_norm=True,
            position_count=config.grid_size**2,
            vision=VisionConfig(
                patch_input_size=3 * config.patch_size**2,
                merge_size=merge_size,
                output_size=self.text_config.hidden_size,
                has_patch_bias=True,
                has_final_norm=True,
                pool_scale=pool_scale,
            ),
        )


class Idefics3Tower(_SiglipTower):
    """Its pixel shuffle concatenates the patches of a token in raster order."""

    tensor_prefix = "vision_model."

    vision_config: _Idefics3VisionConfig
    scale_factor: PositiveInt = 2

    def build_config(self) -> ModelConfig:
        names: TensorNames = {"merger_output_proj": ("connector.modality_projection.proj",)}
        return self._build_tower_config(names, self.scale_factor)


class Gemma3Tower(_SiglipTower):
    """It averages the patches of a token."""

    tensor_prefix = "vision_tower."

    text_config: _GemmaTextConfig
    mm_tokens_per_image: PositiveInt = 256

    def build_config(self) -> ModelConfig:
        merge_size = self.vision_config.grid_size // math.isqrt(self.mm_tokens_per_image)
        names: TensorNames = {
            "merger_norm": (_GEMMA_NORM,),
            "merger_output_proj": (_GEMMA_PROJECTION,),
        }
        return self._build_tower_config(names, merge_size, 1 / max(merge_size, 1) ** 2)

    def restore_mmproj_tensors(self, checkpoint: Checkpoint) -> None:
        shape = self.vision_config.hidden_size, self.text_config.hidden_size
        norm_weight = read_tensor(checkpoint, "mm.soft_emb_norm.weight", shape[0])
        set_tensor(checkpoint, f"{_GEMMA_NORM}.weight", norm_weight - 1)
        projection = checkpoint.get_tensor("mm.input_projection.weight", *shape)
        set_tensor(checkpoint, f"{_GEMMA_PROJECTION}_weight", projection)

    def convert_tensors(self, checkpoint: Checkpoint) -> None:
        checkpoint.tensors = {  # transformers 5 may save the tower without this part of its names.
            name.replace("vision_tower.vision_model.", self.tensor_prefix): tensor
            for name, tensor in checkpoint.tensors.items()
        }
        super().convert_tensors(checkpoint)
        shape = self.vision_config.hidden_size, self.text_config.hidden_size
        norm_weight = read_tensor(checkpoint, f"{_GEMMA_NORM}.weight", shape[0])
        set_tensor(checkpoint, f"{_GEMMA_NORM}.weight", norm_weight + 1)
        projection = read_tensor(checkpoint, f"{_GEMMA_PROJECTION}_weight", *shape)
        set_tensor(checkpoint, f"{_GEMMA_PROJECTION}.weight", projection.T)
