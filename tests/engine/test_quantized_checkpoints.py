"""Checkpoints that were published with quantized weights."""

import io
import json
import re
import tracemalloc
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.architectures import MAX_KL, TOKENS, save_random_model
from tests.support.engine import compute_logits, pack_model, start_engine
from tests.support.models import (
    compute_mean_kl,
    compute_reference_logits,
    load_reference_model,
    save_random_lora,
)
from tests.support.moe import compute_typical_kl
from tests.support.numerics import compute_relative_error, make_normal_array
from tests.support.quantization import QUANTIZERS, save_checkpoint, save_quantized_model
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.models.checkpoint import Checkpoint
from tiercel.models.lora_checkpoint import LoraCheckpoint
from tiercel.models.precision import get_precision
from tiercel.models.source import resolve_model_directory
from tiercel.ops import Matrix, Processor, supported_isas

Q4_NAMES = [
    *("w4a16", "w4a16 asymmetric", "w4a16 channel", "w2a16"),
    *("awq", "gptq", "gptq v2", "gptq 2-bit"),
]
FP4_NAMES = ["mxfp4", "nvfp4", "nvfp4, modelopt"]
GRID_FORMATS = dict.fromkeys([*Q4_NAMES, "gptq act-order"], "q4_unrotated")
GRID_FORMATS |= dict.fromkeys(FP4_NAMES, "fp4")
WEIGHT = torch.tensor(make_normal_array(96, 256))


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    fields = {"hidden_size": 128, "intermediate_size": 256}
    return save_random_model(tmp_path_factory.mktemp("float"), "qwen2", fields)


def open_checkpoint(directory, parts, quantization_config):
    tensors = {f"model.m.{part}": tensor for part, tensor in parts.items()}
    config = {"quantization_config": quantization_config}
    return Checkpoint(save_checkpoint(directory, tensors, config))


def write_config(float_model, directory, quantization_config):
    config = json.loads((float_model / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def make_compressed_config(weights, **fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": groups} | fields


def list_q4_matrices(config):
    return [name for name, format_name in config.formats.items() if format_name == "q4_unrotated"]


@pytest.mark.parametrize("name", QUANTIZERS)
def test_dequantization_matches_library(tmp_path, name):
    parts, expected = QUANTIZERS[name].quantize(WEIGHT)
    assert compute_relative_error(expected.numpy(), WEIGHT.numpy()) < 0.5
    checkpoint = open_checkpoint(tmp_path, parts, QUANTIZERS[name].config)
    tensor = checkpoint.get_tensor("m.weight", *WEIGHT.shape)
    # compressed-tensors rounds NVFP4's scales and products to bfloat16.
    tolerance = 2**-7 if "nvfp4" in name else 0
    for rows in (slice(None), slice(3, 5), slice(31, 67), slice(90, 200), slice(7, 7)):
        np.testing.assert_allclose(tensor[rows], expected[rows], rtol=tolerance)
    grid = checkpoint.find_grid(["m"])
    assert (grid and grid.format) == GRID_FORMATS.get(name)


def test_gpt_oss_experts_match_transformers(tmp_path):
    blocks = torch.randint(0, 256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 10, 2), dtype=torch.uint8)
    parts = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    checkpoint = open_checkpoint(tmp_path, parts, {"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    np.testing.assert_array_equal(checkpoint.get_tensor("m.down_proj", 3, 64, 10)[1:], expected[1:])


def test_fused_fp8_experts_match_transformers(tmp_path):
    quantizer = QUANTIZERS["fp8 block"]
    experts, expected = zip(*map(quantizer.quantize, (WEIGHT, WEIGHT.flip(0) * 3)), strict=True)
    parts = {
        part.replace("weight", "down_proj"): torch.stack([expert[part] for expert in experts])
        for part in experts[0]
    }
    checkpoint = open_checkpoint(tmp_path, parts, quantizer.config)
    np.testing.assert_array_equal(checkpoint.get_tensor("m.down_proj", 2, 96, 256)[:], expected)


def test_gptq_v1_zero_point_of_zero_wraps_around(tmp_path):
    parts, _ = QUANTIZERS["gptq"].quantize(WEIGHT)
    values = []
    for format_name, word in (("gptq", 0x77777F7F), ("gptq_v2", 0x88888080 - 2**32)):
        parts["qzeros"].fill_(word)
        config = QUANTIZERS["gptq"].config | {"checkpoint_format": format_name}
        values.append(open_checkpoint(tmp_path, parts, config).tensors["m.weight"][:])
    np.testing.assert_array_equal(*values)


def test_compressed_act_order_assigns_columns_to_groups(tmp_path):
    """compressed-tensors no longer writes this form, so a permuted matrix is the reference."""
    parts, expected = QUANTIZERS["w4a16"].quantize(WEIGHT)
    word_order = torch.randperm(32, generator=torch.Generator().manual_seed(0))
    order = (8 * word_order[:, None] + torch.arange(8)).flatten()
    parts |= {"weight_packed": parts["weight_packed"][:, word_order], "weight_g_idx": order // 128}
    config = make_compressed_config({"group_size": 128, "actorder": "group"})
    checkpoint = open_checkpoint(tmp_path, parts, config)
    np.testing.assert_array_equal(checkpoint.tensors["m.weight"][:], expected[:, order])
    column_order = np.frombuffer(checkpoint.find_grid(["m"]).column_order, np.int32)
    assert (order.numpy() // 128)[column_order].tolist() == [0] * 128 + [1] * 128


def test_act_order_has_no_grid_if_groups_cannot_be_aligned(tmp_path):
    config, quantize = QUANTIZERS["gptq act-order"]
    parts, _ = quantize(WEIGHT)
    indices = {"a": parts["g_idx"], "b": parts["g_idx"].flip(0), "c": torch.arange(256) % 3}
    tensors = {
        f"{module}.{part}": tensor
        for module in indices
        for part, tensor in (parts | {"g_idx": indices[module]}).items()
    }
    checkpoint = open_checkpoint(tmp_path, tensors, config)
    assert checkpoint.find_grid(["m.a"])
    assert checkpoint.find_grid(["m.b"])
    assert checkpoint.find_grid(["m.a", "m.b"]) is checkpoint.find_grid(["m.c"]) is None


@pytest.mark.parametrize("name", FP4_NAMES)
def test_fp4_keeps_checkpoint_values(tmp_path, name):
    parts, _ = QUANTIZERS[name].quantize(WEIGHT * torch.logspace(-3, 0, 256))
    tensor = open_checkpoint(tmp_path, parts, QUANTIZERS[name].config).tensors["m.weight"]
    for isa in supported_isas():
        # With a maximum of 127, the input's scale is exactly 1.
        actual = Matrix(Processor(1, isa), tensor, format="fp4")(127 * np.eye(256)).T
        np.testing.assert_allclose(actual, 127 * tensor[:], rtol=0 if name == "mxfp4" else 2**-21)


@pytest.mark.parametrize("name", Q4_NAMES)
def test_q4_keeps_checkpoint_grid(name):
    """A group's step and center are rounded to 1/127 of the row's largest. A new grid costs 7%."""
    _, expected = QUANTIZERS[name].quantize(WEIGHT)
    matrix = Matrix(Processor(1), expected.numpy(), format="q4_unrotated")
    assert compute_relative_error(matrix(np.eye(256)).T, expected.numpy()) < 0.007


@pytest.mark.parametrize(
    "name", ["fp8 block", "w8a8", "w4a16", "awq", "gptq", "gptq act-order", "mxfp4", "nvfp4"]
)
def test_quantized_model_matches_dequantized_reference(float_model, tmp_path, name):
    quantized, dequantized = save_quantized_model(float_model, tmp_path, QUANTIZERS[name])
    config = read_model_config(quantized)
    assert get_precision(config) == ("q4" if name in GRID_FORMATS else "q8")
    formats = pack_model(Processor(1), quantized, config).config.formats
    assert formats["layers.1.qkv_proj"] == GRID_FORMATS.get(name, "q8")
    expected = compute_reference_logits(load_reference_model(dequantized), TOKENS)
    assert compute_mean_kl(expected, compute_logits(start_engine(quantized), TOKENS)) < MAX_KL["q8"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mixtral", "awq"),
        ("mixtral", "nvfp4"),
        ("qwen3_moe", "gptq act-order"),
        ("qwen3_moe", "fp8 block"),
    ],
)
def test_quantized_experts_match_dequantized_reference(tmp_path, family, name):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    fields = sizes | {"num_local_experts": 4, "num_experts_per_tok": 2}
    source = save_random_model(tmp_path / "float", family, fields)
    quantized, dequantized = save_quantized_model(source, tmp_path, QUANTIZERS[name])
    packed = pack_model(Processor(1), quantized, read_model_config(quantized))
    assert packed.config.formats["layers.1.expert_gate_up_proj.3"] == GRID_FORMATS.get(name, "q8")
    expected = compute_reference_logits(load_reference_model(dequantized), TOKENS)
    actual = compute_logits(start_engine(quantized), TOKENS)
    assert compute_typical_kl(expected, actual) < MAX_KL["q8"]


def test_mxfp4_gpt_oss_matches_transformers(tmp_path):
    fields = {"intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    source = save_random_model(tmp_path / "float", "gpt_oss", fields)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        weights = tensors.pop(name).float().mT
        parts, _ = QUANTIZERS["mxfp4"].quantize(weights.flatten(0, 1))
        tensors[f"{name}_blocks"] = parts["weight_packed"].reshape(*weights.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"].reshape(*weights.shape[:2], -1)
    quantized = save_checkpoint(tmp_path / "quantized", tensors, {})
    write_config(source, quantized, {"quant_method": "mxfp4", "dequantize": True})
    config = read_model_config(quantized)
    for formats in (config.formats, pack_model(Processor(1), quantized, config).config.formats):
        assert formats["layers.1.qkv_proj"] == "q8"
        assert (
            formats["layers.1.expert_gate_up_proj.3"]
            == formats["layers.1.expert_down_proj.0"]
            == "fp4"
        )
    expected = compute_reference_logits(load_reference_model(quantized).float(), TOKENS)
    actual = compute_logits(start_engine(quantized), TOKENS)
    assert compute_typical_kl(expected, actual) < MAX_KL["q8"]


def test_explicit_precision_overrides_checkpoint(float_model, tmp_path):
    for name, precision, expected in [
        ("awq", "q4", "q4_unrotated"),
        ("awq", "q8", "q8"),
        ("awq", "bf16", "bf16"),
        ("nvfp4", "q4", "fp4"),
        ("nvfp4", "q8", "q8"),
    ]:
        write_config(float_model, tmp_path, QUANTIZERS[name].config)
        assert read_model_config(tmp_path, precision).formats["layers.0.o_proj"] == expected


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "awq", "modules_to_not_convert": ["self_attn", "gate", "model.layers.0."]},
        {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn": {}, r"+:.*\.0\.": {"bits": 8}}},
        make_compressed_config(
            {"group_size": 32},
            ignore=["lm_head", "re:.*attn", "model.layers.0.mlp.up_proj", r"re:.*0\.mlp\.down"],
        ),
    ],
)
def test_excluded_modules_are_planned_as_q8(float_model, tmp_path, config):
    model_config = read_model_config(write_config(float_model, tmp_path, config))
    assert list_q4_matrices(model_config) == ["layers.1.gate_up_proj", "layers.1.down_proj"]


@pytest.mark.parametrize(
    "fields",
    [
        {"quant_algo": "NVFP4", "ignore": ["lm_head", "*self_attn*", "model.layers.0.*"]},
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "model.layers.1.mlp": {"quant_algo": "NVFP4"},
                "model.layers.1.self_attn.o_proj": {"quant_algo": "FP8"},
            },
        },
    ],
)
def test_modelopt_plans_fp4_only_for_nvfp4_modules(float_model, tmp_path, fields):
    write_config(float_model, tmp_path, {"quant_method": "modelopt"} | fields)
    formats = read_model_config(tmp_path).formats
    names = [name for name in formats if formats[name] == "fp4"]
    assert names == ["layers.1.gate_up_proj", "layers.1.down_proj"]


def test_float_modules_that_config_omits_are_packed_as_q8(float_model, tmp_path):
    quantized, _ = save_quantized_model(float_model, tmp_path, QUANTIZERS["gptq"], "down_proj")
    packed = pack_model(Processor(1), quantized, read_model_config(quantized))
    assert list_q4_matrices(packed.config) == ["layers.0.down_proj", "layers.1.down_proj"]


def test_merged_lora_is_not_rounded_to_checkpoint_grid(float_model, tmp_path):
    quantized, _ = save_quantized_model(float_model, tmp_path, QUANTIZERS["awq"])
    save_random_lora(float_model, tmp_path / "lora", target_modules=["v_proj"])
    config = read_model_config(quantized)
    lora = LoraCheckpoint(tmp_path / "lora", config)
    formats = load_packed_model(Processor(1), "m", quantized, config, tmp_path, lora).config.formats
    assert (formats["layers.0.qkv_proj"], formats["layers.0.o_proj"]) == ("q8", "q4_unrotated")


def test_mixed_precision_selects_scheme_for_each_module(tmp_path):
    tensors, groups, expected = {}, {}, {}
    for module, name in (("a", "w4a16"), ("b", "compressed fp8 channel"), ("c", "nvfp4")):
        config, quantize = QUANTIZERS[name]
        parts, expected[module] = quantize(WEIGHT)
        tensors |= {f"{module}.{part}": parts[part] for part in parts}
        fields = {"format": config["format"], "targets": [f"re:.*{module}$"]}
        groups[module] = config["config_groups"]["group_0"] | fields
    config = make_compressed_config({}, format="mixed-precision", config_groups=groups)
    checkpoint = open_checkpoint(tmp_path, tensors, config)
    for module, values in expected.items():
        np.testing.assert_allclose(checkpoint.tensors[f"m.{module}.weight"][:], values, rtol=2**-7)


def test_cache_key_includes_quantization_config(float_model, tmp_path):
    quantized, _ = save_quantized_model(float_model, tmp_path, QUANTIZERS["gptq"])
    key = pack_model(Processor(1), quantized, read_model_config(quantized)).key
    write_config(float_model, quantized, QUANTIZERS["gptq v2"].config)
    assert pack_model(Processor(1), quantized, read_model_config(quantized)).key != key


@pytest.mark.parametrize(
    ("config", "message_part"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"bits": 4}, "quant_method None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 0}, "group_size"),
        ({"quant_method": "gptq"}, "bits"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "regular expression"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        (make_compressed_config({}, format="marlin-24"), "format 'marlin-24'"),
        (make_compressed_config({"type": "float"}), "type 'float' and num_bits 4"),
        (make_compressed_config({"strategy": "group"}), "strategy 'group' with group_size None"),
        (make_compressed_config({}, transform_config={"config_groups": {}}), "transform_config"),
        (make_compressed_config({}, sparsity_config={"format": "sparse-bitmask"}), "sparsity"),
    ],
)
def test_unsupported_config_is_rejected_by_name(float_model, tmp_path, config, message_part):
    with pytest.raises(StartError, match=f"quantization_config: .*{re.escape(message_part)}"):
        read_model_config(write_config(float_model, tmp_path, config))


def test_unsupported_config_is_rejected_before_download(float_model, tmp_path, monkeypatch):
    def download_snapshot(*_, local_files_only=False, ignore_patterns=(), **__):
        skips_weights = any(fnmatch("model.safetensors", pattern) for pattern in ignore_patterns)
        assert local_files_only or skips_weights, "the weights were downloaded"
        return tmp_path

    config_path = write_config(float_model, tmp_path, {"quant_method": "hqq"}) / "config.json"
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: config_path)
    with pytest.raises(StartError, match="quant_method 'hqq'"):
        resolve_model_directory("org/quantized")


@pytest.mark.parametrize(
    ("name", "replaced_parts", "message_part"),
    [
        ("fp8 block", {"weight_scale_inv": torch.ones(3, 2)}, "shape (3, 2); expected (3, 4)"),
        ("fp8 block", {"weight_scale_inv": None}, "m.weight has dtype F8_E4M3"),
        ("fp8 block", {"weight": WEIGHT.to(torch.float8_e5m2)}, "m.weight has dtype F8_E5M2"),
        ("w4a16", {"weight_shape": torch.tensor([96, 128])}, "m.weight_packed has shape"),
        ("w4a16 asymmetric", {"weight_zero_point": None}, "no tensor m.weight_zero_point"),
        ("awq", {"scales": torch.ones(2, 96)}, "m.scales has shape"),
        ("gptq act-order", {"g_idx": None}, "no tensor m.g_idx"),
        ("gptq", {"g_idx": torch.arange(256)}, "m.g_idx has an index outside the range 0 to 3"),
        ("nvfp4", {"weight_global_scale": None}, "no tensor m.weight_global_scale"),
        ("nvfp4, modelopt", {"pre_quant_scale": torch.ones(256)}, "m.pre_quant_scale"),
    ],
)
def test_inconsistent_tensors_are_rejected_by_name(tmp_path, name, replaced_parts, message_part):
    parts = QUANTIZERS[name].quantize(WEIGHT)[0] | replaced_parts
    parts = {part: tensor for part, tensor in parts.items() if tensor is not None}
    with pytest.raises(StartError, match=re.escape(message_part)):
        open_checkpoint(tmp_path, parts, QUANTIZERS[name].config).get_tensor("m.weight", 96, 256)


def test_inconsistent_experts_are_rejected_by_name(tmp_path):
    parts = {"experts.down_proj_blocks": torch.zeros(3, 10, 2, 16, dtype=torch.uint8)}
    checkpoint = open_checkpoint(tmp_path, parts, {"quant_method": "mxfp4"})
    with pytest.raises(StartError, match=r"no tensor m\.experts\.down_proj_scale"):
        checkpoint.get_tensor("m.experts.2.down_proj.weight", 10, 64)


def test_inconsistent_tensor_fails_before_packing_and_only_if_used(
    float_model, tmp_path, monkeypatch
):
    directory, _ = save_quantized_model(float_model, tmp_path, QUANTIZERS["awq"])
    tensors = load_file(directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    name = max(name for name in tensors if name.endswith("down_proj.qweight"))
    unused = save_checkpoint(tmp_path / "a", tensors | {"visual.qweight": tensors[name]}, config)
    model_config = read_model_config(directory)
    assert get_precision(pack_model(Processor(1), unused, model_config).config) == "q4"

    del tensors[name.replace("qweight", "scales")]
    monkeypatch.delattr("tiercel.models.packing.Matrix")  # Packing any matrix would fail.
    with pytest.raises(StartError, match=r"no tensor .*down_proj\.scales"):
        pack_model(Processor(1), save_checkpoint(tmp_path / "b", tensors, config), model_config)


@pytest.mark.parametrize("name", ["fp8 block", "w4a16", "awq", "gptq act-order", "nvfp4"])
def test_memory_is_proportional_to_rows_read(tmp_path, name):
    parts, expected = QUANTIZERS[name].quantize(torch.tensor(make_normal_array(2048, 256)))
    tensor = open_checkpoint(tmp_path, parts, QUANTIZERS[name].config).tensors["m.weight"]
    tracemalloc.start()
    values = tensor[64:96]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 6 * values.nbytes < expected.nbytes / 8


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_appears_only_on_terminal(float_model, tmp_path, monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    load_packed_model(Processor(1), "m", float_model, read_model_config(float_model), tmp_path)
    assert "Packing weights" in stderr.getvalue() if is_terminal else not stderr.getvalue()
