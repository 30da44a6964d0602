"""Vision encoders with random weights, and transformers' embeddings of random tiles."""

import copy
import os
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.support.numerics import make_normal_array
from tiercel.models.cache import load_packed_model
from tiercel.models.vision.encoder import VisionEncoder
from tiercel.models.vision.processor import ImageTile

LAYER_COUNT = 3
PATCH_SIZE = 4
_TEXT = {
    "vocab_size": 64,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
}
# Like the real towers, these have heads of 72 values, and sizes that are not whole tiles.
_VISION = {"hidden_size": 144, "intermediate_size": 200, "patch_size": PATCH_SIZE}
_SIGLIP = _VISION | {"num_hidden_layers": LAYER_COUNT, "num_attention_heads": 2, "image_size": 64}
_QWEN = _VISION | {
    "depth": LAYER_COUNT,
    "num_heads": 2,
    "out_hidden_size": _TEXT["hidden_size"],
    "num_position_embeddings": 64,
}
_GEMMA4 = _VISION | {
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 72,
    "position_embedding_size": 80,
}
_QWEN35_TEXT = _TEXT | {"layer_types": ["full_attention"]}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_GEMMA4_TEXT = _TEXT | {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
# For each name: the model_type, the fields of its config, and tile sizes in patches.
TOWERS = {
    "idefics3": ("idefics3", {"vision_config": _SIGLIP, "scale_factor": 4}, [(16, 16)]),
    "smolvlm": ("smolvlm", {"vision_config": _SIGLIP}, [(16, 16)]),
    "gemma3": ("gemma3", {"vision_config": _SIGLIP, "mm_tokens_per_image": 16}, [(16, 16)]),
    "qwen3_5": (
        "qwen3_5",
        {"vision_config": _QWEN, "text_config": _QWEN35_TEXT},
        [(2, 2), (26, 42), (14, 6)],
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        {"vision_config": _QWEN, "text_config": _QWEN35_TEXT | _EXPERTS},
        [(10, 4)],
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {"vision_config": _QWEN | {"deepstack_visual_indexes": [0, 2]}},
        [(26, 42), (2, 18)],
    ),
    "gemma4": (
        "gemma4",
        {"vision_config": _GEMMA4 | {"standardize": True}, "text_config": _GEMMA4_TEXT},
        [(21, 15), (3, 12)],
    ),
    "gemma4_clipped": (
        "gemma4",
        {"vision_config": _GEMMA4 | {"use_clipped_linears": True}, "text_config": _GEMMA4_TEXT},
        [(21, 15), (3, 12)],
    ),
}


def save_random_tower(directory, name, **text_fields):
    """Save a multimodal checkpoint, and return it as a model of transformers."""
    model_type, fields, _ = TOWERS[name]
    fields = copy.deepcopy(fields | {"text_config": fields.get("text_config", _TEXT) | text_fields})
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    torch.manual_seed(0)
    for tensor_name, tensor in model.state_dict().items():
        _randomize_tensor(tensor_name, tensor)
    model.save_pretrained(directory)
    return model


def _randomize_tensor(name, tensor):
    if name.endswith(("input_min", "input_max")):  # Projections of one input share these.
        tensor.fill_(1.2 if name.endswith("max") else -0.9)
    elif name.endswith(("output_min", "output_max")):
        tensor.uniform_(0.7, 1.5).mul_(1 if name.endswith("max") else -1)
    elif "position_embedding" in name or "pos_embed" in name:
        tensor.normal_()
    elif tensor.dim() > 1:
        tensor.normal_(std=tensor[0].numel() ** -0.5)
    elif name.endswith(("q_norm.weight", "k_norm.weight")):  # Gemma 4 does not scale its scores.
        tensor.normal_(mean=0.35, std=0.1)
    elif name.endswith("std_bias"):
        tensor.normal_(std=5)
    else:
        tensor.normal_(mean=float(not name.endswith("bias")), std=0.3)


def make_random_tile(model, rows, columns):
    frame_count = getattr(model.config.vision_config, "temporal_patch_size", 1)
    patches = make_normal_array(rows * columns, 3 * frame_count * PATCH_SIZE**2, seed=rows)
    return ImageTile(patches, rows, columns)


@torch.no_grad()
def compute_reference_embeddings(model, tile):
    patches, rows, columns = torch.tensor(tile.patches), tile.rows, tile.columns
    model_type, encode_images = model.config.model_type, model.model.get_image_features
    if model_type.startswith("qwen"):
        output = encode_images(patches, torch.tensor([[1, rows, columns]]))
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        return np.hstack([torch.vstack(list(level)).numpy() for level in levels])
    if model_type == "gemma4":
        coordinates = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        return encode_images(patches[None], coordinates[None]).pooler_output[0].numpy()
    size = model.config.vision_config.patch_size
    pixels = patches.view(rows, columns, 3, size, size).permute(2, 0, 3, 1, 4)
    pixels = pixels.reshape(1, 3, rows * size, columns * size)
    output = encode_images(pixels if model_type == "gemma3" else pixels[None])
    return output.pooler_output[0].numpy()


def start_vision_encoder(device, directory, plan):
    cache_directory = Path(os.environ["TIERCEL_CACHE"])
    packed = load_packed_model(
        device.cpu, "", directory, plan.config, cache_directory, None, plan.convert_tensors
    )
    return VisionEncoder(device, plan, packed)
