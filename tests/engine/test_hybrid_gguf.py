"""GGUF files of the families with recurrent layers, in the layout of llama.cpp's converter."""

import gguf
import numpy as np
import pytest
from transformers import Qwen3_5Tokenizer

from tests.support.architectures import TOKENS
from tests.support.engine import compute_logits, start_engine
from tests.support.hybrid import HYBRID_DECODERS, MAX_HYBRID_KL, save_hybrid_model
from tests.support.models import compute_reference_logits, load_reference_model
from tests.support.moe import compute_typical_kl
from tests.support.mtp import add_random_mtp_head
from tests.support.speculation import generate_with_traces
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.gguf.tokenizer import build_tokenizer
from tiercel.models.source import resolve_model_directory

GgmlType = gguf.GGMLQuantizationType
# The key of each field of transformers' configs, without the architecture.
METADATA_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_dense_layers": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
MERGED_NAMES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def create_model(directory, family):
    fields = {"mlp_only_layers": []} if family == "qwen3_next" else {}
    if family == "lfm2":
        fields = {"block_auto_adjust_ff_dim": False, "conv_bias": False}
    return load_reference_model(save_hybrid_model(directory, family, **fields))


def get_metadata(config):
    """A Qwen file's block count includes the multi-token prediction layer."""
    metadata = {
        key: getattr(config, field)
        for field, key in METADATA_KEYS.items()
        if hasattr(config, field)
    }
    metadata["rope.freq_base"] = config.rope_parameters["rope_theta"]
    flags = [layer_type != "full_attention" for layer_type in config.layer_types]
    if config.model_type.startswith("lfm2"):
        kv_heads = [0 if flag else config.num_key_value_heads for flag in flags]
        return metadata | {"block_count": len(flags), "attention.head_count_kv": kv_heads}
    return metadata | {
        "block_count": len(flags) + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [*flags, False],
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.dimension_count": config.head_dim // 4,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def tile_value_heads(config, name, values):
    """Move value head `key_head * group_size + member` to `member * key_heads + key_head`."""
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    start = 2 * key_heads * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    axis = int("out_proj" in name)
    prefix, rest = np.split(values, [start], axis)
    heads, group_size = np.split(rest, value_heads, axis), value_heads // key_heads
    tiled = [head for member in range(group_size) for head in heads[member::group_size]]
    return np.concatenate([prefix, *tiled], axis)


def convert_tensor(config, name, values, has_legacy_layout):
    """Yield the tensors that the converter makes of one, under names that gguf can look up."""
    if "linear_attn" in name and "norm" not in name and config.model_type != "qwen3_next":
        values = tile_value_heads(config, name, values)
    if name.endswith("A_log"):
        values = -np.exp(values)
    elif name.endswith(("conv1d.weight", "conv.conv.weight", "shared_expert_gate.weight")):
        values = values.squeeze()
    elif "qwen" in config.model_type and "norm" in name and "linear_attn" not in name:
        values = values + 1
    if "in_proj_qkvz" in name and not has_legacy_layout:
        groups = values.reshape(config.linear_num_key_heads, -1, config.hidden_size)
        key_rows, value_end = config.linear_key_head_dim, groups.shape[1] // 2
        parts = np.split(groups, [key_rows, 2 * key_rows, key_rows + value_end], axis=1)
        *qkv, gates = (part.reshape(-1, config.hidden_size) for part in parts)
        yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield name.replace("qkvz", "z"), gates
    elif ".experts." in name:
        prefix, _, projection = name.replace("feed_forward", "mlp").rpartition(".")
        parts = projection.split("_")[:-1]
        for part, stack in zip(parts, np.split(values, len(parts), axis=1), strict=True):
            yield f"{prefix}.{part}_proj.weight", stack
    elif name != "lm_head.weight" or not config.tie_word_embeddings:
        yield name.replace("dt_bias", "dt_proj.bias").replace("ert_bias", "ert_bias.bias"), values


def rename_mtp_tensors(head):
    """The converter makes the head the layer after the model's own."""
    modules = {
        "mtp.layers.0": "",
        "mtp.fc": ".eh_proj",
        "mtp.pre_fc_norm_embedding": ".enorm",
        "mtp.pre_fc_norm_hidden": ".hnorm",
        "mtp.norm": ".shared_head.norm",
    }
    return {
        f"model.layers.3{new}{name.removeprefix(old)}": tensor.float()
        for name, tensor in head.get_checkpoint_tensors().items()
        for old, new in modules.items()
        if name.startswith(old)
    }


def write_gguf(
    path, model, has_legacy_layout=False, quantized_suffixes=(), mtp_head=None, **extra_metadata
):
    config = model.config
    architecture = config.model_type.removesuffix("_text").replace("_", "")
    [architecture_id] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, config.num_hidden_layers + 1)
    # The gguf package has the names of a head's own tensors only for GLM.
    name_map.mapping = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 4).mapping | name_map.mapping
    )
    state = model.state_dict() | (rename_mtp_tensors(mtp_head) if mtp_head else {})
    tensors = {
        name_map.get_name(name, try_suffixes=(".weight", ".bias")): values
        for source_name, tensor in state.items()
        for name, values in convert_tensor(config, source_name, tensor.numpy(), has_legacy_layout)
    }
    if architecture.startswith("qwen") and not mtp_head:
        tensors["blk.3.nextn.enorm.weight"] = np.ones(config.hidden_size, np.float32)
    if architecture.startswith("qwen35") and not has_legacy_layout:
        for block in (0, 2):
            for merged_name, names in MERGED_NAMES.items():
                parts = [tensors.pop(f"blk.{block}.{name}.weight") for name in names]
                tensors[f"blk.{block}.{merged_name}.weight"] = np.concatenate(parts)

    writer = gguf.GGUFWriter(path, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in get_metadata(config).items()}
    for key, value in (metadata | extra_metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{index}" for index in range(config.vocab_size)])
    writer.add_token_scores([0.0] * config.vocab_size)
    for name, values in tensors.items():
        ggml_type = GgmlType.Q4_0 if name.endswith(quantized_suffixes) else GgmlType.F32
        data = gguf.quantize(np.ascontiguousarray(values), ggml_type)
        writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "has_legacy_layout"),
    [*((family, False) for family in HYBRID_DECODERS), ("qwen3_5", True), ("qwen3_next", True)],
)
def test_logits_match_transformers(tmp_path, family, has_legacy_layout):
    model = create_model(tmp_path, family)
    path = write_gguf(tmp_path / "m.gguf", model, has_legacy_layout)
    actual = compute_logits(start_engine(path, precision="bf16", threads=1), TOKENS)
    expected = compute_reference_logits(model, TOKENS)
    assert compute_typical_kl(expected, actual) < MAX_HYBRID_KL["bf16"]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_mtp_head_matches_reference(tmp_path, family):
    model = create_model(tmp_path, family)
    head, compute_expected_logits = add_random_mtp_head(tmp_path)
    path = write_gguf(tmp_path / "m.gguf", model, mtp_head=head)
    config = read_model_config(resolve_model_directory(str(path)), "bf16", use_mtp=True)
    engine = start_engine(path, model_config=config, threads=1, draft_token_count=1)
    _, entries = generate_with_traces(engine, [TOKENS[:20]], 10, None)
    expected = [compute_expected_logits(tokens, 0) for tokens, *_ in entries]
    assert compute_typical_kl(expected, [entry[2] for entry in entries]) < MAX_HYBRID_KL["bf16"]


def test_reordered_four_bit_matrices_keep_their_grid(tmp_path):
    model = create_model(tmp_path, "qwen3_5")
    suffixes = ("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "ssm_out.weight")
    path = write_gguf(tmp_path / "m.gguf", model, quantized_suffixes=suffixes)
    for name, tensor in model.state_dict().items():
        if "linear_attn" in name and "proj" in name:
            values = tensor.numpy()
            values[:] = gguf.dequantize(gguf.quantize(values, GgmlType.Q4_0), GgmlType.Q4_0)
    formats = read_model_config(resolve_model_directory(str(path))).formats
    assert formats["layers.0.in_proj"] == formats["layers.0.out_proj"] == "q4_unrotated"
    assert formats["layers.0.beta_decay_proj"] == "bf16"
    actual = compute_logits(start_engine(path, threads=1), TOKENS)
    assert compute_typical_kl(compute_reference_logits(model, TOKENS), actual) < MAX_HYBRID_KL["q4"]


@pytest.mark.parametrize(
    ("family", "metadata", "message_part"),
    [
        ("qwen3_5", {"prism.hadamard.version": 1}, "prism.hadamard is not supported"),
        ("qwen3_5", {"qwen35.ssm.state_size": 128}, "a merged matrix has 896 rows"),
        ("qwen3_5", {"qwen35.ssm.group_count": 3}, r"in_proj_z.weight has shape \(320, 96\)"),
        ("lfm2_moe", {"lfm2moe.expert_gating_func": 1}, "expert_gating_func 1 is not supported"),
    ],
)
def test_unsupported_file_is_rejected(tmp_path, family, metadata, message_part):
    path = write_gguf(tmp_path / "m.gguf", create_model(tmp_path, family), **metadata)
    with pytest.raises(StartError, match=message_part):
        start_engine(path, threads=1)


def test_qwen35_pre_tokenizer_matches_transformers():
    text = "It's हिन्दी, ภาษาที่ 12 and q\u0307\u0301!\u0301\r\n\n  end "
    fields = {"model": "gpt2", "pre": "qwen35", "merges": [], "tokens": ["a"]}
    actual = build_tokenizer(fields)[0].pre_tokenizer.pre_tokenize_str(text)
    assert actual == Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
