"""Converts the metadata of an mmproj file, which holds the vision encoder of a GGUF model."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from tiercel.errors import StartError, quote_text
from tiercel.models.gguf_index import GgufTensor

Json = dict[str, Any]
Tensors = dict[str, GgufTensor]

_QWEN_PIXEL_RANGE = 2**16, 2**24  # that of Qwen3.5's checkpoints, which older files omit


class ConvertedMmproj(NamedTuple):
    model_fields: Json  # They extend the text model's config.json.
    preprocessor_fields: Json
    tensors: Tensors  # under their GGUF names; see vision/mmproj_tensors.py


class _Sources(NamedTuple):
    fields: Json  # the file's metadata, without the prefix `clip.vision.`
    tensors: Tensors
    text_config: Json
    tokenizer: Tokenizer

    def get_token_id(self, text: str) -> int:
        token_id: int | None = self.tokenizer.token_to_id(text)
        if token_id is None:
            raise StartError(f"the model's vocabulary has no {text}")
        return token_id


def convert_mmproj(
    metadata: Json, tensors: Tensors, architecture: str, text_config: Json, tokenizer: Tokenizer
) -> ConvertedMmproj:
    """`architecture` is the text model's. Raises StartError if the file does not belong to it."""
    fields = {key.removeprefix("clip.vision."): value for key, value in metadata.items()}
    projector_type = fields.get("projector_type") or fields["clip.projector_type"]
    if (convert_fields := _CONVERTERS.get((architecture, projector_type))) is None:
        raise StartError(
            f"projector_type {quote_text(projector_type)} is not supported "
            f"for the architecture {architecture}"
        )
    if fields["projection_dim"] != text_config["hidden_size"]:
        raise StartError(
            f"its projection_dim {fields['projection_dim']} differs from the model's "
            f"embedding_length {text_config['hidden_size']}"
        )
    tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(("v.", "mm."))}
    if tensors["v.blk.0.ffn_up.weight"].shape[1] != fields["embedding_length"]:
        tensors = {_swap_mlp_name(name): tensor for name, tensor in tensors.items()}
    vision_config = {
        "hidden_size": fields["embedding_length"],
        "intermediate_size": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "num_hidden_layers": fields["block_count"],
        "num_attention_heads": fields["attention.head_count"],
        "image_size": fields["image_size"],
        "patch_size": fields["patch_size"],
    }
    model_fields, pixel_fields = convert_fields(_Sources(fields, tensors, text_config, tokenizer))
    model_fields["vision_config"] = vision_config | model_fields.get("vision_config", {})
    model_fields["text_config"] = {"hidden_size": text_config["hidden_size"]}
    pixel_fields |= {name: fields[name] for name in ("image_mean", "image_std", "patch_size")}
    return ConvertedMmproj(model_fields, pixel_fields, tensors)


def _swap_mlp_name(name: str) -> str:
    """Older converters exchanged the names of the MLP's two matrices."""
    return re.sub("ffn_(up|down)", lambda part: "ffn_down" if part[1] == "up" else "ffn_up", name)


def _convert_idefics3(sources: _Sources) -> tuple[Json, Json]:
    """The converter writes a layer_norm_epsilon of 1e-5 if a config has the default of 1e-6."""
    fields, tile_size = sources.fields, sources.fields["image_size"]
    return {
        "model_type": "idefics3",
        "scale_factor": fields["projector.scale_factor"],
        "image_token_id": sources.get_token_id("<image>"),
    }, {
        "size": {"longest_edge": fields.get("preproc_image_size", 4 * tile_size)},
        "max_image_size": {"longest_edge": tile_size},
    }


def _convert_gemma3(sources: _Sources) -> tuple[Json, Json]:
    fields, size = sources.fields, sources.fields["image_size"]
    tokens_per_side = size // fields["patch_size"] // fields.get("projector.scale_factor", 4)
    return {
        "model_type": "gemma3",
        "vision_config": {"layer_norm_eps": fields["attention.layer_norm_epsilon"]},
        "mm_tokens_per_image": tokens_per_side**2,
        "boi_token_index": sources.get_token_id("<start_of_image>"),
        "eoi_token_index": sources.get_token_id("<end_of_image>"),
        # Some files lack this token. Any other serves, because its embedding is replaced.
        "image_token_index": sources.tokenizer.token_to_id("<image_soft_token>") or 0,
    }, {"size": {"height": size, "width": size}}


def _convert_gemma4(sources: _Sources) -> tuple[Json, Json]:
    tensors, kernel_size = sources.tensors, sources.fields.get("projector.scale_factor", 3)
    [head_size] = tensors["v.blk.0.attn_q_norm.weight"].shape
    # Neither file has this field. Only E2B and E4B, which have per-layer inputs, are causal.
    is_causal = bool(sources.text_config["hidden_size_per_layer_input"])
    return {
        "model_type": "gemma4",
        "vision_config": {
            "head_dim": head_size,
            "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_size,
            "pooling_kernel_size": kernel_size,
            "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        },
        "use_bidirectional_attention": None if is_causal else "vision",
        "boi_token_id": sources.get_token_id("<|image>"),
        "eoi_token_id": sources.get_token_id("<image|>"),
        "image_token_id": sources.get_token_id("<|image|>"),
    }, {"pooling_kernel_size": kernel_size}


def _convert_qwen35(sources: _Sources) -> tuple[Json, Json]:
    fields, merge_size = sources.fields, sources.fields.get("spatial_merge_size", 2)
    if any(fields.get("is_deepstack_layers", ())):
        raise StartError("it has DeepStack layers, which belong to Qwen3-VL and not to Qwen3.5")
    return {
        "model_type": "qwen3_5",
        "vision_config": {
            "depth": fields["block_count"],
            "num_heads": fields["attention.head_count"],
            "spatial_merge_size": merge_size,
            "out_hidden_size": fields["projection_dim"],
            "num_position_embeddings": sources.tensors["v.position_embd.weight"].shape[0],
        },
        "image_token_id": sources.get_token_id("<|image_pad|>"),
    }, {
        "merge_size": merge_size,
        "min_pixels": fields.get("image_min_pixels", _QWEN_PIXEL_RANGE[0]),
        "max_pixels": fields.get("image_max_pixels", _QWEN_PIXEL_RANGE[1]),
    }


# By the text model's architecture and the file's projector_type. Each returns fields of
# config.json and of preprocessor_config.json.
_CONVERTERS: dict[tuple[str, str], Callable[[_Sources], tuple[Json, Json]]] = {
    ("llama", "idefics3"): _convert_idefics3,
    ("gemma3", "gemma3"): _convert_gemma3,
    ("gemma4", "gemma4v"): _convert_gemma4,
    ("qwen35", "qwen3vl_merger"): _convert_qwen35,
    ("qwen35moe", "qwen3vl_merger"): _convert_qwen35,
}
