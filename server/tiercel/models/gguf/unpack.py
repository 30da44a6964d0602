"""Writes the model directory that represents a GGUF file."""

import json
import re
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gguf
import msgspec
from tokenizers import Tokenizer

from tiercel._engine import TensorKind
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.config import AttentionConfig, ModelConfig
from tiercel.models.gguf.config import INTERLEAVED_ROPE_ARCHITECTURES, convert_config
from tiercel.models.gguf.encoders import extract_head_tensors, write_modules
from tiercel.models.gguf.header import read_header
from tiercel.models.gguf.hybrid import HYBRID_CLASSES, restore_hybrid_tensors
from tiercel.models.gguf.mmproj import ConvertedMmproj, convert_mmproj
from tiercel.models.gguf.mtp import find_mtp_tensors
from tiercel.models.gguf.tensor_scales import fold_tensor_scales
from tiercel.models.gguf.tokenizer import build_tokenizer
from tiercel.models.gguf_index import INDEX_FILE_NAME, GgufIndex, GgufTensor
from tiercel.models.mtp import add_mtp_head
from tiercel.models.tensor_table import MTP_LAYER_PREFIX, TensorSpec, list_tensors

# [experts, rows, columns], or [experts, rows] for a bias. Gate rows precede up rows.
_STACKED_TENSOR = re.compile(
    r"(?P<block>blk\.\d+)\.ffn_(?P<projection>gate_up|gate|up|down)_exps\.(?P<suffix>weight|bias)"
)
_SAMPLING_FIELDS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def unpack_gguf(files: list[Path], directory: Path, mmproj_path: Path | None = None) -> None:
    """Unpack the metadata of `files`, the shards of one model. Raises StartError.

    If `mmproj_path` cannot be used, config.json gives the reason, and the model serves text.
    """
    try:
        metadata, tensors = read_gguf_files(files)
        architecture = metadata["general.architecture"]
        all_tensors = dict(tensors)  # convert_config() removes some.
        hf_config = convert_config(architecture, metadata, tensors)
        tokenizer, tokenizer_config, stop_token_ids = build_tokenizer(metadata)
    except StartError:
        raise
    except Exception as error:  # The libraries raise arbitrary exceptions for a corrupt file.
        raise StartError(f"the file is damaged, incomplete or not GGUF: {error!r:.200}") from None
    generation_config = {"eos_token_id": stop_token_ids} | {
        name: metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_FIELDS.items()
    }
    generation_config["suppress_tokens"] = metadata.get("tokenizer.ggml.suppress_tokens")
    vision_tensors = {}
    if mmproj_path:
        mmproj = _read_mmproj(mmproj_path, architecture, hf_config, tokenizer)
        hf_config |= mmproj.model_fields
        (directory / "preprocessor_config.json").write_text(json.dumps(mmproj.preprocessor_fields))
        vision_tensors = mmproj.tensors
    (directory / "config.json").write_text(json.dumps(hf_config))
    (directory / "generation_config.json").write_text(json.dumps(generation_config))
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)

    config = read_model_config(directory)
    renamed = extract_head_tensors(tensors, config.hidden_size) if config.is_encoder else {}
    if config.is_encoder and not config.checkpoint.classifier:
        write_modules(directory, metadata.get(f"{architecture}.pooling_type"), tensors)
    if mtp_tensors := find_mtp_tensors(architecture, len(config.layers), all_tensors):
        config = add_mtp_head(config)
        renamed |= mtp_tensors[0]
        tensors |= mtp_tensors[1]
    if architecture in HYBRID_CLASSES:
        renamed |= restore_hybrid_tensors(architecture, config, tensors)
    renamed |= _rename_tensors(architecture, config, tensors)
    for tensor in {tensor.ggml_type: tensor for tensor in renamed.values()}.values():
        tensor[:1]  # This raises StartError for a type that cannot be dequantized.
    paths = [*files, mmproj_path] if vision_tensors else files
    index = GgufIndex(list(map(str, paths)), renamed | vision_tensors)
    (directory / INDEX_FILE_NAME).write_bytes(msgspec.json.encode(index))


def _read_mmproj(
    path: Path, architecture: str, text_config: dict[str, Any], tokenizer: Tokenizer
) -> ConvertedMmproj:
    try:
        return convert_mmproj(*read_gguf_files([path]), architecture, text_config, tokenizer)
    except StartError as error:
        reason = str(error)
    except Exception as error:  # as in unpack_gguf()
        reason = f"the file is damaged, incomplete or not an mmproj file: {error!r:.200}"
    fields = {"vision_config": {"file": path.name}, "mmproj_error": f"{path.name}: {reason}"}
    return ConvertedMmproj(fields, {}, {})


def read_gguf_files(files: list[Path]) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    metadata: dict[str, Any] = {}
    tensors: dict[str, GgufTensor] = {}
    for path in files:
        header = read_header(str(path), path.stat().st_size, partial(_read_range, path))
        metadata |= header.metadata
        tensors |= header.tensors
    return metadata, tensors


def _read_range(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _rename_tensors(
    architecture: str, config: ModelConfig, tensors: dict[str, GgufTensor]
) -> dict[str, GgufTensor]:
    """Return `tensors` under their names in transformers. Raises StartError if one is unused."""
    [architecture_id] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, len(config.layers))
    has_interleaved_rope = architecture in INTERLEAVED_ROPE_ARCHITECTURES
    unused, renamed = fold_tensor_scales(_split_experts(tensors)), {}
    for spec in list_tensors(config):
        for source in spec.sources:
            name = source.name.replace(MTP_LAYER_PREFIX, f"layers.{spec.layer_index}.")
            gguf_name = _get_gguf_name(name_map, name, spec)
            head_size = 0
            if has_interleaved_rope and gguf_name.endswith(("attn_q", "attn_k")):
                attention = config.layers[spec.layer_index or 0].mixer
                assert isinstance(attention, AttentionConfig)
                head_size = attention.head_size
            for suffix in ("weight", "bias"):
                if tensor := unused.pop(f"{gguf_name}.{suffix}", None):
                    tensor = msgspec.structs.replace(tensor, interleaved_head_size=head_size)
                    is_complete_name = spec.kind is TensorKind.VECTOR
                    renamed[source.name if is_complete_name else f"{source.name}.{suffix}"] = tensor
    if unused:
        raise StartError(f"tensor {min(unused)} belongs to a feature that is not supported")
    return renamed


def _get_gguf_name(name_map: gguf.TensorNameMap, name: str, spec: TensorSpec) -> str:
    """Return the name that _split_experts() uses for a source, or else its tensor's name."""
    if spec.expert_index is not None:
        part = name.rpartition(".")[2].removesuffix("_proj")
        return f"blk.{spec.layer_index}.ffn_{part}_exps.{spec.expert_index}"
    candidates = (prefix + name.removesuffix("_bias") for prefix in ("model.", "transformer.", ""))
    return next(filter(None, map(name_map.get_name, candidates)), spec.name)


def _split_experts(tensors: dict[str, GgufTensor]) -> dict[str, GgufTensor]:
    """Return `tensors` with each stack of experts split, as in `blk.0.ffn_up_exps.7.weight`."""
    result = {}
    for name, tensor in tensors.items():
        if not (match := _STACKED_TENSOR.fullmatch(name)) or len(tensor.shape) < 2:
            result[name] = tensor
            continue
        parts = match["projection"].split("_")
        expert_count, rows, *columns = tensor.shape
        size = tensor.size // (expert_count * len(parts))
        for index, (expert, part) in enumerate(product(range(expert_count), parts)):
            expert_name = f"{match['block']}.ffn_{part}_exps.{expert}.{match['suffix']}"
            result[expert_name] = msgspec.structs.replace(
                tensor,
                offset=tensor.offset + index * size,
                size=size,
                shape=(rows // len(parts), *columns),
            )
    return result
