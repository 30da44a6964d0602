"""Prompt tokens and pixel values equal those of transformers' processors with the PIL backend."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from bench.cases import VISION_MODEL
from tiercel.errors import StartError
from tiercel.images import ImageError
from tiercel.models.vision.processors import read_image_processor

SIZES = [(640, 480), (333, 1001), (512, 512), (1, 1), (3000, 15), (7, 1400), (2300, 1725)]
EXTREME_SIZES = [(5000, 1), (2, 9000)]
TOKEN_NAMES = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}


def create_tokenizer():
    """Return a character tokenizer in which, as in Gemma's, a run of newlines is one token."""
    vocabulary = {character: index for index, character in enumerate(string.printable[:95])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.add_tokens(["\n" * count for count in range(1, 32)])
    audio_names = {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=TOKEN_NAMES | audio_names
    )


def create_processor_without_video(processor_type, **arguments):
    """The video processors need torchvision, and have no effect on images."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor_type, "check_argument_for_proper_class", lambda *_: None)
        return processor_type(video_processor=None, **arguments)


def create_smolvlm(**options):
    directory = Path(snapshot_download(VISION_MODEL, allow_patterns=["*.json"]))
    reference = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(directory, **options),
        transformers.AutoTokenizer.from_pretrained(directory),
        image_seq_len=json.loads((directory / "processor_config.json").read_text())[
            "image_seq_len"
        ],
    )
    return reference, transformers.AutoConfig.from_pretrained(directory)


def create_idefics3():
    """Use the defaults, and a tokenizer to which the tiles' labels are plain text."""
    reference = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(size={"longest_edge": 1000}), create_tokenizer()
    )
    return reference, transformers.Idefics3Config(
        vision_config={"patch_size": 14}, image_token_id=reference.image_token_id
    )


def create_qwen(**options):
    reference = create_processor_without_video(
        transformers.Qwen3VLProcessor,
        image_processor=transformers.Qwen2VLImageProcessorPil(patch_size=16, **options),
        tokenizer=create_tokenizer(),
    )
    return reference, transformers.Qwen3VLConfig(image_token_id=reference.image_token_id)


def create_gemma3():
    tokenizer = create_tokenizer()
    image_processor = transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896})
    return transformers.Gemma3Processor(image_processor, tokenizer), transformers.Gemma3Config(
        vision_config={"image_size": 896, "patch_size": 14},
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in TOKEN_NAMES},
    )


def create_gemma4(**options):
    tokenizer = create_tokenizer()
    reference = create_processor_without_video(
        transformers.Gemma4Processor,
        feature_extractor=None,
        image_processor=transformers.Gemma4ImageProcessorPil(**options),
        tokenizer=tokenizer,
    )
    token_ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in TOKEN_NAMES}
    return reference, transformers.Gemma4Config(vision_config={}, **token_ids)


FAMILIES = {
    "SmolVLM": create_smolvlm,
    "SmolVLM unsplit": lambda: create_smolvlm(do_image_splitting=False),
    "SmolVLM one tile": lambda: create_smolvlm(size={"longest_edge": 512}),
    "Idefics3": create_idefics3,
    "Qwen": lambda: create_qwen(size={"shortest_edge": 2**16, "longest_edge": 2**22}),
    "Qwen narrow range": lambda: create_qwen(min_pixels=2**15, max_pixels=2**16),
    "Gemma 3": create_gemma3,
    "Gemma 4": create_gemma4,
    "Gemma 4 small budget": lambda: create_gemma4(max_soft_tokens=70),
}


def load_processor(reference, config, directory):
    config.save_pretrained(directory)
    reference.image_processor.save_pretrained(directory)
    return read_image_processor(directory, reference.tokenizer.backend_tokenizer)


def flatten_reference_pixels(output, patch_size):
    """Return the patches of all tiles, as [patch, values]."""
    pixels = np.asarray(output["pixel_values"])
    if "image_position_ids" in output:
        return pixels[np.asarray(output["image_position_ids"])[..., 0] >= 0]
    if "image_grid_thw" in output:
        return pixels
    side = pixels.shape[-1] // patch_size
    patches = pixels.reshape(-1, 3, side, patch_size, side, patch_size).transpose(0, 2, 4, 1, 3, 5)
    return patches.reshape(-1, 3 * patch_size**2)


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_equal_reference(family, tmp_path):
    reference, config = FAMILIES[family]()
    processor = load_processor(reference, config, tmp_path)
    sizes = SIZES + EXTREME_SIZES * ("Qwen" not in family)
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (h, w, 3), np.uint8)) for w, h in sizes]
    separators = ["user\n", "", "\n", " and ", "a\n\nb", "\n\n\n", "x\n", "\ny", " "]
    text = "".join(separator + reference.image_token for separator in separators[: len(images)])
    text += "\nCompare."
    expected = reference(text=text, images=[images], add_special_tokens=False)

    plans = [processor.plan_image(*size) for size in sizes]
    prompt = reference.tokenizer.encode(text, add_special_tokens=False)
    tokens, spans = processor.expand_prompt(prompt, plans)
    assert tokens == list(expected["input_ids"][0])
    image_token_id = reference.tokenizer.convert_tokens_to_ids("<image>")
    assert [span.start + offset for span in spans for offset in range(span.token_count)] == [
        index for index, token in enumerate(tokens) if token == image_token_id
    ]
    tiles = [
        tile
        for image, plan in zip(images, plans, strict=True)
        for tile in processor.process_image(image, plan)
    ]
    expected_patches = flatten_reference_pixels(expected, config.vision_config.patch_size)
    assert np.array_equal(np.concatenate([tile.patches for tile in tiles]), expected_patches)
    for tile, span in zip(tiles, spans, strict=True):
        assert len(tile.patches) == tile.rows * tile.columns <= processor.max_patch_count
        assert tile.rows * span.columns == tile.columns * span.rows
    grids = [(tile.rows, tile.columns) for tile in tiles]
    if "image_grid_thw" in expected:
        assert grids == [tuple(grid[1:]) for grid in expected["image_grid_thw"]]
    if "image_position_ids" in expected:
        assert grids == [tuple(ids.max(0)[::-1] + 1) for ids in expected["image_position_ids"]]


def test_qwen_limits_tokens_and_aspect_ratio(tmp_path):
    reference, config = create_qwen(size={"shortest_edge": 2**16, "longest_edge": 2**24})
    processor = load_processor(reference, config, tmp_path)
    assert processor.plan_image(4000, 4000).spans == ((0, 4096, 64, 64),)
    with pytest.raises(ImageError, match="aspect ratios up to 200"):
        processor.plan_image(201, 1)


def test_template_that_omits_an_image_is_an_error(tmp_path):
    processor = load_processor(*create_qwen(), tmp_path)
    with pytest.raises(ImageError, match="0 image placeholders for 1 images"):
        processor.expand_prompt([1, 2], [processor.plan_image(64, 64)])


def test_nested_configuration_has_priority_and_null_is_the_default(tmp_path):
    reference, config = create_gemma4()
    load_processor(reference, config, tmp_path)
    fields = {"image_processor": {"max_soft_tokens": 70, "resample": None}}
    (tmp_path / "processor_config.json").write_text(json.dumps(fields))
    processor = read_image_processor(tmp_path, reference.tokenizer.backend_tokenizer)
    assert processor.plan_image(500, 500).spans == ((1, 64, 8, 8),)


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("llava", {}, "not supported for model_type 'llava'"),
        ("gemma4", None, "cannot read .*preprocessor_config.json"),
        ("gemma4", {"do_resize": False}, "do_resize False is not supported"),
        ("gemma4", {"patch_size": 0}, r"\$.patch_size"),
        ("gemma4", {"do_normalize": True, "image_std": 0}, "not finite"),
        ("gemma3", {"size": {"height": 64, "width": 64}}, "differs from vision_config.image_size"),
        ("qwen3_5", {"patch_size": 14}, "differ from those of vision_config"),
    ],
)
def test_unsupported_configuration_is_rejected(model_type, fields, message, tmp_path):
    config = {"model_type": model_type, "vision_config": {"patch_size": 16}, "image_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if fields is not None:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(fields))
    with pytest.raises(StartError, match=message):
        read_image_processor(tmp_path, create_tokenizer().backend_tokenizer)


def test_text_model_has_no_processor(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    assert read_image_processor(tmp_path, create_tokenizer().backend_tokenizer) is None
