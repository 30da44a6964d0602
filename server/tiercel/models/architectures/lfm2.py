"""LFM2: a gated short convolution in most layers, and attention in the others."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama
from tiercel.models.architectures.moe import MOE_TENSOR_NAMES, build_swiglu_mlp
from tiercel.models.config import (
    AttentionConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
    ShortConvConfig,
)
from tiercel.models.files import require_values

_CONV, _MLP = "layers.{layer}.conv.", "layers.{layer}.feed_forward."


class _Lfm2Base(Llama):
    tensor_names = MOE_TENSOR_NAMES | {
        "mixer_norm": ("layers.{layer}.operator_norm",),
        "q_norm": ("layers.{layer}.self_attn.q_layernorm",),
        "k_norm": ("layers.{layer}.self_attn.k_layernorm",),
        "o_proj": ("layers.{layer}.self_attn.out_proj",),
        "in_proj": (_CONV + "in_proj",),
        "conv_weight": (_CONV + "conv.weight",),
        "conv_bias": (_CONV + "conv.bias",),
        "out_proj": (_CONV + "out_proj",),
        "mlp_norm": ("layers.{layer}.ffn_norm",),
        "gate_up_proj": (_MLP + "w1", _MLP + "w3"),
        "down_proj": (_MLP + "w2",),
        "selection_bias": (_MLP + "expert_bias",),
        "final_norm": ("embedding_norm",),
    }

    vocab_size: PositiveInt = 65536
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 128000
    rope_theta: PositiveFloat = 1_000_000
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # the legacy name, which takes precedence
    conv_bias: bool = False
    conv_kernel_size: PositiveInt = msgspec.field(default=3, name="conv_L_cache")
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None
    sliding_window: int | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, sliding_window=None)
        is_tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        fields = replace(self, tie_word_embeddings=is_tied, rms_norm_eps=self.norm_eps)
        return Llama.build_config(fields, requested_length)

    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        if self.layer_types:
            has_attention = self.get_layer_type(self.layer_types, index) == "full_attention"
        else:
            has_attention = self.full_attn_idxs is None or index in self.full_attn_idxs
        if has_attention:
            return super().build_layer(index, rope)
        conv = ShortConvConfig(kernel_size=self.conv_kernel_size, has_bias=self.conv_bias)
        return LayerConfig(mixer=conv, mlp=self.build_mlp(index))

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return replace(super().build_attention(index, rope), has_qk_norm=True)


class Lfm2(_Lfm2Base):
    hidden_size: PositiveInt = 2560
    intermediate_size: PositiveInt = 12288
    block_ff_dim: PositiveInt | None = None  # the legacy name, which takes precedence
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1
    block_multiple_of: PositiveInt = 256

    def build_mlp(self, index: int) -> MlpConfig:
        size = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        return build_swiglu_mlp(size)


class Lfm2Moe(_Lfm2Base):
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 7168
    moe_intermediate_size: PositiveInt = 1792
    num_dense_layers: int = 2
    num_experts: PositiveInt = 32
    num_experts_per_tok: PositiveInt = 4
    use_expert_bias: bool = True
    routed_scaling_factor: PositiveFloat = 1
    norm_topk_prob: bool = True

    def build_mlp(self, index: int) -> MlpConfig:
        if index < self.num_dense_layers:
            return build_swiglu_mlp(self.intermediate_size)
        return MoeConfig(
            router=RouterConfig(
                expert_count=self.num_experts,
                experts_per_token=self.num_experts_per_tok,
                use_sigmoid=True,
                renormalize=self.norm_topk_prob,
                scale=self.routed_scaling_factor,
            ),
            expert=build_swiglu_mlp(self.moe_intermediate_size),
            has_selection_bias=self.use_expert_bias,
        )


class _Lfm2Text(Lfm2):
    model_type: Literal["lfm2"] = "lfm2"


class Lfm2WithVision(msgspec.Struct):
    """A multimodal checkpoint, of which only the text model is loaded."""

    text_config: _Lfm2Text
    tie_word_embeddings: bool = True

    def build_config(self, requested_length: int) -> ModelConfig:
        text = replace(self.text_config, tie_embedding=self.tie_word_embeddings)
        return text.build_config(requested_length)
