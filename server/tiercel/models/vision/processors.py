"""Selects a checkpoint's image processor, and reads its configuration files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from tiercel.errors import StartError
from tiercel.models.files import read_json, require_values
from tiercel.models.vision import gemma_processors as gemma
from tiercel.models.vision import idefics3_processor as idefics3
from tiercel.models.vision import qwen_processor as qwen
from tiercel.models.vision.processor import ImageProcessor, PixelConfig


class _Family(NamedTuple):
    create_processor: Callable[[Any, Any, tokenizers.Tokenizer], ImageProcessor]
    pixel_schema: type[PixelConfig]
    model_schema: type[msgspec.Struct]  # of config.json


_FAMILIES = {
    "idefics3": _Family(
        idefics3.Idefics3Processor, idefics3.Idefics3PixelConfig, idefics3.Idefics3ModelConfig
    ),
    "gemma3": _Family(gemma.Gemma3Processor, gemma.Gemma3PixelConfig, gemma.Gemma3ModelConfig),
    "gemma4": _Family(gemma.Gemma4Processor, gemma.Gemma4PixelConfig, gemma.Gemma4ModelConfig),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"),
        _Family(qwen.QwenProcessor, qwen.QwenPixelConfig, qwen.QwenModelConfig),
    ),
}


def read_image_processor(directory: Path, tokenizer: tokenizers.Tokenizer) -> ImageProcessor | None:
    """Return None for a model without a vision tower. Raises StartError for an unsupported one."""
    model_fields = read_json(directory / "config.json", dict[str, Any], optional=True)
    if not model_fields.get("vision_config"):
        return None
    if error_message := model_fields.get("mmproj_error"):  # see gguf/unpack.py
        raise StartError(error_message)
    model_type = model_fields.get("model_type", "")
    if (family := _FAMILIES.get(model_type)) is None:
        raise StartError(f"image input is not supported for model_type {model_type!r}")
    try:
        config = msgspec.convert(_read_pixel_fields(directory), family.pixel_schema)
        model_config = msgspec.convert(model_fields, family.model_schema)
    except msgspec.ValidationError as error:
        raise StartError(f"the image processor's configuration is not valid: {error}") from None
    require_values(config, do_resize=True)
    return family.create_processor(config, model_config, tokenizer)


def _read_pixel_fields(directory: Path) -> dict[str, Any]:
    """Transformers 5 nests the fields in processor_config.json. A null selects the default."""
    combined = read_json(directory / "processor_config.json", dict[str, Any], optional=True)
    nested = msgspec.convert(combined.get("image_processor"), dict[str, Any] | None)
    fields = nested or read_json(directory / "preprocessor_config.json", dict[str, Any])
    return {name: value for name, value in fields.items() if value is not None}
