"""The OpenVINO and ONNX Runtime baselines. Both are libraries, so scripts/ adds an HTTP server.

They run in a separate virtual environment, because their exporters need a different version of
transformers.
"""

import sys
from pathlib import Path
from random import Random

from bench import prompts
from bench.baselines.common import CACHE_DIRECTORY, get_cache_key, run_command
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo

_PACKAGES = [
    "nncf==3.5.*",
    "onnx",
    "onnxruntime==1.32.*",
    "openvino-genai==2026.4.*",
    "optimum-intel==2.4.*",
    "torch==2.13.0",
]
_VENV_DIRECTORY = CACHE_DIRECTORY / "runtimes"
_SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
# Setting CI disables telemetry without writing an opt-out file to the user's home directory.
_DISABLE_TELEMETRY = ["env", "CI=true", "ORT_DISABLE_TELEMETRY=1"]


def make_decoder_command(model: ModelInfo, weight_format: str, *flags: str) -> list[str]:
    """Return the server command. `weight_format` is int8, int4 or fp16."""
    return [
        *_make_script_command("decoder_server.py"),
        str(_export_decoder(model, weight_format)),
        "--threads",
        str(CORE_COUNT),
        *flags,
    ]


def make_encoder_command(model: ModelInfo, runtime: str) -> list[str]:
    texts = [
        prompts.generate_text(10 + 2 * index, Random(f"calibration {index}")) for index in range(56)
    ]
    directory = _convert_model(
        f"{runtime}-{get_cache_key(model)}", "quantize.py", runtime, str(model.directory), *texts
    )
    batch_size = 8 if runtime == "openvino" else 2  # The fastest sizes tested, from 1 to 16.
    return [
        *_make_script_command("encoder_server.py"),
        runtime,
        str(directory),
        f"--threads={CORE_COUNT}",
        f"--batch={batch_size}",
    ]


def _export_decoder(model: ModelInfo, weight_format: str) -> Path:
    return _convert_model(
        f"openvino-{weight_format}-{get_cache_key(model)}",
        "export.py",
        weight_format,
        str(model.directory),
    )


def _convert_model(name: str, script: str, *arguments: str) -> Path:
    directory, partial_directory = CACHE_DIRECTORY / name, CACHE_DIRECTORY / f"{name}.part"
    if not directory.exists():
        run_command(*_make_script_command(script), partial_directory, *arguments)
        partial_directory.rename(directory)
    return directory


def _make_script_command(script: str) -> list[str]:
    python, stamp_file = _VENV_DIRECTORY / "bin/python", _VENV_DIRECTORY / "packages"
    if not stamp_file.exists() or stamp_file.read_text().split() != _PACKAGES:
        print("Installing OpenVINO and ONNX Runtime, which may take some minutes", file=sys.stderr)
        run_command(sys.executable, "-m", "venv", _VENV_DIRECTORY)
        run_command(python, "-m", "pip", "install", *_PACKAGES)
        # Text models do not need torchvision, and it fails to import with some PyTorch builds.
        run_command(python, "-m", "pip", "uninstall", "--yes", "torchvision")
        stamp_file.write_text("\n".join(_PACKAGES))
    return [*_DISABLE_TELEMETRY, str(python), str(_SCRIPT_DIRECTORY / script)]
