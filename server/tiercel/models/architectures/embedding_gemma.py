"""Gemma 3 without an output layer. With bidirectional attention, this is EmbeddingGemma."""

from msgspec.structs import replace

from tiercel.models.architectures.gemma import Gemma3
from tiercel.models.config import ImageInputConfig, ModelConfig


class EmbeddingGemma(Gemma3):
    def build_config(self, requested_length: int) -> ModelConfig:
        if not self.use_bidirectional_attention:
            return super().build_config(requested_length)
        # The config gives the width of a window that is centered on its token.
        window = self.sliding_window and self.sliding_window // 2 + 1
        decoder = replace(
            self, use_bidirectional_attention=False, is_causal=True, sliding_window=window
        )
        config = decoder.build_config(requested_length)
        tensor_names = dict(config.checkpoint.tensor_names)
        del tensor_names["lm_head"]
        layout = replace(config.checkpoint, tensor_names=tensor_names)
        return replace(config, checkpoint=layout, is_encoder=True, images=ImageInputConfig())
