"""GGUF files of Gemma 4, with the names and metadata that llama.cpp's converter writes."""

import gguf
import numpy as np
import pytest

from tests.support.architectures import TOKENS
from tests.support.engine import compute_logits, start_engine
from tests.support.gemma4 import GEMMA4_FORMS, get_max_kl, measure_kl, save_random_gemma4
from tests.support.models import load_reference_model
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.gguf.tokenizer import build_tokenizer
from tiercel.models.source import resolve_model_directory

GgmlType = gguf.GGMLQuantizationType
# The tensors that the name map of `gguf` does not cover.
GGUF_SUFFIXES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def add_metadata(writer, model):
    config, layers = model.config, model.model.layers
    sliding, full = config.per_layer_config[0], config.per_layer_config[len(layers) - 1]
    mlp_sizes = [layer.mlp.intermediate_size for layer in layers]
    kv_heads = [layer.num_key_value_heads for layer in config.per_layer_config]
    writer.add_block_count(len(layers))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(mlp_sizes if config.use_double_wide_mlp else mlp_sizes[0])
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(kv_heads if config.attention_k_eq_v else kv_heads[0])
    writer.add_key_length(full.head_dim)
    writer.add_key_length_swa(sliding.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_final_logit_softcapping(config.final_logit_softcapping)
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([layer.self_attn.is_sliding for layer in layers])
    writer.add_shared_kv_layers(config.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    if getattr(config, "enable_moe_block", False):
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.top_k_experts)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([f"t{index}" for index in range(config.vocab_size - 1)] + ["t1t2"])
    writer.add_token_merges(["t1 t2"])


def write_gguf(path, model, matrix_type=GgmlType.F32, unrotated_divisor=1e30):
    """Write `model`, and replace its matrices with the values in the file."""
    writer, layer_count = gguf.GGUFWriter(path, "gemma4"), len(model.model.layers)
    add_metadata(writer, model)
    is_rotated = model.model.rotary_emb.full_attention_inv_freq.numpy() > 0
    writer.add_tensor("rope_freqs.weight", np.where(is_rotated, 1, unrotated_divisor).astype("f4"))
    if model.config.num_kv_shared_layers:  # Older files have keys that no layer uses.
        writer.add_tensor(f"blk.{layer_count - 1}.attn_k.weight", np.ones((2, 2), np.float32))
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, layer_count)
    for name, tensor in model.model.state_dict().items():
        gguf_name = name_map.get_name(f"model.{name}", try_suffixes=(".weight", ".bias"))
        if suffix := GGUF_SUFFIXES.get(name.split(".", 2)[-1]):
            gguf_name = f"blk.{name.split('.')[1]}.{suffix}"
        values = tensor.numpy()
        ggml_type = matrix_type if values.ndim > 1 else GgmlType.F32
        data = gguf.quantize(values, ggml_type)
        writer.add_tensor(gguf_name, data, raw_dtype=ggml_type)
        values[:] = gguf.dequantize(data.copy(), ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("form", GEMMA4_FORMS)
def test_logits_match_transformers(tmp_path, form):
    model = load_reference_model(save_random_gemma4(tmp_path, form))
    engine = start_engine(write_gguf(tmp_path / "m.gguf", model), precision="bf16")
    assert measure_kl(model, compute_logits(engine, TOKENS)) < get_max_kl(model, "bf16")


def test_four_bit_per_layer_embeddings_keep_their_grid(tmp_path):
    model = load_reference_model(save_random_gemma4(tmp_path, "e"))
    path = write_gguf(tmp_path / "m.gguf", model, GgmlType.Q4_0)
    formats = read_model_config(resolve_model_directory(str(path))).formats
    assert formats["per_layer_embeddings"] == "q4_unrotated"
    assert measure_kl(model, compute_logits(start_engine(path), TOKENS)) < get_max_kl(model, "q4")


def test_other_rope_frequencies_are_rejected(tmp_path):
    model = load_reference_model(save_random_gemma4(tmp_path, "unified"))
    with pytest.raises(StartError, match=r"rope_freqs\.weight is not supported"):
        resolve_model_directory(str(write_gguf(tmp_path / "m.gguf", model, unrotated_divisor=8)))


def test_tokenizer_uses_merges_and_byte_fallback():
    normal_tokens = ["a", "b", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
    tokens = [*normal_tokens, "<bos>", "<turn|>", "<|tool_response>"]
    fields = {"model": "gemma4", "tokens": tokens, "merges": ["▁ a", "a b"], "bos_token_id": 7}
    fields |= {"token_type": [1] * 5 + [6, 6, 3, 3, 4], "add_bos_token": False}
    tokenizer, _, stop_token_ids = build_tokenizer(fields)
    token_ids = tokenizer.encode("ab abé<turn|>").ids
    assert token_ids == [7, 3, 4, 1, 5, 6, 8]
    assert tokenizer.decode(token_ids) == "ab abé"
    assert stop_token_ids == [8, 9]
