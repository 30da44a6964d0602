"""The vision encoders against transformers."""

import dataclasses
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.architectures import estimate_max_error
from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.numerics import compute_relative_error
from tests.support.vision_towers import (
    LAYER_COUNT,
    TOWERS,
    compute_reference_embeddings,
    make_random_tile,
    save_random_tower,
    start_vision_encoder,
)
from tiercel import _engine
from tiercel.errors import StartError
from tiercel.models.source import resolve_model_directory
from tiercel.models.vision.encoder import plan_vision_encoder
from tiercel.models.vision.processor import ImageTile
from tiercel.ops import Processor

MAX_PATCH_COUNT = 1100


@pytest.fixture(scope="module")
def get_tower(tmp_path_factory):
    @cache
    def save_tower(name):
        directory = tmp_path_factory.mktemp(name)
        return directory, save_random_tower(directory, name)

    return save_tower


def start_encoder(device, directory, precision="auto", **plan_fields):
    on_gpu = isinstance(device, _engine.Gpu)
    plan = plan_vision_encoder(directory, precision, MAX_PATCH_COUNT, on_gpu=on_gpu)
    return start_vision_encoder(device, directory, dataclasses.replace(plan, **plan_fields))


def assert_matches_reference(encoder, model, sizes, precision):
    for size in sizes:
        tile = make_random_tile(model, *size)
        expected, actual = compute_reference_embeddings(model, tile), encoder.encode_tile(tile)
        assert actual.shape == expected.shape
        assert compute_relative_error(actual, expected) < estimate_max_error(precision, LAYER_COUNT)


def rewrite_tensors(directory, rewrite):
    path = directory / "model.safetensors"
    save_file(rewrite({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize("precision", ["bf16", "auto"])
@pytest.mark.parametrize("name", TOWERS)
def test_embeddings_match_reference(get_tower, name, precision):
    directory, model = get_tower(name)
    encoder = start_encoder(Processor(2), directory, precision)
    assert_matches_reference(encoder, model, TOWERS[name][2], precision)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("gemma3", (16, 16)),
        ("qwen3_vl", (10, 14)),
        ("gemma4", (9, 15)),
        ("gemma4_clipped", (9, 15)),
    ],
)
def test_every_backend_matches_reference(device, get_tower, name, size):
    directory, model = get_tower(name)
    encoder = start_encoder(device, directory, block_rows=128)
    assert_matches_reference(encoder, model, [size], "auto")


def test_embeddings_depend_only_on_the_tile(get_tower):
    directory, model = get_tower("qwen3_vl")
    tiles = [make_random_tile(model, *size) for size in [(26, 42), (6, 10), (10, 6)]]
    expected = [start_encoder(Processor(1), directory).encode_tile(tile) for tile in tiles]
    encoder = start_encoder(Processor(2), directory, block_rows=32)
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(encoder.encode_tile, 2 * tiles))
    for actual, embeddings in zip(results, 2 * expected, strict=True):
        np.testing.assert_array_equal(actual, embeddings)


@pytest.mark.parametrize("prefix", ["vision_tower.", "vision_tower.vision_model."])
def test_gemma3_loads_with_either_tensor_prefix(tmp_path, prefix):
    model = save_random_tower(tmp_path, "gemma3")

    def rename_tensor(name):
        return name.replace("vision_model.", "").replace("vision_tower.", prefix)

    rewrite_tensors(tmp_path, lambda tensors: {rename_tensor(n): t for n, t in tensors.items()})
    assert_matches_reference(start_encoder(Processor(2), tmp_path), model, [(16, 16)], "auto")


def test_smolvlm_matches_reference_on_real_weights():
    directory = resolve_model_directory("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    fractal = Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 50)
    gradient = Image.linear_gradient("L").resize(fractal.size)
    pixels = np.stack([fractal, gradient, gradient.rotate(90)]).astype(np.float32) / 127.5 - 1
    patches = pixels.reshape(3, 32, 16, 32, 16).transpose(1, 3, 0, 2, 4).reshape(1024, -1)
    tile = ImageTile(patches, 32, 32)
    actual = start_encoder(Processor(2), directory).encode_tile(tile)
    error = compute_relative_error(actual, compute_reference_embeddings(model, tile))
    assert error < estimate_max_error("auto", layer_count=12)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("idefics3", (8, 8), "a tile must have 16x16 patches, got 8x8"),
        ("qwen3_5", (3, 4), "3x4 patches is not divisible by 2"),
        ("qwen3_5", (40, 40), "the patch count must be between 1 and 1100, got 1600"),
        ("gemma4", (3, 81), "3x81 patches exceeds 80"),
    ],
)
def test_unsupported_tile_is_rejected(get_tower, name, size, message):
    directory, model = get_tower(name)
    with pytest.raises(ValueError, match=message):
        start_encoder(Processor(1), directory).encode_tile(make_random_tile(model, *size))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("idefics3", {"hidden_act": "quick_gelu"}, "hidden_act 'quick_gelu' is not supported"),
        ("idefics3", {"image_size": 40}, "10 patches per side cannot be merged in groups of 4"),
        ("qwen3_5", {"num_position_embeddings": 60}, "must be a square"),
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 3]}, "between 0 and 2, got 3"),
        ("gemma4", {"head_dim": 30}, "must be a multiple of 4"),
    ],
)
def test_unsupported_config_is_rejected(get_tower, tmp_path, name, fields, message):
    directory, _ = get_tower(name)
    config = json.loads((directory / "config.json").read_text())
    config["vision_config"] |= fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(directory / "model.safetensors")
    with pytest.raises(StartError, match=message):
        start_encoder(Processor(1), tmp_path)


def test_different_input_bounds_of_a_fused_matrix_are_rejected(tmp_path):
    save_random_tower(tmp_path, "gemma4_clipped")
    name = "model.vision_tower.encoder.layers.1.self_attn.k_proj.input_max"
    rewrite_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name] + 1})
    with pytest.raises(StartError, match=r"input_max of .*layers\.1\.self_attn\.q_proj"):
        start_encoder(Processor(1), tmp_path)


def test_processor_files_are_downloaded_but_not_required_offline(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "preprocessor_config.json").write_text('{"do_resize": true}')
    script = (
        "from tiercel.models.source import resolve_model_directory\n"
        f"print(resolve_model_directory('{REPOSITORY}'), end='')"
    )
    command = [sys.executable, "-c", script]
    with start_mock_hub(directory, tmp_path / "hub") as (env, _):
        snapshot = subprocess.check_output(command, env=env, text=True)
    Path(snapshot, "preprocessor_config.json").unlink()
    offline_env = env | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output(command, env=offline_env, text=True) == snapshot
