"""Reads config.json as a ModelConfig. A feature that the engine lacks is rejected by name.

Each architecture is a struct with the fields and the defaults of its class in transformers.
"""

from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from tiercel.errors import StartError, quote_text
from tiercel.models.architectures import (
    bert,
    embedding_gemma,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llama,
    ministral3,
    modernbert,
    moe,
    qwen_hybrid,
    qwen_vl,
)
from tiercel.models.config import ModelConfig
from tiercel.models.files import read_json
from tiercel.models.gguf_index import read_gguf_index
from tiercel.models.mtp import add_mtp_head, has_mtp_head
from tiercel.models.precision import assign_formats
from tiercel.models.quantization.methods import read_quantization_config


class _Architecture(Protocol):
    def build_config(self, requested_length: int) -> ModelConfig: ...


_DECODERS: dict[str, type[_Architecture]] = {
    "Llama": llama.Llama,
    "Mistral": llama.Mistral,
    "Ministral": llama.Mistral,
    "Ministral3": ministral3.Ministral3,
    "Qwen2": llama.Qwen2,
    "Qwen3": llama.Qwen3,
    "Gemma3": gemma.Gemma3,
    "Gemma4": gemma4.Gemma4,
    "Gemma4Unified": gemma4.Gemma4Unified,
    "Phi3": llama.Phi3,
    "SmolLM3": llama.SmolLM3,
    "Granite": granite.Granite,
    "GraniteMoe": granite.GraniteMoe,
    "Mixtral": moe.Mixtral,
    "Qwen3Moe": moe.Qwen3Moe,
    "Glm4Moe": moe.Glm4Moe,
    "GptOss": gpt_oss.GptOss,
    "Qwen3_5": qwen_hybrid.Qwen35,
    "Qwen3_5Moe": qwen_hybrid.Qwen35Moe,
    "Qwen3Next": qwen_hybrid.Qwen3Next,
    "Lfm2": lfm2.Lfm2,
    "Lfm2Moe": lfm2.Lfm2Moe,
}
_ENCODERS: dict[str, type[_Architecture]] = {
    "Bert": bert.Bert,
    "XLMRoberta": bert.Roberta,
    "Roberta": bert.Roberta,
    "ModernBert": modernbert.ModernBert,
}
_RERANKERS: dict[str, type[_Architecture]] = {
    "Bert": bert.BertReranker,
    "XLMRoberta": bert.RobertaReranker,
    "Roberta": bert.RobertaReranker,
    "ModernBert": modernbert.ModernBertReranker,
}
_ARCHITECTURES: dict[str, type[_Architecture]] = {
    **{f"{family}ForCausalLM": schema for family, schema in _DECODERS.items()},
    "Qwen3Model": llama.Qwen3,  # Qwen3-Embedding, as sentence-transformers saves it
    "Gemma3ForConditionalGeneration": gemma.Gemma3WithVision,
    "Gemma4ForConditionalGeneration": gemma4.Gemma4Multimodal,
    "Gemma4UnifiedForConditionalGeneration": gemma4.Gemma4UnifiedMultimodal,
    "Mistral3ForConditionalGeneration": ministral3.Mistral3WithVision,
    "Gemma3TextModel": embedding_gemma.EmbeddingGemma,
    "Qwen3_5ForConditionalGeneration": qwen_hybrid.Qwen35WithVision,
    "Qwen3_5MoeForConditionalGeneration": qwen_hybrid.Qwen35MoeWithVision,
    "Qwen3VLForConditionalGeneration": qwen_vl.Qwen3Vl,
    "Idefics3ForConditionalGeneration": idefics3.Idefics3,
    "SmolVLMForConditionalGeneration": idefics3.Idefics3,
    "Lfm2VlForConditionalGeneration": lfm2.Lfm2WithVision,
    "GPT2LMHeadModel": gpt2.Gpt2,
    **{f"{family}Model": schema for family, schema in _ENCODERS.items()},
    **{f"{family}ForMaskedLM": schema for family, schema in _ENCODERS.items()},
    **{f"{family}ForSequenceClassification": schema for family, schema in _RERANKERS.items()},
}


class _CommonFields(msgspec.Struct):
    model_type: str = ""
    architectures: list[str] | None = None


def read_model_config(
    directory: Path, precision: str = "auto", requested_length: int = 0, *, use_mtp: bool = False
) -> ModelConfig:
    """Return the model's config. `requested_length` is the value of --context, or 0."""
    path = directory / "config.json"
    fields = read_json(path, _CommonFields)
    name = (fields.architectures or [fields.model_type])[0]
    if name not in _ARCHITECTURES:
        raise StartError(
            f"the architecture {quote_text(name)} is not supported; "
            f"supported families: {', '.join([*_DECODERS, 'GPT2', *_ENCODERS])}"
        )
    config, gguf_formats = (
        read_json(path, _ARCHITECTURES[name]).build_config(requested_length),
        None,
    )
    if use_mtp and has_mtp_head(directory, name):
        config = add_mtp_head(config)
    if quantization := read_quantization_config(directory):
        if config.checkpoint.is_transposed:
            raise StartError(f"quantization_config is not supported for {name}")
        config = replace(config, checkpoint=replace(config.checkpoint, quantization=quantization))
    if index := read_gguf_index(directory):
        # The GGUF converter has already added the offset and transposed the matrices.
        layout = replace(config.checkpoint, norm_weight_offset=0, is_transposed=False)
        config = replace(config, checkpoint=layout)
        gguf_formats = {name: tensor.grid_format for name, tensor in index.tensors.items()}
    return assign_formats(config, precision, gguf_formats)
