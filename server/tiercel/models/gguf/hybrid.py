"""Reverses what llama.cpp's converter does to Qwen3.5, Qwen3-Next and LFM2."""

from typing import Any

from msgspec.structs import replace

from tiercel.errors import StartError
from tiercel.models.config import DeltaNetConfig, ModelConfig
from tiercel.models.gguf_index import GgufTensor, HeadTiling

Json = dict[str, Any]
Tensors = dict[str, GgufTensor]

HYBRID_CLASSES = {
    "qwen35": "Qwen3_5ForCausalLM",
    "qwen35moe": "Qwen3_5MoeForCausalLM",
    "qwen3next": "Qwen3NextForCausalLM",
    "lfm2": "Lfm2ForCausalLM",
    "lfm2moe": "Lfm2MoeForCausalLM",
}
# The names in transformers of a block's tensors that the gguf package cannot look up.
_VECTOR_NAMES = {
    "ssm_conv1d.weight": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "shortconv.conv.weight": "conv.conv.weight",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}


def convert_hybrid_fields(
    architecture: str, fields: Json, tensors: Tensors, layer_count: int
) -> Json:
    """Return the fields of config.json that are specific to a hybrid architecture."""

    def has_tensor(suffix: str) -> bool:
        return any(name.endswith(suffix) for name in tensors)

    config: Json = {"num_experts": fields["expert_count"]} if "expert_count" in fields else {}
    if architecture.startswith("lfm2"):
        kv_heads = fields["attention.head_count_kv"]  # 0 in a convolution layer
        return config | {
            "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
            "num_key_value_heads": max(kv_heads),
            "norm_eps": fields["attention.layer_norm_rms_epsilon"],
            "conv_L_cache": fields["shortconv.l_cache"],
            "block_auto_adjust_ff_dim": False,
            "num_dense_layers": fields.get("leading_dense_block_count", 0),
            "use_expert_bias": has_tensor("exp_probs_b.bias"),
        }
    if flags := fields.get("attention.recurrent_layers"):
        config["layer_types"] = [
            "linear_attention" if flag else "full_attention" for flag in flags[:layer_count]
        ]
    if shared_size := fields.get("expert_shared_feed_forward_length"):
        config["shared_expert_intermediate_size"] = shared_size
    return config | {
        "full_attention_interval": fields.get("full_attention_interval", 4),
        "linear_num_key_heads": fields["ssm.group_count"],
        "linear_num_value_heads": fields["ssm.time_step_rank"],
        "linear_key_head_dim": fields["ssm.state_size"],
        "linear_value_head_dim": fields["ssm.inner_size"] // fields["ssm.time_step_rank"],
        "linear_conv_kernel_dim": fields["ssm.conv_kernel"],
        "attention_bias": has_tensor("attn_output.bias"),
        "has_split_in_proj": not has_tensor("ssm_in.weight"),
    }


def restore_hybrid_tensors(architecture: str, config: ModelConfig, tensors: Tensors) -> Tensors:
    """Give `tensors` the shapes and the order of transformers, and extract the vectors from it.

    Return those under their names in transformers. Packing rejects a tensor of the wrong shape.
    """
    vectors = {}
    for index, layer in enumerate(config.layers):
        prefix = f"blk.{index}."
        if isinstance(layer.mixer, DeltaNetConfig) and architecture != "qwen3next":
            _restore_delta_net(layer.mixer, prefix, tensors)
        if gate := tensors.get(name := prefix + "ffn_gate_inp_shexp.weight"):
            tensors[name] = replace(gate, shape=(1, *gate.shape)[-2:])
        for gguf_name, name in _VECTOR_NAMES.items():
            if tensor := tensors.pop(prefix + gguf_name, None):
                if name.endswith(("conv1d.weight", "conv.weight")):
                    tensor = replace(tensor, shape=(tensor.shape[0], 1, *tensor.shape[1:]))
                is_a_log = name.endswith("A_log")
                vectors[f"layers.{index}.{name}"] = replace(tensor, is_negated_exp=is_a_log)
    return vectors


def _restore_delta_net(shape: DeltaNetConfig, prefix: str, tensors: Tensors) -> None:
    """Split Qwen3.5's merged matrices, and group its value heads by key head."""
    key_rows, head_size = 2 * shape.key_heads * shape.key_head_size, shape.value_head_size
    for merged_name, names, first_rows in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), key_rows + shape.value_heads * head_size),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), shape.value_heads),
    ):
        if merged := tensors.pop(f"{prefix}{merged_name}.weight", None):
            parts = _split_rows(merged, first_rows)
            tensors |= {f"{prefix}{n}.weight": part for n, part in zip(names, parts, strict=True)}
    if shape.key_heads == shape.value_heads:
        return
    for name, axis, start, size in (
        ("attn_qkv.weight", 0, key_rows, head_size),
        ("ssm_conv1d.weight", 0, key_rows, head_size),
        ("attn_gate.weight", 0, 0, head_size),
        ("ssm_out.weight", 1, 0, head_size),
        *((f"ssm_{n}", 0, 0, 1) for n in ("beta.weight", "alpha.weight", "a", "dt.bias")),
    ):
        tensor = tensors.get(prefix + name)
        if tensor and tensor.shape[axis : axis + 1] == (start + shape.value_heads * size,):
            tiling = HeadTiling(axis, start, shape.key_heads, size)
            tensors[prefix + name] = replace(tensor, head_tiling=tiling)


def _split_rows(tensor: GgufTensor, first_rows: int) -> tuple[GgufTensor, GgufTensor]:
    row_count, *columns = tensor.shape
    if row_count <= first_rows:
        raise StartError(f"a merged matrix has {row_count} rows; expected more than {first_rows}")
    first_size = tensor.size // row_count * first_rows
    return (
        replace(tensor, size=first_size, shape=(first_rows, *columns)),
        replace(
            tensor,
            offset=tensor.offset + first_size,
            size=tensor.size - first_size,
            shape=(row_count - first_rows, *columns),
        ),
    )
