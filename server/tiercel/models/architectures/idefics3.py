"""The text model of Idefics3 and SmolVLM, which is Llama."""

import msgspec
from msgspec.structs import replace

from tiercel.models.architectures.llama import Llama
from tiercel.models.config import ModelConfig
from tiercel.models.files import require_values


class _LlamaText(Llama):
    model_type: str = "llama"


class Idefics3(msgspec.Struct):
    text_config: _LlamaText
    tie_word_embeddings: bool = False

    def build_config(self, requested_length: int) -> ModelConfig:
        require_values(self.text_config, model_type="llama")
        text = replace(self.text_config, tie_word_embeddings=self.tie_word_embeddings)
        return text.build_config(requested_length)
