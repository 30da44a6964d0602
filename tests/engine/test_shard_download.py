"""The weight files that are downloaded and read, for the shard names of published checkpoints."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tiercel.models.files import list_weight_files

_DOWNLOAD_SCRIPT = f"""
from tiercel.models.source import resolve_model_directory
print(resolve_model_directory({REPOSITORY!r}))
"""


def write_repository(directory, file_names, indexed_names):
    directory.mkdir()
    (directory / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    (directory / "tokenizer.json").write_text("{}")
    index = {"weight_map": {f"{name}.weight": name for name in indexed_names}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in file_names:
        save_file({f"{name}.weight": np.zeros(4, np.float32)}, directory / name)
    return directory


def run_download(env):
    command = [sys.executable, "-c", _DOWNLOAD_SCRIPT]
    return Path(subprocess.check_output(command, env=env, text=True).strip())


def test_download_follows_the_index_and_resumes(tmp_path):
    shards = ["layers-0.safetensors", "outside.safetensors"]  # as in Qwen3.6-27B-FP8
    repository = write_repository(tmp_path / "m", [*shards, "consolidated.safetensors"], shards)
    with start_mock_hub(repository, tmp_path / "hub") as (env, sent_bytes):
        directory = run_download(env | {"TIERCEL_CACHE": str(tmp_path / "first")})
        (directory / shards[1]).unlink()
        assert run_download(env | {"TIERCEL_CACHE": str(tmp_path / "second")}) == directory
    assert [path.name for path in list_weight_files(directory)] == shards
    assert sent_bytes["consolidated.safetensors"] == 0


@pytest.mark.parametrize(
    ("indexed_stems", "expected_stems"),
    [
        (["model", "model_mtp"], ["model", "model_mtp"]),
        (["model", "model_visual"], ["model"]),
        (["model-00001-of-00002", "model_mtp"], ["model"]),
    ],
)
def test_index_extends_a_single_file_only_if_it_lists_it(tmp_path, indexed_stems, expected_stems):
    indexed_names = [f"{stem}.safetensors" for stem in indexed_stems]
    file_names = ["model.safetensors", "model_mtp.safetensors"]
    directory = write_repository(tmp_path / "m", file_names, indexed_names)
    assert [path.stem for path in list_weight_files(directory)] == expected_stems
