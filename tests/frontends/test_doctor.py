import ctypes.util
import json
import os
import shutil

import pytest
from tokenizers import Tokenizer

from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.server import get_startup_error, run_cli, start_server
from tiercel.errors import format_size
from tiercel.models.source import resolve_model_directory
from tiercel.models.vision.encoder import plan_vision_encoder
from tiercel.models.vision.processors import read_image_processor
from tiercel.ops import supported_isas

requires_no_driver = pytest.mark.skipif(
    bool(ctypes.util.find_library("cuda")), reason="an NVIDIA driver is installed"
)


def test_doctor_reports_hardware_and_model_fit(tiny_model):
    report = run_cli(os.environ, "doctor")
    assert supported_isas()[0] in report
    assert "B at q4" in report
    assert "q8: yes" in run_cli(os.environ, "doctor", tiny_model)
    error = run_cli(os.environ, "doctor", tiny_model, "--kv-mib", 9999999, expect_failure=True)
    assert "not enough memory" in error


def test_doctor_needs_only_config_and_applies_flags(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    report = run_cli(os.environ, "doctor", tmp_path, "--precision", "q4", "--context", 512)
    assert "on CPU at q4" in report
    assert report.endswith("a context of 512\n")
    report = run_cli(os.environ, "doctor", tmp_path, "--context", 1025)
    assert report.endswith("a context of 1024\n")


def test_doctor_downloads_no_weights_and_predicts_serve(tiny_model, tmp_path):
    with start_mock_hub(tiny_model, tmp_path) as (env, sent_bytes):
        report = run_cli(env, "doctor", REPOSITORY)
        assert sent_bytes["model.safetensors"] == sent_bytes["tokenizer.json"] == 0
        with start_server(REPOSITORY, env=env) as server:
            [model] = server.http.get("/v1/models").json()["data"]
    assert f"on CPU at {model['precision']}," in report
    assert report.endswith(f"a context of {model['max_model_len']}\n")


def test_doctor_counts_the_image_encoder_without_its_weights(tmp_path):
    directory = resolve_model_directory("HuggingFaceTB/SmolVLM-256M-Instruct")
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copy(directory / name, tmp_path)
    processor = read_image_processor(directory, Tokenizer.from_file(f"{directory}/tokenizer.json"))
    plan = plan_vision_encoder(directory, "auto", processor.max_patch_count, on_gpu=False)
    summary = run_cli(os.environ, "doctor", tmp_path).splitlines()[-1]
    assert f"{format_size(plan.memory_bytes)} for the image encoder" in summary
    assert "image" not in run_cli(os.environ, "doctor", tmp_path, "--no-vision").splitlines()[-1]


@pytest.mark.parametrize(
    ("file_name", "content", "message_part"),
    [
        ("config.json", {"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM'"),
        (
            "config.json",
            {"architectures": ["LlamaForCausalLM"], "hidden_act": "relu"},
            "hidden_act",
        ),
        ("modules.json", [{"type": "models.LSTM"}], "'models.LSTM'"),
        ("tokenizer.json", None, "no tokenizer.json"),
    ],
)
def test_unsupported_model_is_rejected_before_weights_download(
    tiny_model, tmp_path, file_name, content, message_part
):
    path = shutil.copytree(tiny_model, tmp_path / "model") / file_name
    if content:
        path.write_text(json.dumps(content))
    else:
        path.unlink()
    with start_mock_hub(path.parent, tmp_path / "hub") as (env, sent_bytes):
        assert message_part in run_cli(env, "doctor", REPOSITORY, expect_failure=True)
        assert message_part in run_cli(env, "serve", REPOSITORY, "--port", 0, expect_failure=True)
    assert sent_bytes["model.safetensors"] == 0


@requires_no_driver
def test_missing_gpu_driver_is_reported(tiny_model):
    assert "none: no NVIDIA driver" in run_cli(os.environ, "doctor")
    assert "no NVIDIA driver is installed" in get_startup_error(tiny_model, "--device", "cuda")
