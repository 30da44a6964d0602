"""BERT and RoBERTa encoders."""

from typing import Annotated, Any, ClassVar

import msgspec

from tiercel.errors import StartError
from tiercel.models.config import (
    CheckpointLayout,
    ClassifierConfig,
    DenseMlpConfig,
    LayerConfig,
    ModelConfig,
    PositiveInt,
    TensorNames,
    build_biased_attention,
)
from tiercel.models.files import require_values

_LAYER = "encoder.layer.{layer}."
# The engine applies a norm before each sublayer. In a post-norm model, that is the norm which the
# checkpoint places after the preceding sublayer.
_TENSOR_NAMES: TensorNames = {
    "embed_tokens": ("embeddings.word_embeddings",),
    "position_embeddings": ("embeddings.position_embeddings",),
    "token_type_embeddings": ("embeddings.token_type_embeddings",),
    "layers.0.mixer_norm": ("embeddings.LayerNorm",),
    "mixer_norm": ("encoder.layer.{previous_layer}.output.LayerNorm",),
    "qkv_proj": tuple(f"{_LAYER}attention.self.{part}" for part in ("query", "key", "value")),
    "o_proj": (_LAYER + "attention.output.dense",),
    "mlp_norm": (_LAYER + "attention.output.LayerNorm",),
    "gate_up_proj": (_LAYER + "intermediate.dense",),
    "down_proj": (_LAYER + "output.dense",),
}


def require_one_label(id2label: dict[str, Any]) -> None:
    if len(id2label) != 1:
        raise StartError(
            f"id2label has {len(id2label)} labels; a classifier is served only as a reranker, "
            "which has one label"
        )


class Bert(msgspec.Struct):
    classifier: ClassVar[ClassifierConfig | None] = None

    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: str = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    id2label: dict[str, Any] = {}

    @property
    def position_offset(self) -> int:
        return 0

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self, hidden_act="gelu", position_embedding_type="absolute")
        require_values(self, is_decoder=False)
        if self.classifier:
            require_one_label(self.id2label)
        final_norm_name = f"encoder.layer.{self.num_hidden_layers - 1}.output.LayerNorm"
        layer = LayerConfig(
            mixer=build_biased_attention(self.hidden_size, self.num_attention_heads),
            mlp=DenseMlpConfig(
                intermediate_size=self.intermediate_size, activation="gelu", has_bias=True
            ),
        )
        position_count = self.max_position_embeddings - self.position_offset
        return ModelConfig(
            checkpoint=CheckpointLayout(
                tensor_names=_TENSOR_NAMES | {"final_norm": (final_norm_name,)},
                classifier=self.classifier,
                position_offset=self.position_offset,
            ),
            layers=(layer,) * self.num_hidden_layers,
            hidden_size=self.hidden_size,
            vocab_size=self.vocab_size,
            max_model_len=position_count,
            is_encoder=True,
            norm_epsilon=self.layer_norm_eps,
            use_layer_norm=True,
            is_post_norm=True,
            position_count=position_count,
            token_type_count=self.type_vocab_size,
        )


class BertReranker(Bert):
    classifier = ClassifierConfig(dense_name="pooler.dense", output_name="classifier")


class Roberta(Bert):
    pad_token_id: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 1

    @property
    def position_offset(self) -> int:
        return self.pad_token_id + 1


class RobertaReranker(Roberta):
    classifier = ClassifierConfig(dense_name="classifier.dense", output_name="classifier.out_proj")
