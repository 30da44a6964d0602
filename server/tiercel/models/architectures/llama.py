"""Llama, and the families that differ from it in a few features."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import msgspec
from msgspec.structs import replace

from tiercel.errors import StartError
from tiercel.models.architectures.rope import RopeParameters, assign_mrope_axes
from tiercel.models.config import (
    AttentionConfig,
    CheckpointLayout,
    DenseMlpConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    TensorNames,
)
from tiercel.models.files import require_values


class Llama(msgspec.Struct):
    tensor_names: ClassVar[TensorNames] = {
        "embed_tokens": ("embed_tokens",),
        "mixer_norm": ("layers.{layer}.input_layernorm",),
        "qkv_proj": tuple(f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv"),
        "q_norm": ("layers.{layer}.self_attn.q_norm",),
        "k_norm": ("layers.{layer}.self_attn.k_norm",),
        "o_proj": ("layers.{layer}.self_attn.o_proj",),
        "mlp_norm": ("layers.{layer}.post_attention_layernorm",),
        "gate_up_proj": ("layers.{layer}.mlp.gate_proj", "layers.{layer}.mlp.up_proj"),
        "down_proj": ("layers.{layer}.mlp.down_proj",),
        "final_norm": ("norm",),
    }
    supports_partial_rope: ClassVar[bool] = False
    default_mrope_section: ClassVar[tuple[int, ...]] = ()  # empty for a family without M-RoPE

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    original_max_position_embeddings: PositiveInt | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    partial_rotary_factor: PositiveFloat | None = None
    rope_theta: PositiveFloat = 10000
    rope_scaling: RopeParameters | None = None  # the legacy name of rope_parameters
    rope_parameters: RopeParameters | None = None
    is_causal: bool = True

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, hidden_act="silu", is_causal=True)
        parameters = self.get_rope_parameters()
        original_length = self._get_original_length(parameters)
        # LongRoPE's long factors change the rotation of every position, so they are opt-in.
        is_long = requested_length > original_length
        max_model_len = self.max_position_embeddings
        if parameters.scaling_type == "longrope":
            if not is_long and parameters.short_factor != parameters.long_factor:
                max_model_len = original_length
        elif parameters.scaling_type == "yarn":
            max_model_len = max(max_model_len, int(original_length * (parameters.factor or 1)))
        rope = self.build_rope(parameters, self.rope_theta, is_long=is_long)
        if self.default_mrope_section:
            rope = assign_mrope_axes(rope, parameters.mrope_section or self.default_mrope_section)
        lm_head = self.tensor_names["embed_tokens"] if self.tie_word_embeddings else ("lm_head",)
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=self.tensor_names | {"lm_head": lm_head}),
            layers=tuple(self.build_layer(index, rope) for index in range(self.num_hidden_layers)),
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_model_len=max_model_len,
            norm_epsilon=self.rms_norm_eps,
        )

    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        return LayerConfig(mixer=self.build_attention(index, rope), mlp=self.build_mlp(index))

    def build_mlp(self, index: int) -> MlpConfig:
        return DenseMlpConfig(
            intermediate_size=self.intermediate_size, activation="swiglu", has_bias=self.mlp_bias
        )

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return AttentionConfig(
            query_heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_size=self.head_size,
            sliding_window=self.get_sliding_window(index),
            rope=rope,
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )

    def get_sliding_window(self, index: int) -> int:
        return 0

    def get_layer_type(self, layer_types: Sequence[str], index: int) -> str:
        if len(layer_types) != self.num_hidden_layers:
            raise StartError(
                f"layer_types has {len(layer_types)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}"
            )
        return layer_types[index]

    def get_rope_parameters(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or RopeParameters()

    def build_rope(
        self, parameters: RopeParameters, default_theta: float, *, is_long: bool = False
    ) -> RopeConfig:
        fraction = parameters.partial_rotary_factor or self.partial_rotary_factor or 1
        is_proportional = parameters.scaling_type == "proportional"
        if fraction != 1 and (is_proportional or not self.supports_partial_rope):
            raise StartError(
                f"partial_rotary_factor {fraction} is not supported for this architecture"
            )
        return parameters.build_rope(
            rotary_size=int(self.head_size * fraction),
            default_theta=default_theta,
            original_length=self._get_original_length(parameters),
            max_length=self.max_position_embeddings,
            is_long=is_long,
        )

    def _get_original_length(self, parameters: RopeParameters) -> int:
        return (
            self.original_max_position_embeddings
            or parameters.original_max_position_embeddings
            or self.max_position_embeddings
        )


class SlidingWindowLlama(Llama):
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def get_sliding_window(self, index: int) -> int:
        if self.layer_types:
            is_sliding = self.get_layer_type(self.layer_types, index) == "sliding_attention"
        else:
            is_sliding = self.is_sliding_by_default(index)
        return is_sliding * (self.sliding_window or 0)

    def is_sliding_by_default(self, index: int) -> bool:
        """Return whether a layer has a sliding window if the config has no `layer_types`."""
        return True


class Mistral(SlidingWindowLlama):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072
    sliding_window: PositiveInt | None = 4096


class Phi3(SlidingWindowLlama):
    tensor_names = Llama.tensor_names | {
        "qkv_proj": ("layers.{layer}.self_attn.qkv_proj",),
        "gate_up_proj": ("layers.{layer}.mlp.gate_up_proj",),
    }
    supports_partial_rope = True

    vocab_size: PositiveInt = 32064
    hidden_size: PositiveInt = 3072
    intermediate_size: PositiveInt = 8192
    max_position_embeddings: PositiveInt = 4096
    original_max_position_embeddings: PositiveInt | None = 4096
    rms_norm_eps: float = 1e-5

    def get_rope_parameters(self) -> RopeParameters:
        parameters = super().get_rope_parameters()
        is_legacy_name = parameters.scaling_type in ("su", "yarn")
        return replace(parameters, rope_type="longrope") if is_legacy_name else parameters


class _Qwen(SlidingWindowLlama):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28

    def is_sliding_by_default(self, index: int) -> bool:
        return self.use_sliding_window and index >= self.max_window_layers


class Qwen2(_Qwen):
    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        layer = super().build_layer(index, rope)
        mixer = replace(layer.mixer, has_qkv_bias=True, has_output_bias=False)
        return LayerConfig(mixer=mixer, mlp=replace(layer.mlp, has_bias=False))


class Qwen3(_Qwen):
    head_dim: PositiveInt | None = 128

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        return replace(super().build_attention(index, rope), has_qk_norm=True)


class SmolLM3(SlidingWindowLlama):
    vocab_size: PositiveInt = 128256
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    rope_theta: PositiveFloat = 2_000_000
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # Despite the name, 1 means that a layer has RoPE.
    no_rope_layer_interval: PositiveInt = 4

    def is_sliding_by_default(self, index: int) -> bool:
        return self.use_sliding_window and not self._has_rope(index)

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        attention = super().build_attention(index, rope)
        return attention if self._has_rope(index) else replace(attention, rope=None)

    def _has_rope(self, index: int) -> bool:
        if not self.no_rope_layers:
            return (index + 1) % self.no_rope_layer_interval != 0
        if index >= len(self.no_rope_layers):
            raise StartError(
                f"no_rope_layers has {len(self.no_rope_layers)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}"
            )
        return bool(self.no_rope_layers[index])
