"""Granite, which is Llama with four multipliers, and its mixture-of-experts variant."""

from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama
from tiercel.models.architectures.moe import MOE_TENSOR_NAMES, build_swiglu_mlp
from tiercel.models.config import (
    AttentionConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
)


class Granite(Llama):
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1  # of each sublayer's output
    attention_multiplier: PositiveFloat = 1  # replaces 1 / sqrt(head_size)
    logits_scaling: PositiveFloat = 1  # divides the logits

    def build_config(self, requested_length: int) -> ModelConfig:
        config = super().build_config(requested_length)
        # The engine's residual is Granite's divided by residual_multiplier, so sublayers add to it
        # unscaled. Only RMS norms read it, and with this epsilon their outputs are unchanged.
        return replace(
            config,
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
            norm_epsilon=self.rms_norm_eps / self.residual_multiplier**2,
            checkpoint=replace(
                config.checkpoint, norm_scales={"final_norm": 1 / self.logits_scaling}
            ),
        )

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        scale = self.attention_multiplier * self.head_size**0.5
        return replace(super().build_attention(index, rope), scale=scale)


class GraniteMoe(Granite):
    tensor_names = MOE_TENSOR_NAMES

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def build_mlp(self, index: int) -> MlpConfig:
        router = RouterConfig(
            expert_count=self.num_local_experts, experts_per_token=self.num_experts_per_tok
        )
        return MoeConfig(router=router, expert=build_swiglu_mlp(self.intermediate_size))
