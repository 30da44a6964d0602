"""Vision encoders in GGUF mmproj files, compared with the checkpoints that they come from."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models

from tests.support.gguf_files import HIDDEN_SIZE, GgmlType, write_gguf
from tests.support.mmproj import write_mmproj
from tests.support.mock_hub import REPOSITORY, start_mock_hub
from tests.support.numerics import compute_relative_error
from tests.support.vision_towers import (
    TOWERS,
    make_random_tile,
    save_random_tower,
    start_vision_encoder,
)
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.gguf.mmproj import convert_mmproj
from tiercel.models.gguf.unpack import read_gguf_files
from tiercel.models.gguf_index import INDEX_FILE_NAME, GgufIndex
from tiercel.models.source import resolve_model_directory, select_mmproj_file
from tiercel.models.vision.encoder import plan_vision_encoder
from tiercel.models.vision.processors import read_image_processor
from tiercel.ops import Processor

IMAGE_TOKENS = "<image> <start_of_image> <end_of_image> <|image> <image|> <|image|> <|image_pad|>"


def encode_tile(directory, tile):
    plan = plan_vision_encoder(directory, "bf16", len(tile.patches), on_gpu=False)
    return start_vision_encoder(Processor(1), directory, plan).encode_tile(tile)


def read_processor(directory):
    return read_image_processor(directory, Tokenizer.from_file(str(directory / "tokenizer.json")))


@pytest.fixture
def gguf_directory(tmp_path):
    (directory := tmp_path / "gguf").mkdir()
    write_gguf(directory / "m-Q4_0.gguf", GgmlType.Q4_0, control_tokens=["<image>"])
    return directory


@pytest.mark.parametrize(
    ("name", "architecture", "swap_mlp_names"),
    [
        ("idefics3", "llama", False),
        ("gemma3", "gemma3", False),
        ("gemma3", "gemma3", True),
        ("gemma4", "gemma4", False),
        ("gemma4_clipped", "gemma4", False),
        ("qwen3_5", "qwen35", False),
    ],
)
def test_embeddings_match_original_checkpoint(tmp_path, name, architecture, swap_mlp_names):
    model = save_random_tower(tmp_path / "original", name)
    path = write_mmproj(tmp_path / "mmproj.gguf", model, swap_mlp_names=swap_mlp_names)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_special_tokens(IMAGE_TOKENS.split())
    text_config = model.config.text_config.to_dict()
    mmproj = convert_mmproj(*read_gguf_files([path]), architecture, text_config, tokenizer)
    (tmp_path / "config.json").write_text(json.dumps(mmproj.model_fields))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(mmproj.preprocessor_fields))
    index = GgufIndex([str(path)], mmproj.tensors)
    (tmp_path / INDEX_FILE_NAME).write_bytes(msgspec.json.encode(index))

    tile = make_random_tile(model, *TOWERS[name][2][-1])
    expected = encode_tile(tmp_path / "original", tile)
    assert compute_relative_error(encode_tile(tmp_path, tile), expected) < 1e-6
    processor = read_image_processor(tmp_path, tokenizer)
    image = Image.new("RGB", (90, 70))
    actual_tile = processor.process_image(image, processor.plan_image(*image.size))[0]
    assert actual_tile.patches.shape[1] == tile.patches.shape[1]


def test_file_beside_the_model_is_loaded(gguf_directory, tmp_path):
    model_path = str(gguf_directory / "m-Q4_0.gguf")
    assert read_processor(resolve_model_directory(model_path)) is None
    model = save_random_tower(tmp_path, "idefics3", hidden_size=HIDDEN_SIZE)
    write_mmproj(gguf_directory / "mmproj-m-f16.gguf", model)
    directory, tile = resolve_model_directory(model_path), make_random_tile(model, 16, 16)
    assert read_processor(directory).max_patch_count == 16 * 16
    np.testing.assert_array_equal(encode_tile(directory, tile), encode_tile(tmp_path, tile))


@pytest.mark.parametrize(
    ("name", "kept_bytes", "message"),
    [
        ("idefics3", None, "projection_dim 96 differs from the model's embedding_length 256"),
        ("gemma3", None, "projector_type 'gemma3' is not supported for the architecture llama"),
        ("idefics3", 200, "the file is damaged"),
    ],
)
def test_unusable_file_leaves_a_text_model(gguf_directory, tmp_path, name, kept_bytes, message):
    path = write_mmproj(gguf_directory / "mmproj-F16.gguf", save_random_tower(tmp_path, name))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    directory = resolve_model_directory(str(gguf_directory / "m-Q4_0.gguf"))
    assert read_model_config(directory).hidden_size == HIDDEN_SIZE
    with pytest.raises(StartError, match=f"mmproj-F16.gguf: .*{message}"):
        read_processor(directory)


def test_file_is_downloaded_with_the_model(gguf_directory, tmp_path):
    model = save_random_tower(tmp_path / "original", "idefics3", hidden_size=HIDDEN_SIZE)
    for precision in ("BF16", "F32"):
        write_mmproj(gguf_directory / f"mmproj-{precision}.gguf", model)
    script = (
        "from tiercel.models.source import resolve_model_directory\n"
        f"print(resolve_model_directory('{REPOSITORY}:Q4_0'), end='')"
    )
    with start_mock_hub(gguf_directory, tmp_path / "hub") as (env, sent_bytes):
        output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert read_processor(Path(output)).max_patch_count == 16 * 16
    assert sent_bytes["mmproj-F32.gguf"] == 0


@pytest.mark.parametrize(
    ("names", "expected_index"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "gemma-3-4b-it-F16.gguf"], 1),
        (["mmproj-model-f16.gguf", "mmproj-gemma-3-4b-it-Q8_0.gguf"], 1),
        (["mmproj-model-f16-12B.gguf", "mmproj-model-f16-4B.gguf"], 1),
        (["gemma-3-4b-it.mmproj-f16.gguf"], 0),
        (["mmproj-medgemma-4b-it-f16.gguf", "mmproj.json"], None),
    ],
)
def test_file_is_selected_by_the_model_name(names, expected_index):
    expected = None if expected_index is None else names[expected_index]
    assert select_mmproj_file(names, "gemma-3-4b-it-Q4_K_M.gguf") == expected
