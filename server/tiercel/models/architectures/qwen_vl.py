"""The text model of Qwen3-VL, which is Qwen3 with M-RoPE and DeepStack."""

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Qwen3
from tiercel.models.config import ImageInputConfig, ModelConfig, PositiveFloat, PositiveInt


class _Qwen3VlText(Qwen3):
    default_mrope_section = (24, 20, 20)

    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 500_000


class _VisionFields(msgspec.Struct, frozen=True):
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class Qwen3Vl(msgspec.Struct):
    text_config: _Qwen3VlText
    vision_config: _VisionFields = _VisionFields()
    tie_word_embeddings: bool = False

    def build_config(self, requested_length: int) -> ModelConfig:
        text = replace(self.text_config, tie_word_embeddings=self.tie_word_embeddings)
        deepstack_count = len(self.vision_config.deepstack_visual_indexes)
        images = ImageInputConfig(deepstack_layer_count=deepstack_count)
        return replace(text.build_config(requested_length), images=images)
