"""The multi-token prediction (MTP) head of Qwen3.5 and Qwen3-Next, which drafts tokens."""

from pathlib import Path

from msgspec.structs import replace

from tiercel.models.config import AttentionConfig, ModelConfig
from tiercel.models.files import list_weight_files
from tiercel.models.gguf_index import read_gguf_index

_ARCHITECTURE_PREFIXES = ("Qwen3_5", "Qwen3Next")
_TENSOR_NAMES = {
    "mtp_embedding_norm": ("mtp.pre_fc_norm_embedding",),
    "mtp_hidden_norm": ("mtp.pre_fc_norm_hidden",),
    "mtp_fc": ("mtp.fc",),
    "mtp_final_norm": ("mtp.norm",),
}


def has_mtp_head(directory: Path, architecture: str) -> bool:
    """Return whether the checkpoint has a head. Without weight files, assume that it has one.

    config.json cannot tell: a fine-tune often keeps `mtp_num_hidden_layers` but drops the tensors.
    """
    is_pooling_model = (directory / "modules.json").exists()
    if not architecture.startswith(_ARCHITECTURE_PREFIXES) or is_pooling_model:
        return False
    marker = "mtp.pre_fc_norm_hidden.weight"
    if index := read_gguf_index(directory):
        return marker in index.tensors
    if not any(directory.glob("*.safetensors")):
        return True
    from tiercel.models.safetensors_index import read_header_json

    files = reversed(list_weight_files(directory))  # The head is usually in the last shard.
    # Every start runs this, and a model with experts can have 300,000 tensors to parse.
    return any(f'{marker}"'.encode() in read_header_json(file) for file in files)


def add_mtp_head(config: ModelConfig) -> ModelConfig:
    """Append the head's layer, which has the sizes of the model's attention layers."""
    layer = next(layer for layer in config.layers[::-1] if isinstance(layer.mixer, AttentionConfig))
    names = config.checkpoint.tensor_names | _TENSOR_NAMES
    return replace(
        config,
        checkpoint=replace(config.checkpoint, tensor_names=names),
        layers=(*config.layers, layer),
        has_mtp_head=True,
    )
