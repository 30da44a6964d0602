"""ModernBERT: an encoder with rotary embeddings, in which most layers have a sliding window."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tiercel.errors import StartError, quote_text
from tiercel.models.architectures.bert import require_one_label
from tiercel.models.architectures.rope import RopeParameters
from tiercel.models.config import (
    Activation,
    AttentionConfig,
    CheckpointLayout,
    ClassifierConfig,
    DenseMlpConfig,
    LayerConfig,
    ModelConfig,
    PositiveFloat,
    PositiveInt,
    TensorNames,
)
from tiercel.models.files import require_values

_LayerType = Literal["full_attention", "sliding_attention"]

_GATED_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_geglu",
    "gelu_pytorch_tanh": "geglu",
    "silu": "swiglu",
}
_TENSOR_NAMES: TensorNames = {
    "embed_tokens": ("embeddings.tok_embeddings",),
    "layers.0.mixer_norm": ("embeddings.norm",),  # The first layer has no norm of its own.
    "mixer_norm": ("layers.{layer}.attn_norm",),
    "qkv_proj": ("layers.{layer}.attn.Wqkv",),
    "o_proj": ("layers.{layer}.attn.Wo",),
    "mlp_norm": ("layers.{layer}.mlp_norm",),
    "gate_up_proj": ("layers.{layer}.mlp.Wi",),
    "down_proj": ("layers.{layer}.mlp.Wo",),
    "final_norm": ("final_norm",),
}


class ModernBert(msgspec.Struct):
    vocab_size: PositiveInt = 50368
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 1152
    num_hidden_layers: PositiveInt = 22
    num_attention_heads: PositiveInt = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: PositiveInt = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: PositiveInt = 128  # the width of the window, which is centered on its token
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[_LayerType] | None = None
    global_rope_theta: PositiveFloat = 160_000
    local_rope_theta: PositiveFloat = 10_000
    rope_parameters: dict[_LayerType, RopeParameters | None] | None = None
    rope_scaling: dict[str, Any] | None = None

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, rope_scaling=None)
        if self.hidden_activation not in _GATED_ACTIVATIONS:
            raise StartError(
                f"hidden_activation {quote_text(self.hidden_activation)} is not supported"
            )
        mlp = DenseMlpConfig(
            intermediate_size=self.intermediate_size,
            activation=_GATED_ACTIVATIONS[self.hidden_activation],
            has_bias=self.mlp_bias,
        )
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=_TENSOR_NAMES, has_norm_bias=self.norm_bias),
            layers=tuple(
                LayerConfig(mixer=self._build_attention(layer_type), mlp=mlp)
                for layer_type in self._list_layer_types()
            ),
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_model_len=self.max_position_embeddings,
            is_encoder=True,
            norm_epsilon=self.norm_eps,
            use_layer_norm=True,
            has_embedding_norm=True,
        )

    def _list_layer_types(self) -> list[_LayerType]:
        layer_types: list[_LayerType] = self.layer_types or [
            "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        if len(layer_types) != self.num_hidden_layers:
            raise StartError(
                f"layer_types has {len(layer_types)} entries, but num_hidden_layers is "
                f"{self.num_hidden_layers}"
            )
        return layer_types

    def _build_attention(self, layer_type: _LayerType) -> AttentionConfig:
        is_sliding = layer_type == "sliding_attention"
        head_size, length = (
            self.hidden_size // self.num_attention_heads,
            self.max_position_embeddings,
        )
        parameters = (self.rope_parameters or {}).get(layer_type) or RopeParameters()
        require_values(parameters, partial_rotary_factor=None, long_factor=[])
        return AttentionConfig(
            query_heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_size=head_size,
            sliding_window=self.local_attention // 2 + 1 if is_sliding else 0,
            rope=parameters.build_rope(
                rotary_size=head_size,
                default_theta=self.local_rope_theta if is_sliding else self.global_rope_theta,
                original_length=parameters.original_max_position_embeddings or length,
                max_length=length,
                is_long=False,
            ),
            has_qkv_bias=self.attention_bias,
            has_output_bias=self.attention_bias,
        )


class ModernBertReranker(ModernBert):
    id2label: dict[str, Any] = {}
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu", "silu", "tanh"] = "gelu"
    classifier_bias: bool = False

    def build_config(self, requested_length: int) -> ModelConfig:
        require_one_label(self.id2label)
        config = super().build_config(requested_length)
        classifier = ClassifierConfig(
            dense_name="head.dense",
            norm_name="head.norm",
            output_name="classifier",
            pooling_mode=self.classifier_pooling,
            activation=self.classifier_activation,
            has_dense_bias=self.classifier_bias,
        )
        return replace(config, checkpoint=replace(config.checkpoint, classifier=classifier))
