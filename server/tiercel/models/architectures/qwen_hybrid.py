"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and gated attention in the others.

A text token has the same position on all three axes of M-RoPE, which then equals plain RoPE.
"""

from typing import ClassVar, Literal

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama
from tiercel.models.architectures.moe import MOE_TENSOR_NAMES, build_swiglu_mlp
from tiercel.models.config import (
    AttentionConfig,
    DeltaNetConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
)
from tiercel.models.files import require_values

_DELTA_NET, _MLP = "layers.{layer}.linear_attn.", "layers.{layer}.mlp."


class Qwen35(Llama):
    tensor_names = MOE_TENSOR_NAMES | {
        "in_proj": (_DELTA_NET + "in_proj_qkv", _DELTA_NET + "in_proj_z"),
        "beta_decay_proj": (_DELTA_NET + "in_proj_b", _DELTA_NET + "in_proj_a"),
        "conv_weight": (_DELTA_NET + "conv1d.weight",),
        "a_log": (_DELTA_NET + "A_log",),
        "dt_bias": (_DELTA_NET + "dt_bias",),
        "gated_norm": (_DELTA_NET + "norm",),
        "out_proj": (_DELTA_NET + "out_proj",),
        "router": (_MLP + "gate", _MLP + "shared_expert_gate"),
        "shared_gate_up_proj": (_MLP + "shared_expert.gate_proj", _MLP + "shared_expert.up_proj"),
        "shared_down_proj": (_MLP + "shared_expert.down_proj",),
    }
    supports_partial_rope = True
    default_mrope_section: ClassVar[tuple[int, ...]] = (11, 11, 10)

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    partial_rotary_factor: PositiveFloat | None = 0.25
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: PositiveInt = 4
    # Published configs have these fields, of which transformers implements only the defaults.
    attn_output_gate: bool = True
    output_gate_type: Literal["swish", "silu"] = "swish"
    use_sliding_window: bool = False

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, attn_output_gate=True, use_sliding_window=False)
        config = super().build_config(requested_length)
        rows = {"qkv_proj": (self.head_size,) * 2}  # a head's queries, then its gates
        layout = replace(config.checkpoint, norm_weight_offset=1, interleaved_rows=rows)
        return replace(config, checkpoint=layout)

    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        if self.layer_types:
            has_attention = self.get_layer_type(self.layer_types, index) == "full_attention"
        else:
            has_attention = (index + 1) % self.full_attention_interval == 0
        if has_attention:
            return super().build_layer(index, rope)
        delta_net = DeltaNetConfig(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_head_size=self.linear_key_head_dim,
            value_head_size=self.linear_value_head_dim,
            kernel_size=self.linear_conv_kernel_dim,
        )
        return LayerConfig(mixer=delta_net, mlp=self.build_mlp(index))

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return replace(super().build_attention(index, rope), has_qk_norm=True, has_output_gate=True)


class Qwen35Moe(Qwen35):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = True
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def build_mlp(self, index: int) -> MlpConfig:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return super().build_mlp(index)
        return MoeConfig(
            router=RouterConfig(
                expert_count=self.num_experts,
                experts_per_token=self.num_experts_per_tok,
                renormalize=self.norm_topk_prob,
            ),
            expert=build_swiglu_mlp(self.moe_intermediate_size),
            shared_expert=build_swiglu_mlp(self.shared_expert_intermediate_size),
            has_shared_expert_gate=True,
        )


class Qwen3Next(Qwen35Moe):
    tensor_names = Qwen35.tensor_names | {"beta_decay_proj": (_DELTA_NET + "in_proj_ba",)}
    default_mrope_section = ()

    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 5632
    num_hidden_layers: PositiveInt = 48
    num_experts: PositiveInt = 512
    num_experts_per_tok: PositiveInt = 10
    # Not a field of transformers. Most GGUF files store in_proj as the two matrices of Qwen3.5.
    has_split_in_proj: bool = False

    def build_config(self, requested_length: int) -> ModelConfig:
        """A DeltaNet's input matrices store all the rows of one key head together."""
        config = super().build_config(requested_length)
        group_size = self.linear_num_value_heads // self.linear_num_key_heads
        names = dict(config.checkpoint.tensor_names)
        rows = config.checkpoint.interleaved_rows | {"beta_decay_proj": (group_size, group_size)}
        if not self.has_split_in_proj:
            key_rows, value_rows = self.linear_key_head_dim, group_size * self.linear_value_head_dim
            names["in_proj"] = (_DELTA_NET + "in_proj_qkvz",)
            rows["in_proj"] = key_rows, key_rows, value_rows, value_rows
        layout = replace(config.checkpoint, tensor_names=names, interleaved_rows=rows)
        return replace(config, checkpoint=layout)


class Qwen35WithVision(msgspec.Struct):
    """The text model of a multimodal checkpoint."""

    text_config: Qwen35
    tie_word_embeddings: bool | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        text = self.text_config
        if self.tie_word_embeddings is not None:
            text = replace(text, tie_word_embeddings=self.tie_word_embeddings)
        return text.build_config(requested_length)


class Qwen35MoeWithVision(Qwen35WithVision):
    text_config: Qwen35Moe
