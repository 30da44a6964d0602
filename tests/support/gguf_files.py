"""Writes a GGUF file of a small Llama model with random weights."""

import json

import gguf
import numpy as np

from tests.support.models import SMALL_MODEL, load_reference_tokenizer
from tiercel.models.source import resolve_model_directory

GgmlType = gguf.GGMLQuantizationType
HIDDEN_SIZE = 256
# The byte offsets of a K-quant block's float16 scales, and values that give weights near 1 / 16.
K_SCALES = {
    GgmlType.Q4_K: {0: 2e-4, 2: 15e-4},
    GgmlType.Q5_K: {0: 1e-4, 2: 15e-4},
    GgmlType.Q6_K: {208: 4e-5},
}


def make_random_matrix(random, rows, ggml_type):
    """The gguf tokenizer cannot quantize to K-quants, but any bytes form a valid block."""
    if ggml_type not in K_SCALES:
        return gguf.quantize(
            random.normal(0, HIDDEN_SIZE**-0.5, (rows, HIDDEN_SIZE)).astype(np.float32), ggml_type
        )
    blocks = random.integers(0, 256, (rows, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8)
    for offset, scale in K_SCALES[ggml_type].items():
        blocks[:, offset : offset + 2] = np.float16([scale]).view(np.uint8)
    return blocks


def write_gguf(
    path, ggml_type, architecture="llama", extra_tensor=None, add_metadata=None, control_tokens=()
):
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, architecture)
    source = json.loads((resolve_model_directory(SMALL_MODEL) / "tokenizer.json").read_text())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    token_types = [3 if index < 17 else 1 for index in range(len(tokens))]
    tokens += control_tokens
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_feed_forward_length(HIDDEN_SIZE)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500.0)
    writer.add_vocab_size(len(tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(token_types + [3] * len(control_tokens))
    writer.add_token_merges(source["model"]["merges"])
    writer.add_eos_token_id(2)
    writer.add_chat_template(load_reference_tokenizer().chat_template)
    if add_metadata:
        add_metadata(writer)
    rows = {
        "token_embd": len(tokens),
        "blk.0.attn_k": HIDDEN_SIZE // 2,
        "blk.0.attn_v": HIDDEN_SIZE // 2,
    }
    rows |= {
        f"blk.0.{n}": HIDDEN_SIZE
        for n in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    }
    for name, count in rows.items():
        writer.add_tensor(
            f"{name}.weight", make_random_matrix(random, count, ggml_type), raw_dtype=ggml_type
        )
    for name in filter(None, ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm", extra_tensor]):
        writer.add_tensor(f"{name}.weight", random.normal(1, 0.3, HIDDEN_SIZE).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
