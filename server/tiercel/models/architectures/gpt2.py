"""GPT-2."""

import msgspec

from tiercel.models.config import (
    CheckpointLayout,
    DenseMlpConfig,
    LayerConfig,
    ModelConfig,
    PositiveInt,
    TensorNames,
    build_biased_attention,
)
from tiercel.models.files import require_values

_TENSOR_NAMES: TensorNames = {
    "embed_tokens": ("wte",),
    "position_embeddings": ("wpe",),
    "mixer_norm": ("h.{layer}.ln_1",),
    "qkv_proj": ("h.{layer}.attn.c_attn",),
    "o_proj": ("h.{layer}.attn.c_proj",),
    "mlp_norm": ("h.{layer}.ln_2",),
    "gate_up_proj": ("h.{layer}.mlp.c_fc",),
    "down_proj": ("h.{layer}.mlp.c_proj",),
    "final_norm": ("ln_f",),
}


class Gpt2(msgspec.Struct):
    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    add_cross_attention: bool = False
    tie_word_embeddings: bool = True

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, activation_function="gelu_new", add_cross_attention=False)
        require_values(self, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        intermediate_size = self.n_inner or 4 * self.n_embd
        layer = LayerConfig(
            mixer=build_biased_attention(self.n_embd, self.n_head),
            mlp=DenseMlpConfig(
                intermediate_size=intermediate_size, activation="gelu_tanh", has_bias=True
            ),
        )
        names = _TENSOR_NAMES | {"lm_head": ("wte" if self.tie_word_embeddings else "lm_head",)}
        return ModelConfig(
            checkpoint=CheckpointLayout(tensor_names=names, is_transposed=True),
            layers=(layer,) * self.n_layer,
            hidden_size=self.n_embd,
            vocab_size=self.vocab_size,
            max_model_len=self.n_positions,
            norm_epsilon=self.layer_norm_epsilon,
            use_layer_norm=True,
            position_count=self.n_positions,
        )
