"""Checkpoints that describe their quantization outside quantization_config, or not at all."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.architectures import save_random_model
from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config

_DOWNLOAD_SCRIPT = f"from tiercel.models.source import *; resolve_model_directory({REPOSITORY!r})"


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("float"), "qwen2", {})


def copy_model(float_model, directory, file_name, fields):
    path = shutil.copytree(float_model, directory / "model") / file_name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))
    (path.parent / "tokenizer.json").touch()
    return path.parent


def make_modelopt_fields(quant_algo):
    quantization = {"quant_algo": quant_algo, "kv_cache_quant_algo": "FP8", "group_size": 16}
    quantization |= {"exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt"}, "quantization": quantization}


@pytest.mark.parametrize(
    ("file_name", "fields", "expected_format"),
    [
        ("hf_quant_config.json", make_modelopt_fields("NVFP4"), "fp4"),
        ("hf_quant_config.json", make_modelopt_fields(None), "q8"),
        ("quantize_config.json", {"bits": 4, "desc_act": True}, "q4_unrotated"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "q4_unrotated"),
    ],
)
def test_separate_file_selects_format(float_model, tmp_path, file_name, fields, expected_format):
    formats = read_model_config(copy_model(float_model, tmp_path, file_name, fields)).formats
    assert (formats["layers.0.o_proj"], formats["lm_head"]) == (expected_format, "q8")


@pytest.mark.parametrize(
    ("file_name", "fields", "message"),
    [
        ("quantize_config.json", {"bits": 3}, "quantize_config.json: bits 3"),
        ("quant_config.json", {"w_bit": 3}, "quant_config.json: bits 3"),
        ("config.json", {"quantization": {"bits": 4, "group_size": 64}}, "quant_method 'mlx'"),
        ("config.json", {"compression_config": {"quant_method": "x"}}, "compression_config: "),
    ],
)
def test_unsupported_description_is_rejected(float_model, tmp_path, file_name, fields, message):
    with pytest.raises(StartError, match=message):
        read_model_config(copy_model(float_model, tmp_path, file_name, fields))


def download_with_tensors(float_model, directory, quant_algo, dtypes):
    """Add a tensor for each item of `dtypes`. Return the result and the downloaded fraction."""
    fields = make_modelopt_fields(quant_algo)
    path = copy_model(float_model, directory, "hf_quant_config.json", fields) / "model.safetensors"
    tensors = {name: torch.ones(4).to(dtype) for name, dtype in dtypes.items()}
    save_file(load_file(float_model / path.name) | tensors, path)
    with start_mock_hub(path.parent, directory / "hub") as (env, sent_bytes):
        command = [sys.executable, "-c", _DOWNLOAD_SCRIPT]
        result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    return result, sent_bytes[path.name] / path.stat().st_size


@pytest.mark.parametrize(
    ("quant_algo", "suffix", "dtype", "message"),
    [
        ("W4A8_AWQ", "weight", torch.uint8, "hf_quant_config.json: quant_algo 'W4A8_AWQ'"),
        ("FP8", "weight", torch.float8_e5m2, "o_proj.weight' has dtype 'F8_E5M2'"),
        ("NVFP4", "pre_quant_scale", torch.float32, "o_proj.pre_quant_scale' scales the input"),
        (None, "qweight", torch.int32, "config.json has no quantization_config"),
    ],
)
def test_rejection_precedes_download(float_model, tmp_path, quant_algo, suffix, dtype, message):
    dtypes = {f"model.layers.0.self_attn.o_proj.{suffix}": dtype}
    result, downloaded_fraction = download_with_tensors(float_model, tmp_path, quant_algo, dtypes)
    assert message in result.stderr
    assert downloaded_fraction < 0.1


def test_unused_module_does_not_prevent_download(float_model, tmp_path):
    dtypes = {
        "model.audio_tower.layers.0.fc.weight": torch.float8_e5m2,
        "model.visual.fc.pre_quant_scale": torch.float32,
        "mtp.layers.0.mlp.down_proj.qweight": torch.int32,
    }
    result, downloaded_fraction = download_with_tensors(float_model, tmp_path, None, dtypes)
    assert result.returncode == 0, result.stderr
    assert downloaded_fraction >= 1
