"""Gemma 4's text model: dense, with per-layer embeddings and shared KV, or with experts."""

from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from tiercel.errors import StartError
from tiercel.models.architectures.gemma import Gemma3
from tiercel.models.architectures.llama import SlidingWindowLlama
from tiercel.models.architectures.rope import RopeParameters
from tiercel.models.config import (
    AttentionConfig,
    DenseMlpConfig,
    ImageInputConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    RopeConfig,
    RouterConfig,
    TensorNames,
)
from tiercel.models.files import require_values

_LAYER = "layers.{layer}."
_EXPERT = _LAYER + "experts.{expert}."
_LayerIndex = Annotated[str, msgspec.Meta(pattern="^[0-9]{1,8}$")]


class _RopeParametersByLayerType(msgspec.Struct):
    full_attention: RopeParameters
    sliding_attention: RopeParameters | None = None


_DEFAULT_ROPE = _RopeParametersByLayerType(
    RopeParameters(rope_type="proportional", partial_rotary_factor=0.25)
)


class _LayerOverrides(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(SlidingWindowLlama):
    tensor_names = Gemma3.tensor_names | {
        "residual_scale": (_LAYER + "layer_scalar",),
        "per_layer_embeddings": ("embed_tokens_per_layer",),
        "per_layer_projection": ("per_layer_model_projection",),
        "per_layer_norm": ("per_layer_projection_norm",),
        "per_layer_gate_proj": (_LAYER + "per_layer_input_gate",),
        "per_layer_down_proj": (_LAYER + "per_layer_projection",),
        "per_layer_output_norm": (_LAYER + "post_per_layer_input_norm",),
        "router_norm": (_LAYER + "router.scale",),
        "router": (_LAYER + "router.proj",),
        "expert_scales": (_LAYER + "router.per_expert_scale",),
        "expert_norm": (_LAYER + "pre_feedforward_layernorm_2",),
        "expert_gate_up_proj": (_EXPERT + "gate_proj", _EXPERT + "up_proj"),
        "expert_down_proj": (_EXPERT + "down_proj",),
        "expert_output_norm": (_LAYER + "post_feedforward_layernorm_2",),
        "shared_gate_up_proj": Gemma3.tensor_names["gate_up_proj"],
        "shared_down_proj": Gemma3.tensor_names["down_proj"],
        "shared_output_norm": (_LAYER + "post_feedforward_layernorm_1",),
    }

    vocab_size: PositiveInt = 262144
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 30
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    # Recent versions of transformers save this instead of the two fields above.
    per_layer_config: dict[_LayerIndex, _LayerOverrides] | None = None
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    sliding_window: PositiveInt | None = 512
    rope_parameters: _RopeParametersByLayerType | None = None  # type: ignore[assignment]
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    vocab_size_per_layer_input: NonNegativeInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    pad_token_id: NonNegativeInt | None = 0
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        self.hidden_act = "silu"  # Gemma reads only hidden_activation.
        require_values(self, hidden_activation="gelu_pytorch_tanh", rope_scaling=None)
        if self.use_bidirectional_attention != "vision":  # That value does not affect text.
            require_values(self, use_bidirectional_attention=None)
        if self.hidden_size_per_layer_input:
            require_values(self, vocab_size_per_layer_input=self.vocab_size)
        config = super().build_config(requested_length)
        layout = replace(
            config.checkpoint,
            tensor_names=config.checkpoint.tensor_names | _list_partial_qkv_names(config),
            norm_scales={"router_norm": self.hidden_size**-0.5},
            unused_names=tuple(  # Early versions of transformers created them in shared layers.
                name.format(layer=self.num_hidden_layers - 1 - offset)
                for offset in range(self.num_kv_shared_layers)
                for name in self.tensor_names["qkv_proj"][1:]
            ),
        )
        images = ImageInputConfig(
            bidirectional_layers="sliding_window" if self.use_bidirectional_attention else "none",
            pad_token_id=self.pad_token_id or 0,
        )
        return replace(
            config,
            images=images,
            checkpoint=layout,
            embedding_scale=self.hidden_size**0.5,
            per_layer_input_size=self.hidden_size_per_layer_input or 0,
            logit_softcap=self.final_logit_softcapping or 0,
        )

    def get_rope_parameters(self) -> RopeParameters:
        return RopeParameters()  # build_attention() replaces this with the layer's own.

    def get_sliding_window(self, index: int) -> int:
        """The last layer has full attention, whatever `layer_types` says."""
        return super().get_sliding_window(index) * (index < self.num_hidden_layers - 1)

    def is_sliding_by_default(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def build_layer(self, index: int, rope: RopeConfig) -> LayerConfig:
        layer = super().build_layer(index, rope)
        return replace(layer, has_output_norms=True, has_residual_scale=True)

    def build_attention(self, index: int, rope: RopeConfig) -> AttentionConfig:
        attention, overrides = super().build_attention(index, rope), self._get_overrides(index)
        head_size = overrides.head_dim or attention.head_size
        return replace(
            attention,
            kv_heads=overrides.num_key_value_heads or attention.kv_heads,
            head_size=head_size,
            rope=self._build_layer_rope(head_size, is_sliding=attention.sliding_window > 0),
            scale=head_size**0.5,  # The scores are not divided by it.
            has_qk_norm=True,
            has_value_norm=True,
            uses_keys_as_values=self.attention_k_eq_v and not attention.sliding_window,
            kv_source_layer=self._find_kv_source_layer(index),
        )

    def build_mlp(self, index: int) -> MlpConfig:
        is_wide = self.use_double_wide_mlp and self._find_kv_source_layer(index) is not None
        size = self.intermediate_size * (2 if is_wide else 1)
        dense = DenseMlpConfig(intermediate_size=size, activation="geglu")
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise StartError(
                "enable_moe_block requires num_experts, top_k_experts and moe_intermediate_size"
            )
        return MoeConfig(
            router=RouterConfig(
                expert_count=self.num_experts, experts_per_token=self.top_k_experts
            ),
            expert=replace(dense, intermediate_size=self.moe_intermediate_size),
            shared_expert=dense,
            has_expert_scales=True,
            has_branch_norms=True,
        )

    def _get_overrides(self, index: int) -> _LayerOverrides:
        if self.per_layer_config is not None:  # Its keys may have leading zeros.
            matches = (value for key, value in self.per_layer_config.items() if int(key) == index)
            return next(matches, _LayerOverrides())
        if self.get_sliding_window(index):
            return _LayerOverrides()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _LayerOverrides(self.global_head_dim, kv_heads)

    def _build_layer_rope(self, head_size: int, is_sliding: bool) -> RopeConfig:
        by_type = self.rope_parameters or _DEFAULT_ROPE
        parameters = by_type.sliding_attention if is_sliding else by_type.full_attention
        parameters = parameters or RopeParameters()
        if parameters.scaling_type != "proportional" and parameters.partial_rotary_factor:
            require_values(parameters, partial_rotary_factor=1)
        if parameters.scaling_type == "longrope":  # Its factors would depend on the length.
            raise StartError("rope_type 'longrope' is not supported for this architecture")
        return parameters.build_rope(
            rotary_size=head_size,
            default_theta=10_000 if is_sliding else 1_000_000,
            original_length=self._get_original_length(parameters),
            max_length=self.max_position_embeddings,
            is_long=False,
        )

    def _find_kv_source_layer(self, index: int) -> int | None:
        """A shared layer reads the last layer of its type that has keys and values."""
        first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if index < first_shared:
            return None
        for source in reversed(range(first_shared)):
            if self.get_sliding_window(source) == self.get_sliding_window(index):
                return source
        raise StartError(
            f"num_kv_shared_layers {self.num_kv_shared_layers} leaves no layer whose keys and "
            f"values layer {index} can read"
        )


def _list_partial_qkv_names(config: ModelConfig) -> TensorNames:
    """Return the sources of qkv_proj in the layers that have no v_proj, or no k_proj either."""
    names, partial_names = config.checkpoint.tensor_names["qkv_proj"], {}
    for index, layer in enumerate(config.layers):
        assert isinstance(layer.mixer, AttentionConfig)
        if layer.mixer.kv_source_layer is not None:
            partial_names[f"layers.{index}.qkv_proj"] = names[:1]
        elif layer.mixer.uses_keys_as_values:
            partial_names[f"layers.{index}.qkv_proj"] = names[:2]
    return partial_names


class Gemma4Unified(Gemma4):
    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt | None = 1024
    use_bidirectional_attention: Literal["all", "vision"] | None = "vision"

    def build_config(self, requested_length: int) -> ModelConfig:
        # The model has neither feature, so transformers ignores these fields.
        self.hidden_size_per_layer_input, self.enable_moe_block = 0, False
        return super().build_config(requested_length)


class Gemma4Multimodal(msgspec.Struct):
    """The text model of a multimodal checkpoint."""

    text_config: Gemma4
    tie_word_embeddings: bool = True

    def build_config(self, requested_length: int) -> ModelConfig:
        is_tied = self.tie_word_embeddings and self.text_config.tie_word_embeddings
        return replace(self.text_config, tie_word_embeddings=is_tied).build_config(requested_length)


class Gemma4UnifiedMultimodal(Gemma4Multimodal):
    text_config: Gemma4Unified
