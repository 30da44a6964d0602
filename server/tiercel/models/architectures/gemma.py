"""Gemma 3's text model."""

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama, SlidingWindowLlama
from tiercel.models.architectures.rope import RopeParameters
from tiercel.models.config import (
    AttentionConfig,
    ImageInputConfig,
    LayerConfig,
    ModelConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
)
from tiercel.models.files import require_values


class _RopeParametersByLayerType(RopeParameters):
    full_attention: RopeParameters | None = None
    sliding_attention: RopeParameters | None = None


class Gemma3(SlidingWindowLlama):
    tensor_names = Llama.tensor_names | {
        "mixer_output_norm": ("layers.{layer}.post_attention_layernorm",),
        "mlp_norm": ("layers.{layer}.pre_feedforward_layernorm",),
        "mlp_output_norm": ("layers.{layer}.post_feedforward_layernorm",),
    }

    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    rope_theta: PositiveFloat = 1_000_000
    rope_local_base_freq: PositiveFloat = 10_000
    rope_parameters: _RopeParametersByLayerType | None = None
    final_logit_softcapping: float | None = None
    attn_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        self.hidden_act = "silu"  # Some configs set it, but Gemma reads only hidden_activation.
        self.use_bidirectional_attention = bool(self.use_bidirectional_attention)
        require_values(
            self,
            hidden_activation="gelu_pytorch_tanh",
            use_bidirectional_attention=False,
            final_logit_softcapping=None,
            attn_logit_softcapping=None,
        )
        config = super().build_config(requested_length)
        layout = replace(config.checkpoint, norm_weight_offset=1)
        return replace(
            config,
            checkpoint=layout,
            embedding_scale=self.hidden_size**0.5,
            images=ImageInputConfig(bidirectional_layers="all"),
        )

    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        layer = super().build_layer(index, rope)
        return replace(layer, mlp=replace(layer.mlp, activation="geglu"), has_output_norms=True)

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        by_type = self.rope_parameters or _RopeParametersByLayerType()
        if self.get_sliding_window(index):
            parameters, theta = by_type.sliding_attention, self.rope_local_base_freq
        else:
            parameters, theta = self.rope_scaling or by_type.full_attention, self.rope_theta
        return replace(
            super().build_attention(index, self.build_rope(parameters or RopeParameters(), theta)),
            scale=(self.head_size / self.query_pre_attn_scalar) ** 0.5,
            has_qk_norm=True,
        )

    def is_sliding_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0


class Gemma3WithVision(msgspec.Struct):
    """The text model of a multimodal checkpoint."""

    text_config: Gemma3

    def build_config(self, requested_length: int) -> ModelConfig:
        return self.text_config.build_config(requested_length)
