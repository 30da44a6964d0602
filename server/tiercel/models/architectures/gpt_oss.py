"""gpt-oss: a mixture of experts with biases, a clamped SwiGLU and attention sinks."""

from msgspec.structs import replace

from tiercel.models.architectures.llama import SlidingWindowLlama
from tiercel.models.architectures.moe import MOE_TENSOR_NAMES
from tiercel.models.architectures.rope import RopeParameters
from tiercel.models.config import (
    AttentionConfig,
    DenseMlpConfig,
    MlpConfig,
    MoeConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
)
from tiercel.models.files import require_values

_DEFAULT_ROPE = RopeParameters(
    rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096
)


class GptOss(SlidingWindowLlama):
    tensor_names = MOE_TENSOR_NAMES | {"sinks": ("layers.{layer}.self_attn.sinks",)}

    vocab_size: PositiveInt = 201088
    hidden_size: PositiveInt = 2880
    intermediate_size: PositiveInt = 2880
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 64
    num_key_value_heads: PositiveInt | None = 8
    head_dim: PositiveInt | None = 64
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    rope_theta: PositiveFloat = 150_000
    sliding_window: PositiveInt | None = 128
    num_local_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7

    def get_rope_parameters(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or _DEFAULT_ROPE

    def is_sliding_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return replace(super().build_attention(index, rope), has_sinks=True)

    def build_mlp(self, index: int) -> MlpConfig:
        require_values(self, swiglu_alpha=1.702, swiglu_limit=7)  # constants of the kernel
        return MoeConfig(
            router=RouterConfig(
                expert_count=self.num_local_experts, experts_per_token=self.num_experts_per_tok
            ),
            expert=DenseMlpConfig(
                intermediate_size=self.intermediate_size, activation="clamped_swiglu", has_bias=True
            ),
            has_router_bias=True,
        )
