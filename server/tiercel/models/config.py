"""An architecture as data: the sizes and features of each layer, and its names in a checkpoint.

pyext/weights.cpp converts these structs, by field name, to those of csrc/model/config.h. They are
also hashed into the key of the packed file.
"""

from typing import Annotated, Literal

import msgspec

from tiercel.models.quantization.scheme import QuantizationConfig

PositiveInt = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=2**24)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
Activation = Literal["swiglu", "clamped_swiglu", "geglu", "exact_geglu", "gelu", "gelu_tanh"]
TensorNames = dict[str, tuple[str, ...]]


class RopeConfig(msgspec.Struct, frozen=True):
    frequencies: tuple[float, ...]  # radians per position, for each rotated pair
    magnitude: float
    # For M-RoPE, the position that each pair uses: 0 for time, 1 for the row, 2 for the column.
    axes: tuple[int, ...] = ()


class PositionScale(msgspec.Struct, frozen=True):
    """Multiplies the query at position p by 1 + beta * ln(1 + p // interval)."""

    beta: float
    interval: int


class AttentionConfig(msgspec.Struct, frozen=True, kw_only=True, tag="attention"):
    query_heads: int
    kv_heads: int
    head_size: int
    sliding_window: int = 0  # A query sees keys at a smaller distance; 0 for all.
    rope: RopeConfig | None = None
    scale: float = 1  # multiplies the scores, as does 1 / sqrt(head_size)
    has_qk_norm: bool = False
    has_qkv_bias: bool = False
    has_output_bias: bool = False
    has_sinks: bool = False  # If so, each head's softmax includes a learned score with no value.
    position_scale: PositionScale | None = None
    has_value_norm: bool = False  # an RMS norm of each value head, which has no weight
    uses_keys_as_values: bool = False  # If so, the keys before their norm are also the values.
    kv_source_layer: int | None = None  # an earlier layer whose keys and values this one reads
    has_output_gate: bool = False  # If so, a sigmoid gate multiplies each value of the output.


def build_biased_attention(hidden_size: int, head_count: int) -> AttentionConfig:
    """Return the multi-head attention of BERT and GPT-2, whose projections all have biases."""
    return AttentionConfig(
        query_heads=head_count,
        kv_heads=head_count,
        head_size=hidden_size // head_count,
        has_qkv_bias=True,
        has_output_bias=True,
    )


class DeltaNetConfig(msgspec.Struct, frozen=True, kw_only=True, tag="delta_net"):
    """Gated DeltaNet, which csrc/backends/recurrent_ops.h defines."""

    key_heads: int
    value_heads: int
    key_head_size: int
    value_head_size: int
    kernel_size: int  # of the convolution, in tokens


class ShortConvConfig(msgspec.Struct, frozen=True, kw_only=True, tag="short_conv"):
    """A causal depthwise convolution of hidden_size channels, between two multiplicative gates."""

    kernel_size: int
    has_bias: bool = False  # in the convolution and in both projections


MixerConfig = AttentionConfig | DeltaNetConfig | ShortConvConfig


class DenseMlpConfig(msgspec.Struct, frozen=True, kw_only=True, tag="dense"):
    intermediate_size: int
    activation: Activation
    has_bias: bool = False


class RouterConfig(msgspec.Struct, frozen=True, kw_only=True):
    """RouterParams in csrc/backends/expert_ops.h documents the fields."""

    expert_count: int
    experts_per_token: int
    use_sigmoid: bool = False
    renormalize: bool = True
    scale: float = 1
    group_count: int = 1
    groups_per_token: int = 1


class MoeConfig(msgspec.Struct, frozen=True, kw_only=True, tag="moe"):
    """A mixture of experts: each token runs the few dense MLPs that its router logits select."""

    router: RouterConfig
    expert: DenseMlpConfig
    shared_expert: DenseMlpConfig | None = None  # Every token runs it.
    has_router_bias: bool = False  # in the logits
    has_selection_bias: bool = False  # affects which experts are selected, but not their weights
    has_expert_scales: bool = False  # multiply the weights of the selected experts
    has_branch_norms: bool = False  # MoeConfig in csrc/model/config.h documents it.
    # If so, the shared expert's weight is not 1, but the sigmoid of an extra router logit.
    has_shared_expert_gate: bool = False


MlpConfig = DenseMlpConfig | MoeConfig


class LayerConfig(msgspec.Struct, frozen=True, kw_only=True):
    mixer: MixerConfig  # the sublayer that combines information across tokens
    mlp: MlpConfig
    has_output_norms: bool = False  # If so, each sublayer's output is normalized too.
    has_residual_scale: bool = False  # If so, a learned scalar multiplies the layer's result.


class ClassifierConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A reranker's layers after pooling: dense, activation, an optional layer norm, and output."""

    dense_name: str
    norm_name: str | None = None
    output_name: str
    pooling_mode: Literal["cls", "mean"] = "cls"
    activation: Literal["gelu", "silu", "tanh"] = "tanh"
    has_dense_bias: bool = True


class VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    """VisionConfig in csrc/model/layers/vision_weights.h documents the fields."""

    patch_input_size: int
    merge_size: int
    output_size: int
    has_patch_bias: bool = False
    has_final_norm: bool = False
    pool_scale: float = 0
    has_standardization: bool = False
    has_merger_mlp: bool = False
    has_clipping: bool = False
    deepstack_layers: tuple[int, ...] = ()


class CheckpointLayout(msgspec.Struct, frozen=True, kw_only=True):
    """How a checkpoint stores the tensors of the tensor table."""

    # For each engine tensor, its names in the checkpoint without `.weight` or `.bias`. A fused
    # matrix has one name for each part, or a single name if the checkpoint fuses it too. A key is
    # either a role (`o_proj`), or a full name (`layers.0.o_proj`), which takes precedence. A value
    # may contain `{layer}`, `{previous_layer}` and `{expert}`. A vector's name is complete.
    tensor_names: TensorNames
    classifier: ClassifierConfig | None = None
    has_norm_bias: bool = True  # whether its layer norms have one; an RMS norm never does
    # By role, for a matrix whose first source alternates between several kinds of rows: the number
    # of consecutive rows of each kind. The engine takes all the rows of one kind, then the next.
    interleaved_rows: dict[str, tuple[int, ...]] = {}
    norm_weight_offset: float = 0  # is added to the weight of every norm but gated_norm
    norm_scales: dict[str, float] = {}  # by role: multiplies the weight of a norm
    unused_names: tuple[str, ...] = ()  # matrices that an adapter may change, to no effect
    omits_lm_head: bool = False  # If so, a decoder was saved without its output layer.
    position_offset: int = 0  # unused rows at the start of position_embeddings
    is_transposed: bool = False  # If so, the layers' matrices are stored as [columns, rows].
    quantization: QuantizationConfig | None = None


class ImageInputConfig(msgspec.Struct, frozen=True, kw_only=True):
    """How a decoder treats the tokens of an image, besides the M-RoPE of RopeConfig.axes."""

    # The layers in which they also attend to the later tokens of their image.
    bidirectional_layers: Literal["none", "sliding_window", "all"] = "none"
    deepstack_layer_count: int = 0  # This many first layers each add a feature to their output.
    pad_token_id: int = 0  # selects their per-layer embeddings


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    checkpoint: CheckpointLayout
    layers: tuple[LayerConfig, ...]
    hidden_size: int
    vocab_size: int
    max_model_len: int
    is_encoder: bool = False  # If so, attention is bidirectional and there is no lm_head.
    vision: VisionConfig | None = None  # If set, this is a vision encoder, with no vocabulary.
    norm_epsilon: float
    use_layer_norm: bool = False  # instead of RMS norm
    is_post_norm: bool = False  # If so, a norm's output replaces the residual.
    has_embedding_norm: bool = False  # If so, that holds for the first layer's mixer_norm.
    embedding_scale: float = 1
    position_count: int = 0  # rows of the learned position_embeddings, if there are any
    token_type_count: int = 0  # rows of token_type_embeddings, if there are any
    per_layer_input_size: int = 0  # columns of per_layer_embeddings for each layer; 0 for none
    images: ImageInputConfig = ImageInputConfig()
    logit_softcap: float = 0  # If not 0, a logit x becomes softcap * tanh(x / softcap).
    has_mtp_head: bool = False  # If so, the last of `layers` belongs to it; see models/mtp.py.
    # The storage that the precision selects. Packing may widen it.
    formats: dict[str, str] = {}  # by tensor name, for each matrix and embedding table
    use_16bit_keys: bool = False

    @property
    def own_layer_count(self) -> int:
        return len(self.layers) - self.has_mtp_head

    @property
    def has_lm_head(self) -> bool:
        return not (self.is_encoder or self.checkpoint.omits_lm_head)

    @property
    def has_tied_embeddings(self) -> bool:
        names = self.checkpoint.tensor_names
        return names.get("lm_head") == names["embed_tokens"]
