"""GGUF files, compared with transformers loading the same files."""

import os

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.architectures import INT8_ERROR, MAX_KL
from tests.support.engine import compute_logits, start_engine
from tests.support.gguf_files import HIDDEN_SIZE, GgmlType, make_random_matrix, write_gguf
from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.models import (
    SAMPLE_TEXT,
    compute_mean_kl,
    compute_reference_logits,
    load_reference_tokenizer,
)
from tests.support.numerics import compute_relative_error
from tests.support.server import run_cli, start_server
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.gguf.header import read_header
from tiercel.models.gguf.remote_header import download_header
from tiercel.models.gguf.tokenizer import build_tokenizer
from tiercel.models.gguf_index import read_gguf_index
from tiercel.models.precision import get_precision
from tiercel.models.source import resolve_model_directory, select_gguf_files
from tiercel.node.tokenizer import Tokenizer
from tiercel.ops import Matrix


@pytest.mark.parametrize(
    ("ggml_type", "precision"),
    [
        (GgmlType.BF16, "q8"),
        (GgmlType.Q8_0, "q8"),
        (GgmlType.Q4_0, "q4"),
        (GgmlType.Q4_K, "q4"),
        (GgmlType.Q6_K, "q8"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_logits_match_transformers(tmp_path, ggml_type, precision):
    path = write_gguf(tmp_path / "m.gguf", ggml_type)
    tokens = load_reference_tokenizer().encode(SAMPLE_TEXT[:600])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    assert get_precision(read_model_config(resolve_model_directory(str(path)))) == precision
    expected = compute_reference_logits(model, tokens)
    # The reference has the file's 4-bit weights. Rounding them again would give about 0.02.
    assert compute_mean_kl(expected, compute_logits(start_engine(path), tokens)) < MAX_KL[precision]


@pytest.mark.parametrize(
    "ggml_type", [GgmlType.Q4_0, GgmlType.Q4_1, GgmlType.Q4_K], ids=lambda ggml_type: ggml_type.name
)
def test_four_bit_weights_are_not_requantized(device, ggml_type):
    weights = gguf.dequantize(
        make_random_matrix(np.random.default_rng(0), 128, ggml_type), ggml_type
    )
    repacked = Matrix(device, weights, format="q4_unrotated")(np.eye(HIDDEN_SIZE)).T
    # Only each group's step and offset are rounded, to 8 bits. Each adds INT8_ERROR. Rounding the
    # weights to a new 4-bit grid would add Q4_ERROR, which is 12 times as much.
    assert compute_relative_error(repacked, weights) < 1.5 * 2**0.5 * INT8_ERROR


def test_tokenizer_and_template_match_original_model(tmp_path):
    path = write_gguf(tmp_path / "M.GGUF", GgmlType.F16)
    text = SAMPLE_TEXT + "Ünï 12345  \n\t🦊<|im_end|>it's"
    [ids] = Tokenizer(resolve_model_directory(str(path))).encode([text], add_special_tokens=True)
    assert ids == load_reference_tokenizer().encode(text)
    with start_server(f"m={path}", "--precision", "bf16") as server:
        messages = [{"role": "user", "content": "Hi"}]
        reply = server.client.chat.completions.create(model="m", messages=messages, max_tokens=2)
        prompt = load_reference_tokenizer().apply_chat_template(
            messages, add_generation_prompt=True
        )
        assert reply.usage.prompt_tokens == len(prompt["input_ids"])
        assert reply.system_fingerprint.startswith("bf16-")
        assert server.client.models.retrieve("m").precision == "bf16"


@pytest.mark.parametrize(
    ("options", "kept_fraction", "message_part"),
    [
        ({"architecture": "mamba"}, 1, "mamba"),
        ({"extra_tensor": "blk.0.attn_sinks"}, 1, "attn_sinks"),
        ({}, 0.999, "incomplete"),
        ({}, 0.01, "incomplete"),
        ({}, 0, "incomplete"),
    ],
)
def test_unsupported_or_truncated_file_is_rejected(tmp_path, options, kept_fraction, message_part):
    path = write_gguf(tmp_path / "m.gguf", GgmlType.Q4_K, **options)
    os.truncate(path, int(path.stat().st_size * kept_fraction))
    with pytest.raises(StartError, match=message_part):
        resolve_model_directory(str(path))


def test_header_matches_gguf_library(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(256)
    writer.add_float32("float", 0.1)
    writer.add_int64("integer", -(2**40))
    writer.add_array("strings", ["", "ü\n"])
    writer.add_array("flags", [True, False])
    writer.add_tensor("a", np.zeros((2, 3, 5), np.float16))
    writer.add_tensor("b", np.zeros((3, 68), np.uint8), raw_dtype=GgmlType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    data, reader = path.read_bytes(), gguf.GGUFReader(path)
    header = read_header(str(path), len(data), lambda start, end: data[start:end])
    assert header.metadata == {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    assert {name: (t.offset, t.size, t.shape) for name, t in header.tensors.items()} == {
        t.name: (t.data_offset, t.n_bytes, tuple(t.shape[::-1])) for t in reader.tensors
    }


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_downloaded_header_has_rope_factors_but_not_weights(tmp_path, supports_ranges):
    (directory := tmp_path / "model").mkdir()
    original = write_gguf(directory / "m", GgmlType.Q4_K, extra_tensor="rope_freqs").read_bytes()
    with start_mock_hub(directory, tmp_path, supports_ranges=supports_ranges) as (env, _):
        download_header(f"{env['HF_ENDPOINT']}/{REPOSITORY}/resolve/main/m", tmp_path / "header")
    header_end, rope_start = 2**22 + 24, len(original) - 4 * HIDDEN_SIZE  # one range request
    expected = original[:header_end].ljust(rope_start, b"\0") + original[rope_start:]
    assert (tmp_path / "header").read_bytes() == expected


def test_doctor_reads_only_header_of_hub_file(tmp_path):
    (directory := tmp_path / "model").mkdir()
    path = write_gguf(directory / "m-Q4_K.gguf", GgmlType.Q4_K)
    with start_mock_hub(directory, tmp_path / "hub") as (env, sent_bytes):
        assert "on CPU at q4" in run_cli(env, "doctor", f"{REPOSITORY}:Q4_K")
    assert sent_bytes[path.name] < path.stat().st_size * 0.6


def test_unsupported_hub_file_is_rejected_before_download(tmp_path):
    (directory := tmp_path / "model").mkdir()
    path = write_gguf(directory / "m-Q4_K.gguf", GgmlType.Q4_K, architecture="mamba")
    with start_mock_hub(directory, tmp_path / "hub") as (env, sent_bytes):
        error = run_cli(env, "serve", f"{REPOSITORY}:Q4_K", "--port", 0, expect_failure=True)
    assert "'mamba' is not supported" in error
    assert sent_bytes[path.name] < path.stat().st_size * 0.6


def test_ministral3_file_matches_original_config(tmp_path):
    def add_rope(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(128)
        writer.add_rope_scaling_yarn_log_mul(1.0)
        writer.add_attn_temperature_scale(0.1)

    path = write_gguf(tmp_path / "m.gguf", GgmlType.Q4_K, "mistral3", add_metadata=add_rope)
    directory = resolve_model_directory(str(path))
    config = read_model_config(directory)
    assert (config.max_model_len, config.layers[0].mixer.rope.magnitude) == (512, 1)
    assert config.layers[0].mixer.position_scale.interval == 128
    query_weight = read_gguf_index(directory).tensors["layers.0.self_attn.q_proj.weight"]
    assert query_weight.interleaved_head_size == HIDDEN_SIZE // 4


def test_yarn_scaling_matches_original_config(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    rope |= {"attn_factor": 0.878, "rope_theta": 500.0, "truncate": False}

    def add_yarn(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_attn_factor(rope["attn_factor"])
        writer.add_bool("llama.rope.scaling.yarn_truncate", rope["truncate"])

    path = write_gguf(tmp_path / "m.gguf", GgmlType.Q4_K, add_metadata=add_yarn)
    config = LlamaConfig(
        hidden_size=HIDDEN_SIZE,
        num_attention_heads=4,
        max_position_embeddings=512,
        rope_parameters=rope,
    )
    expected_frequencies, expected_magnitude = ROPE_INIT_FUNCTIONS["yarn"](config)
    actual = read_model_config(resolve_model_directory(str(path))).layers[0].mixer.rope
    assert actual.magnitude == pytest.approx(expected_magnitude)
    # The reference computes a float32 power, whose error is up to log(theta) * 6e-8 per operation.
    np.testing.assert_allclose(actual.frequencies, expected_frequencies, rtol=1e-5)


def build_sentencepiece(architecture, added_tokens):
    """Return the tokenizer and the stop tokens of a vocabulary with these tokens and types."""
    token_types = dict.fromkeys(["▁", "\n", "H", "i", "Hi", "▁Hi"], gguf.TokenType.NORMAL)
    token_types |= added_tokens
    tokenizer, _, stop_token_ids = build_tokenizer(
        {
            "general.architecture": architecture,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": list(token_types),
            "tokenizer.ggml.token_type": list(token_types.values()),
            "tokenizer.ggml.scores": [0.0] * len(token_types),
        }
    )
    return tokenizer, set(map(tokenizer.id_to_token, stop_token_ids))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("phi3", ["<|user|>", "▁Hi", "<|end|>", "<|assistant|>"]),
        ("llama", ["<|user|>", "▁", "\n", "Hi", "<|end|>", "▁", "\n", "<|assistant|>", "▁", "\n"]),
    ],
)
def test_only_phi3_tokens_absorb_whitespace(tmp_path, architecture, expected):
    role_tokens = dict.fromkeys(["<|user|>", "<|end|>", "<|assistant|>"], gguf.TokenType.CONTROL)
    tokenizer, _ = build_sentencepiece(architecture, role_tokens)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompt = "<|user|>\nHi<|end|>\n<|assistant|>\n"
    [ids] = Tokenizer(tmp_path).encode([prompt], add_special_tokens=False)
    assert list(map(tokenizer.id_to_token, ids)) == expected


def test_end_of_text_tokens_stop_only_if_control_tokens():
    controls = dict.fromkeys(["<|end_of_text|>", "<eos>", "</s>"], gguf.TokenType.CONTROL)
    assert build_sentencepiece("llama", controls)[1] == controls.keys()
    gemma_tokens = {"<eos>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.USER_DEFINED}
    assert build_sentencepiece("gemma3", gemma_tokens)[1] == {"<eos>"}


def test_select_gguf_files_by_quantization():
    names = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-bf16.gguf", "mmproj-f16.gguf", "README.md"]
    shards = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert (
        select_gguf_files(names, "q4_k_m")
        == select_gguf_files(names, "m-Q4_K_M.gguf")
        == ["m-Q4_K_M.gguf"]
    )
    draft_heads = ["mtp-m-Q8_0.gguf", "MTP/eagle3-m-Q8_0.gguf"]
    assert select_gguf_files(names + draft_heads + shards[::-1], "Q8_0") == shards
    with pytest.raises(StartError, match=r"available: m-bf16\.gguf, m-Q4_K_M"):
        select_gguf_files(names, "F16")


def test_file_in_hub_cache_is_served_offline(tmp_path):
    repository, commit = tmp_path / "models--org--m-GGUF", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    write_gguf(repository / "snapshots" / commit / "m-Q4_0.gguf", GgmlType.Q4_0)
    with start_server(
        "org/m-GGUF:q4_0", env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    ) as server:
        assert server.client.models.retrieve("org/m-GGUF:q4_0").precision == "q4"
