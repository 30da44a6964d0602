"""Mixture-of-experts families whose attention is that of a Llama variant."""

from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama, Mistral
from tiercel.models.config import (
    AttentionConfig,
    DenseMlpConfig,
    MlpConfig,
    MoeConfig,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
    TensorNames,
)

# models/expert_tensors.py gives the tensors of every checkpoint layout these names.
_EXPERT, _SHARED = "layers.{layer}.mlp.experts.{expert}.", "layers.{layer}.mlp.shared_experts."
MOE_TENSOR_NAMES: TensorNames = Llama.tensor_names | {
    "router": ("layers.{layer}.mlp.gate",),
    "selection_bias": ("layers.{layer}.mlp.gate.e_score_correction_bias",),
    "expert_gate_up_proj": (_EXPERT + "gate_proj", _EXPERT + "up_proj"),
    "expert_down_proj": (_EXPERT + "down_proj",),
    "shared_gate_up_proj": (_SHARED + "gate_proj", _SHARED + "up_proj"),
    "shared_down_proj": (_SHARED + "down_proj",),
}


def build_swiglu_mlp(intermediate_size: int) -> DenseMlpConfig:
    return DenseMlpConfig(intermediate_size=intermediate_size, activation="swiglu")


class Mixtral(Mistral):
    tensor_names = MOE_TENSOR_NAMES

    rms_norm_eps: float = 1e-5
    rope_theta: PositiveFloat = 1_000_000
    sliding_window: PositiveInt | None = None
    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def build_mlp(self, index: int) -> MlpConfig:
        router = RouterConfig(
            expert_count=self.num_local_experts, experts_per_token=self.num_experts_per_tok
        )
        return MoeConfig(router=router, expert=build_swiglu_mlp(self.intermediate_size))


class Qwen3Moe(Llama):
    tensor_names = MOE_TENSOR_NAMES

    vocab_size: PositiveInt = 151936
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    moe_intermediate_size: PositiveInt = 768
    num_experts: PositiveInt = 128
    num_local_experts: PositiveInt | None = None  # transformers 5 saves num_experts as this.
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def get_sliding_window(self, index: int) -> int:
        return self.use_sliding_window * (self.sliding_window or 0)

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return replace(super().build_attention(index, rope), has_qk_norm=True)

    def build_mlp(self, index: int) -> MlpConfig:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return build_swiglu_mlp(self.intermediate_size)
        router = RouterConfig(
            expert_count=self.num_local_experts or self.num_experts,
            experts_per_token=self.num_experts_per_tok,
            renormalize=self.norm_topk_prob,
        )
        return MoeConfig(router=router, expert=build_swiglu_mlp(self.moe_intermediate_size))


class Glm4Moe(Llama):
    """The multi-token prediction layers that follow num_hidden_layers are not loaded."""

    tensor_names = MOE_TENSOR_NAMES
    supports_partial_rope = True

    vocab_size: PositiveInt = 151552
    intermediate_size: PositiveInt = 10944
    num_hidden_layers: PositiveInt = 46
    num_attention_heads: PositiveInt = 96
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: PositiveFloat | None = 0.5
    use_qk_norm: bool = False
    moe_intermediate_size: PositiveInt = 1408
    n_routed_experts: PositiveInt = 128
    n_shared_experts: NonNegativeInt = 1
    num_experts_per_tok: PositiveInt = 8
    routed_scaling_factor: PositiveFloat = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    first_k_dense_replace: int = 1

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        attention = super().build_attention(index, rope)
        return replace(attention, has_qk_norm=self.use_qk_norm, has_output_bias=False)

    def build_mlp(self, index: int) -> MlpConfig:
        if index < self.first_k_dense_replace:
            return build_swiglu_mlp(self.intermediate_size)
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        return MoeConfig(
            router=RouterConfig(
                expert_count=self.n_routed_experts,
                experts_per_token=self.num_experts_per_tok,
                use_sigmoid=True,
                renormalize=self.norm_topk_prob,
                scale=self.routed_scaling_factor,
                group_count=self.n_group,
                groups_per_token=self.topk_group,
            ),
            expert=build_swiglu_mlp(self.moe_intermediate_size),
            shared_expert=build_swiglu_mlp(shared_size) if shared_size else None,
            has_selection_bias=True,
        )
