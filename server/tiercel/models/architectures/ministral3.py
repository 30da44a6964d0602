"""Ministral 3, and the multimodal checkpoint that contains it or Mistral."""

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Mistral
from tiercel.models.architectures.rope import RopeParameters
from tiercel.models.config import (
    AttentionConfig,
    ModelConfig,
    PositionScale,
    PositiveInt,
    RopeConfig,
)
from tiercel.models.files import require_values

_DEFAULT_ROPE = RopeParameters(
    rope_type="yarn",
    rope_theta=1_000_000,
    factor=16,
    original_max_position_embeddings=16384,
    mscale=1,
    mscale_all_dim=1,
    llama_4_scaling_beta=0.1,
)


class Ministral3(Mistral):
    vocab_size: PositiveInt = 131072
    num_hidden_layers: PositiveInt = 34
    head_dim: PositiveInt | None = 128
    max_position_embeddings: PositiveInt = 262144
    rms_norm_eps: float = 1e-5
    sliding_window: PositiveInt | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, layer_types=None)
        return super().build_config(requested_length)

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        attention, parameters = super().build_attention(index, rope), self.get_rope_parameters()
        if not (beta := parameters.llama_4_scaling_beta):
            return attention
        scale = PositionScale(beta, self._get_original_length(parameters))
        return replace(attention, position_scale=scale)

    def get_rope_parameters(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or _DEFAULT_ROPE


class _Ministral3Text(Ministral3, tag_field="model_type", tag="ministral3"):
    pass


class _MistralText(Mistral, tag_field="model_type", tag="mistral"):
    pass


class Mistral3WithVision(msgspec.Struct):
    """A multimodal checkpoint, of which only the text model is loaded."""

    text_config: _Ministral3Text | _MistralText
    tie_word_embeddings: bool = True

    def build_config(self, requested_length: int) -> ModelConfig:
        # An untied checkpoint may leave the outer field at its default. transformers then ignores
        # the field, because the checkpoint has an lm_head.
        is_tied = self.tie_word_embeddings and self.text_config.tie_word_embeddings
        return replace(self.text_config, tie_word_embeddings=is_tied).build_config(requested_length)
