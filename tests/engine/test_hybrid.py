"""Families with recurrent layers as small random models, compared with transformers in float32."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from tests.support.architectures import TOKENS, load_rounded_reference
from tests.support.engine import compute_logits, generate_outputs, pack_model, start_engine
from tests.support.hybrid import HYBRID_DECODERS, MAX_HYBRID_KL, save_hybrid_model
from tests.support.invariance import assert_logits_are_batch_invariant
from tests.support.models import (
    SMALL_MODEL,
    compute_mean_kl,
    compute_reference_logits,
    copy_with_config,
    load_reference_model,
    load_reference_tokenizer,
    log_softmax,
    save_random_lora,
)
from tests.support.moe import compute_typical_kl
from tests.support.quantization import QUANTIZERS, save_quantized_model
from tests.support.server import start_server
from tiercel import _engine
from tiercel.cli import doctor
from tiercel.errors import StartError
from tiercel.model_spec import ModelSpec
from tiercel.models.architectures import read_model_config
from tiercel.models.generation_defaults import read_generation_defaults
from tiercel.models.lora_checkpoint import LoraCheckpoint
from tiercel.models.memory_plan import DeviceMemory
from tiercel.models.source import resolve_model_directory
from tiercel.ops import Processor, supported_isas
from tiercel.settings import Settings

DENSE_FAMILIES = ("qwen3_5", "lfm2")


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    return cache(lambda family: save_hybrid_model(tmp_path_factory.mktemp(family), family))


def compute_kl(family, expected, actual):
    return (compute_mean_kl if family in DENSE_FAMILIES else compute_typical_kl)(expected, actual)


@pytest.mark.parametrize("precision", MAX_HYBRID_KL)
@pytest.mark.parametrize("family", HYBRID_DECODERS)
def test_matches_reference_across_chunks(get_model, family, precision):
    directory = get_model(family)
    expected = compute_reference_logits(load_rounded_reference(directory, precision), TOKENS)
    engine = start_engine(directory, precision=precision, threads=1, max_num_batched_tokens=90)
    assert compute_kl(family, expected, compute_logits(engine, TOKENS)) < MAX_HYBRID_KL[precision]


@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_each_isa_matches_reference_while_decoding(get_model, family):
    reference = load_reference_model(get_model(family))
    for isa in supported_isas():
        engine = start_engine(
            get_model(family), precision="bf16", device=Processor(1, isa), threads=1
        )
        [output] = generate_outputs(engine, [TOKENS[:40]], 30)
        expected = compute_reference_logits(reference, TOKENS[:40] + output.tokens[:-1])[39:]
        assert compute_mean_kl(expected, output.logits) < MAX_HYBRID_KL["bf16"], isa


@pytest.mark.parametrize("parameter", ["A_log", "dt_bias", "norm.weight", "conv1d.weight"])
def test_bound_detects_wrong_parameter_in_one_layer(get_model, parameter):
    reference = load_reference_model(get_model("qwen3_5"))
    values = reference.get_parameter(f"model.layers.0.linear_attn.{parameter}").data
    values.copy_(values.flip(-1))
    actual = compute_logits(start_engine(get_model("qwen3_5"), precision="bf16", threads=1), TOKENS)
    expected = compute_reference_logits(reference, TOKENS)
    assert compute_mean_kl(expected, actual) > MAX_HYBRID_KL["bf16"]


def test_extreme_decays_match_reference(get_model, tmp_path):
    """The heads forget everything or nothing, and softplus overflows float32 if it is naive."""
    reference = load_reference_model(get_model("qwen3_5"))
    delta_net = reference.model.layers[0].linear_attn
    delta_net.A_log.data[:] = delta_net.A_log.new_tensor([5, -120, -8, 3, 0, -4])
    delta_net.dt_bias.data[:] = delta_net.A_log.new_tensor([0, 0, 200, -200, 19, 21])
    reference.save_pretrained(tmp_path)
    actual = compute_logits(start_engine(tmp_path, precision="bf16", threads=1), TOKENS)
    expected = compute_reference_logits(reference, TOKENS)
    assert compute_mean_kl(expected, actual) < MAX_HYBRID_KL["bf16"]


@pytest.mark.parametrize(
    ("family", "precision"),
    [*((family, "q8") for family in HYBRID_DECODERS), ("qwen3_5", "q4"), ("qwen3_5", "bf16")],
)
def test_logits_are_batch_invariant(get_model, family, precision):
    assert_logits_are_batch_invariant(get_model(family), precision, threads=2)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2_moe"])
def test_separate_and_stacked_experts_give_same_logits(get_model, tmp_path, family):
    directory = get_model(family)
    load_reference_model(directory).save_pretrained(tmp_path, save_original_format=False)
    assert b".experts.5." in (directory / "model.safetensors").read_bytes()
    assert b'.experts.gate_up_proj"' in (tmp_path / "model.safetensors").read_bytes()
    logits = [compute_logits(start_engine(d, threads=1), TOKENS) for d in (directory, tmp_path)]
    np.testing.assert_array_equal(*logits)


def test_legacy_and_nested_lfm2_configs_equal_current_one(get_model, tmp_path):
    current = json.loads((get_model("lfm2") / "config.json").read_text())
    legacy = current | {"layer_types": None, "full_attn_idxs": [1], "rope_theta": 500.0}
    legacy |= {"block_ff_dim": legacy.pop("intermediate_size"), "rope_parameters": None}
    legacy |= {"tie_embedding": True, "tie_word_embeddings": False}
    nested = {"architectures": ["Lfm2VlForConditionalGeneration"], "text_config": current}
    for fields in (legacy, nested):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        assert read_model_config(tmp_path) == read_model_config(get_model("lfm2"))


@pytest.mark.parametrize(
    ("family", "method", "matrix_format"),
    [
        ("qwen3_5", "gptq", "q4_unrotated"),
        ("qwen3_5_moe", "fp8 block", "q8"),
        ("qwen3_next", "awq", "q4_unrotated"),
        ("lfm2_moe", "w4a16 asymmetric", "q4_unrotated"),
    ],
)
def test_quantized_checkpoint_matches_reference(tmp_path, family, method, matrix_format):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}
    sizes |= {"shared_expert_intermediate_size": 64, "linear_num_value_heads": 4}
    source = save_hybrid_model(tmp_path / "m", family, **sizes)
    modules = r"_proj|_proj_(qkv|z|qkvz)|\.w[123]"
    quantized, dequantized = save_quantized_model(source, tmp_path, QUANTIZERS[method], modules)
    formats = pack_model(Processor(1), quantized, read_model_config(quantized)).config.formats
    assert formats["layers.0.in_proj"] == formats["layers.1.qkv_proj"] == matrix_format
    assert formats.get("layers.0.beta_decay_proj", "bf16") == "bf16"
    expected = compute_reference_logits(load_reference_model(dequantized), TOKENS)
    actual = compute_logits(start_engine(quantized, threads=1), TOKENS)
    assert compute_kl(family, expected, actual) < MAX_HYBRID_KL["q8"]


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_5", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_lora_matches_peft(get_model, tmp_path, family, targets):
    base = get_model(family)
    reference = save_random_lora(base, tmp_path, target_modules=targets)
    expected = compute_reference_logits(reference, TOKENS)
    engine = start_engine(base, precision="bf16", threads=1)
    lora = LoraCheckpoint(tmp_path, read_model_config(base))
    adapter = _engine.LoraAdapter()
    for name, lora_a, lora_b in lora.iter_fused_weights():
        engine.add_lora_weights(adapter, name, lora_a, lora_b)
    [output] = generate_outputs(engine, [TOKENS], 1, prompt_logprobs=True, adapter=adapter)
    assert compute_kl(family, expected, output.logits) < MAX_HYBRID_KL["q8"]
    assert compute_kl(family, expected, compute_logits(engine, TOKENS)) > 10 * MAX_HYBRID_KL["q8"]


@pytest.mark.parametrize(
    ("family", "fields", "message_part"),
    [
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3}, "no attention layers"),
        ("qwen3_next", {"linear_num_value_heads": 5}, r"value_heads \(5\) must be a multiple"),
        ("qwen3_next", {"linear_key_head_dim": 48}, r"key_head_size \(48\) must be a multiple"),
        ("qwen3_next", {"linear_value_head_dim": 2**20}, "value_head_size must be between"),
        ("lfm2", {"conv_L_cache": 17}, "kernel_size must be between 1 and 16"),
        ("lfm2", {"hidden_size": 80}, r"hidden_size \(80\) must be a multiple"),
        ("lfm2", {"sliding_window": 128}, "sliding_window 128 is not supported"),
    ],
)
def test_unsupported_config_is_rejected(get_model, tmp_path, family, fields, message_part):
    with pytest.raises(StartError, match=message_part):
        read_model_config(copy_with_config(get_model(family), tmp_path, fields))


def test_stop_token_comes_from_text_config_without_generation_config(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    assert read_generation_defaults(tmp_path).get_stop_token_ids() == [7]


def test_doctor_needs_only_config(get_model, tmp_path, capsys):
    shutil.copy(get_model("qwen3_5_moe") / "config.json", tmp_path)
    doctor._check_model(
        tmp_path,
        ModelSpec("m", str(tmp_path)),
        Settings(device="cpu"),
        {"CPU": DeviceMemory(2**33)},
    )
    assert "on CPU at q8" in capsys.readouterr().out


def test_server_reply_matches_reference(tmp_path):
    directory = save_hybrid_model(tmp_path, "qwen3_5", vocab_size=49152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(resolve_model_directory(SMALL_MODEL) / name, directory)
    messages = [{"role": "user", "content": "Describe a recurrent state. " * 20}]
    with start_server(f"hybrid={directory}", "--precision", "bf16", "--threads", 1) as server:
        first, second = (
            server.client.chat.completions.create(
                model="hybrid", messages=messages, max_tokens=5, temperature=0, logprobs=True
            )
            for _ in range(2)
        )
    assert second.choices[0].logprobs == first.choices[0].logprobs
    assert second.usage.prompt_tokens_details.cached_tokens > 0
    prompt = load_reference_tokenizer().apply_chat_template(messages, add_generation_prompt=True)
    logits = compute_reference_logits(load_reference_model(directory), prompt["input_ids"])
    expected = log_softmax(logits[-1]).max()
    max_error = 3 * (2 * MAX_HYBRID_KL["bf16"]) ** 0.5  # three standard deviations of a logit
    assert first.choices[0].logprobs.content[0].logprob == pytest.approx(expected, abs=max_error)
