"""Converts the metadata of a Gemma 4 GGUF file to the fields of its config.json."""

from itertools import product
from typing import Any

from tiercel.errors import StartError
from tiercel.models.gguf_index import GgufTensor

Json = dict[str, Any]

_UNROTATED_DIVISOR = 1e20  # The converter divides the frequency of an unrotated pair by 1e30.
# These are named after the matrix that they scale. For NVFP4 experts, the second also includes
# each matrix's tensor scale, which may equally be applied to the expert's output.
_SCALE_ROLES = {"ffn_gate_inp.scale": "router_norm", "ffn_down_exps.scale": "expert_scales"}


def convert_gemma4_fields(fields: Json, config: Json, tensors: dict[str, GgufTensor]) -> Json:
    """Return the fields that replace or extend `config`, which has the common ones.

    Also remove from `tensors` the unused keys and values that older files have in shared layers,
    and give the vectors of _SCALE_ROLES their names in the tensor table.
    """
    is_sliding = fields["attention.sliding_window_pattern"]
    layer_count, shared_count = len(is_sliding), fields.get("attention.shared_kv_layers", 0)
    kv_heads, mlp_sizes = (
        value if isinstance(value, list) else [value] * layer_count
        for value in (config["num_key_value_heads"], config["intermediate_size"])
    )
    for index in range(layer_count - shared_count, layer_count):
        for name in ("attn_k", "attn_k_norm", "attn_v"):
            tensors.pop(f"blk.{index}.{name}.weight", None)
    for index, (name, role) in product(range(layer_count), _SCALE_ROLES.items()):
        if tensor := tensors.pop(f"blk.{index}.{name}", None):
            tensors[f"layers.{index}.{role}.weight"] = tensor
    sliding_head_size = fields["attention.key_length_swa"]
    sliding_rotary_size = fields.get("rope.dimension_count_swa", sliding_head_size)
    return {
        "layer_types": [f"{'sliding' if flag else 'full'}_attention" for flag in is_sliding],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {
                "head_dim": sliding_head_size if flag else config["head_dim"],
                "num_key_value_heads": kv_heads[index],
            }
            for index, flag in enumerate(is_sliding)
        },
        "attention_k_eq_v": f"blk.{is_sliding.index(False)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": shared_count,
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": fields.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": bool(fields.get("expert_count")),
        "num_experts": fields.get("expert_count") or None,
        "top_k_experts": fields.get("expert_used_count") or None,
        "rope_scaling": None,
        "rope_parameters": {
            "full_attention": _convert_full_rope(config["rope_scaling"], config["rope_theta"]),
            "sliding_attention": {
                "rope_theta": fields.get("rope.freq_base_swa"),
                "partial_rotary_factor": sliding_rotary_size / sliding_head_size,
            },
        },
    }


def _convert_full_rope(scaling: Json, theta: float) -> Json:
    """A file stores proportional RoPE as `rope_freqs`, which `scaling` has as its short_factor."""
    divisors = scaling["short_factor"]
    rotated_count = divisors.count(1)
    if min(divisors[rotated_count:], default=_UNROTATED_DIVISOR) < _UNROTATED_DIVISOR:
        raise StartError("rope_freqs.weight is not supported unless it describes proportional RoPE")
    # The reader rounds the count down, so half a pair protects it from rounding errors.
    fraction = (rotated_count + 0.5) / len(divisors)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": fraction}
