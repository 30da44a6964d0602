"""Writes a model's vision encoder as an mmproj file, with the gguf library's tensor names."""

import gguf
import numpy as np

_PROJECTOR_TYPES = {
    "idefics3": gguf.VisionProjectorType.IDEFICS3,
    "gemma3": gguf.VisionProjectorType.GEMMA3,
    "gemma4": gguf.VisionProjectorType.GEMMA4V,
    "qwen3_5": gguf.VisionProjectorType.QWEN3VL,
}
_SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
# The substitutions that llama.cpp's converter makes before it looks a name up.
_SUBSTITUTIONS = {
    "gemma3": {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi": "multi",
        "_weight": ".weight",
    },
    "gemma4": {
        "model.vision_tower.encoder.": "vision_model.model.",
        ".linear.weight": ".weight",
        "embedding_table": "embedding_table.weight",
    },
    "qwen3_5": {
        "model.visual.": "visual.",
        "merger.norm": "merger.ln_q",
        "merger.linear_fc1": "merger.mlp.0",
        "merger.linear_fc2": "merger.mlp.2",
    },
}


def write_mmproj(path, model, *, swap_mlp_names=False):
    config, vision = model.config, model.config.vision_config
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(_PROJECTOR_TYPES[config.model_type])
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_image_size(getattr(vision, "image_size", 224))
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_block_count(getattr(vision, "depth", None) or vision.num_hidden_layers)
    writer.add_vision_head_count(getattr(vision, "num_heads", None) or vision.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    if config.model_type == "idefics3":
        writer.add_vision_projector_scale_factor(config.scale_factor)
    for name, values in _convert_tensors(model):
        if swap_mlp_names:
            old, new = ("ffn_up", "ffn_down") if "ffn_up" in name else ("ffn_down", "ffn_up")
            name = name.replace(old, new)
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert_tensors(model):
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    size = model.config.vision_config.patch_size
    for name, tensor in model.state_dict().items():
        for old, new in _SUBSTITUTIONS.get(model.config.model_type, {}).items():
            name = name.replace(old, new)
        if not (name := name_map.get_name(name, _SUFFIXES)) or not name.startswith(("v.", "mm.")):
            continue
        values = tensor.numpy()
        if name == "v.patch_embd.weight" and values.ndim == 5:
            yield f"{name}.1", values[:, :, 1]
            values = values[:, :, 0]
        elif name == "v.patch_embd.weight" and values.ndim == 2:
            values = values.reshape(-1, size, size, 3).transpose(0, 3, 1, 2)
        yield name, values + (name == "mm.soft_emb_norm.weight")
