"""Finds a Qwen MTP head in a GGUF file, where it is the block after the model's own."""

from tiercel.models.gguf_index import GgufTensor

Tensors = dict[str, GgufTensor]

_ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3next")
_HEAD_NAMES = {
    "nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "nextn.eh_proj.weight": "mtp.fc.weight",
    "nextn.shared_head_norm.weight": "mtp.norm.weight",
}


def find_mtp_tensors(
    architecture: str, layer_count: int, tensors: Tensors
) -> tuple[Tensors, Tensors] | None:
    """Return the head's own tensors under their checkpoint names, and its layer's as they are.

    Return None unless the file has a complete head.
    """
    prefix = f"blk.{layer_count}."
    if architecture not in _ARCHITECTURES or any(
        prefix + name not in tensors for name in _HEAD_NAMES
    ):
        return None
    head_tensors = {name: tensors[prefix + gguf_name] for gguf_name, name in _HEAD_NAMES.items()}
    layer_tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and ".nextn." not in name
    }
    return head_tensors, layer_tensors
