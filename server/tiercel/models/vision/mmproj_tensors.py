"""Gives the tensors of a GGUF mmproj file their names in transformers."""

from tiercel.models.checkpoint import Checkpoint
from tiercel.models.config import ModelConfig
from tiercel.models.tensor_table import list_tensors

_BLOCK = "v.blk.{layer}."
# By role, the alternative lists of the GGUF names of a tensor's sources.
_GGUF_NAMES = {
    "patch_proj": [["v.patch_embd"]],
    "position_embeddings": [["v.position_embd"]],
    "mixer_norm": [[_BLOCK + "ln1"]],
    "qkv_proj": [[_BLOCK + "attn_qkv"], [f"{_BLOCK}attn_{part}" for part in "qkv"]],
    "q_norm": [[_BLOCK + "attn_q_norm"]],
    "k_norm": [[_BLOCK + "attn_k_norm"]],
    "o_proj": [[_BLOCK + "attn_out"]],
    "mixer_output_norm": [[_BLOCK + "attn_post_norm"]],
    "mlp_norm": [[_BLOCK + "ln2"]],
    "gate_up_proj": [[_BLOCK + "ffn_up"], [_BLOCK + "ffn_gate", _BLOCK + "ffn_up"]],
    "down_proj": [[_BLOCK + "ffn_down"]],
    "mlp_output_norm": [[_BLOCK + "ffn_post_norm"]],
    "final_norm": [["v.post_ln"]],
    "merger_norm": [["mm.soft_emb_norm"]],
    "merger_hidden_proj": [["mm.0"]],
    "merger_output_proj": [["mm.2"], ["mm.model.fc"], ["mm.input_projection"]],
}
_CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def has_mmproj_tensors(checkpoint: Checkpoint) -> bool:
    return "v.patch_embd.weight" in checkpoint.tensors


def rename_mmproj_tensors(checkpoint: Checkpoint, config: ModelConfig) -> None:
    """Add the names of `config`'s sources. Packing reports any tensor that the file lacks."""
    sources = (
        (source.name, template.format(layer=spec.layer_index))
        for spec in list_tensors(config)
        for templates in _GGUF_NAMES.get(spec.role, ())
        if len(templates) == len(spec.sources)
        for source, template in zip(spec.sources, templates, strict=True)
    )
    for name, gguf_name in sources:
        for suffix in ("weight", "bias", *_CLIP_BOUNDS):
            if tensor := checkpoint.tensors.get(f"{gguf_name}.{suffix}"):
                module_name = name.removesuffix(".linear") if suffix in _CLIP_BOUNDS else name
                checkpoint.tensors[f"{module_name}.{suffix}"] = tensor
