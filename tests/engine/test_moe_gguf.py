"""GGUF files of Granite and the mixture-of-experts families, compared with their safetensors."""

import gguf
import numpy as np
import pytest

from tests.support.architectures import GRANITE_CONFIG, MAX_KL, TOKENS, save_random_model
from tests.support.engine import compute_logits, start_engine
from tests.support.models import compute_reference_logits, load_reference_model
from tests.support.moe import MOE_DECODERS, compute_typical_kl
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.gguf.tokenizer import build_tokenizer
from tiercel.models.source import resolve_model_directory

GgmlType = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "granite": "granite",
    "granitemoe": "granitemoe",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
}
# The writer's method for each field of transformers' configs, as llama.cpp's converter uses them.
WRITER_METHODS = {
    "max_position_embeddings": "add_context_length",
    "hidden_size": "add_embedding_length",
    "intermediate_size": "add_feed_forward_length",
    "num_attention_heads": "add_head_count",
    "num_key_value_heads": "add_head_count_kv",
    "head_dim": "add_key_length",
    "rms_norm_eps": "add_layer_norm_rms_eps",
    "sliding_window": "add_sliding_window",
    "embedding_multiplier": "add_embedding_scale",
    "residual_multiplier": "add_residual_scale",
    "attention_multiplier": "add_attention_scale",
    "logits_scaling": "add_logit_scale",
    "num_local_experts": "add_expert_count",
    "num_experts_per_tok": "add_expert_used_count",
    "moe_intermediate_size": "add_expert_feed_forward_length",
    "n_shared_experts": "add_expert_shared_count",
    "n_group": "add_expert_group_count",
    "topk_group": "add_expert_group_used_count",
    "routed_scaling_factor": "add_expert_weights_scale",
    "norm_topk_prob": "add_expert_weights_norm",
    "first_k_dense_replace": "add_leading_dense_block_count",
}
NAME_REPLACEMENTS = {
    "block_sparse_moe.router": "mlp.gate",
    "correction_bias": "correction.bias",
    "sinks": "sinks.weight",
}


def create_model(directory, family):
    fields = MOE_DECODERS.get(family, GRANITE_CONFIG) | {"intermediate_size": 64}
    if "moe_intermediate_size" in fields:
        fields |= {"moe_intermediate_size": 32, "norm_topk_prob": True}
    if family == "qwen3_moe":  # Its GGUF architecture has no dense layers.
        fields |= {"num_experts": 6, "mlp_only_layers": []}
    return load_reference_model(save_random_model(directory, family, fields))


def add_metadata(writer, config):
    for field, method in WRITER_METHODS.items():
        if (value := getattr(config, field, None)) is not None:
            getattr(writer, method)(value)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
        writer.add_rope_scaling_orig_ctx_len(4096)
    is_glm = config.model_type == "glm4_moe"
    writer.add_block_count(config.num_hidden_layers + is_glm)
    if is_glm:
        writer.add_rope_dimension_count(config.head_dim // 2)
        writer.add_nextn_predict_layers(1)
        writer.add_tensor("blk.2.nextn.enorm.weight", np.ones(config.hidden_size, np.float32))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{index}" for index in range(config.vocab_size)])
    writer.add_token_scores([0.0] * config.vocab_size)


def add_experts(writer, name, values, expert_type, fuse_gate_up):
    """Write stacked experts, and replace `values` with the values in the file."""
    _, _, layer, *_, projection = name.split(".")
    projection, _, bias_suffix = projection.partition("_proj")
    parts = [projection] if fuse_gate_up else projection.split("_")
    if writer.arch == "gpt-oss":
        stacks = [values.swapaxes(1, -1)[:, index :: len(parts)] for index in range(len(parts))]
    else:
        stacks = np.split(values, len(parts), axis=1)
    for part, stack in zip(parts, stacks, strict=True):
        data = gguf.quantize(np.ascontiguousarray(stack), expert_type)
        gguf_name = f"blk.{layer}.ffn_{part}_exps.{'bias' if bias_suffix else 'weight'}"
        writer.add_tensor(gguf_name, data, raw_dtype=expert_type)
        stack[:] = gguf.dequantize(data.copy(), expert_type)


def write_gguf(path, model, expert_type=GgmlType.F32, fuse_gate_up=False, architecture=None):
    config = model.config
    architecture = architecture or ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    add_metadata(writer, config)
    [architecture_id] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        values = tensor.numpy()
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if ".experts." in name:
            add_experts(writer, name, values, expert_type, fuse_gate_up)
            continue
        for old, new in NAME_REPLACEMENTS.items():
            name = name.replace(old, new)
        name = name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if architecture in ("llama", "granite", "granitemoe") and name.endswith(
            ("attn_q.weight", "attn_k.weight")
        ):
            head_size = config.hidden_size // config.num_attention_heads
            halves = values.reshape(-1, 2, head_size // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_logits_match_transformers(tmp_path, family):
    model = create_model(tmp_path, family)
    engine = start_engine(write_gguf(tmp_path / "m.gguf", model), precision="bf16")
    expected = compute_reference_logits(model, TOKENS)
    assert compute_typical_kl(expected, compute_logits(engine, TOKENS)) < MAX_KL["bf16"]


@pytest.mark.parametrize(
    ("expert_type", "fuse_gate_up", "expected_format"),
    [
        (GgmlType.Q4_0, False, "q4_unrotated"),
        (GgmlType.Q4_0, True, "q4_unrotated"),
        (GgmlType.MXFP4, False, "fp4"),
    ],
)
def test_four_bit_experts_keep_their_grid(tmp_path, expert_type, fuse_gate_up, expected_format):
    model = create_model(tmp_path, "mixtral")
    path = write_gguf(tmp_path / "m.gguf", model, expert_type, fuse_gate_up)
    formats = read_model_config(resolve_model_directory(str(path))).formats
    assert formats["layers.1.expert_gate_up_proj.3"] == expected_format
    assert formats["layers.1.router"] == "bf16"
    expected = compute_reference_logits(model, TOKENS)
    assert compute_typical_kl(expected, compute_logits(start_engine(path), TOKENS)) < MAX_KL["q4"]


def test_harmony_turn_continues_after_end_of_message():
    tokens = ["a", "<|end|>", "<|return|>", "<|call|>"]
    fields = {"model": "gpt2", "pre": "gpt-4o", "merges": [], "tokens": tokens}
    assert build_tokenizer(fields | {"token_type": [1, 3, 3, 3]})[2] == [2, 3]


def test_experts_in_dense_architecture_are_rejected(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", create_model(tmp_path, "mixtral"), architecture="qwen2")
    with pytest.raises(StartError, match="expert_count 4 is not supported for qwen2"):
        resolve_model_directory(str(path))
