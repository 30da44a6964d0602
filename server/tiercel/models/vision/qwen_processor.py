"""The Qwen ViT: one tile that keeps the image's resolution, within a range of pixel counts."""

import math

import msgspec
import numpy as np
import tokenizers
from PIL import Image

from tiercel.errors import StartError
from tiercel.images import ImageError
from tiercel.models.vision.processor import (
    ChannelValues,
    ImagePlan,
    ImageProcessor,
    ImageTile,
    PixelConfig,
    PositiveInt,
    TileSpan,
    create_tile,
)

_MAX_ASPECT_RATIO = 200
# Checkpoints allow more, but the time of attention grows with the square of the token count.
_MAX_IMAGE_TOKENS = 4096


class _PixelRange(msgspec.Struct, frozen=True):
    """Despite their names, the fields are the minimum and maximum number of pixels."""

    shortest_edge: PositiveInt = 56 * 56
    longest_edge: PositiveInt = 28 * 28 * 1280


class QwenPixelConfig(PixelConfig):
    image_mean: ChannelValues = (0.48145466, 0.4578275, 0.40821073)
    image_std: ChannelValues = (0.26862954, 0.26130258, 0.27577711)
    size: _PixelRange = _PixelRange()
    min_pixels: PositiveInt | None = None  # These two override `size`.
    max_pixels: PositiveInt | None = None
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    merge_size: PositiveInt = 2  # patches per token, on each side


class _VisionConfig(msgspec.Struct):
    patch_size: PositiveInt = 16
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2


class QwenModelConfig(msgspec.Struct):
    vision_config: _VisionConfig
    image_token_id: int


class QwenProcessor(ImageProcessor):
    def __init__(
        self, config: QwenPixelConfig, model: QwenModelConfig, tokenizer: tokenizers.Tokenizer
    ) -> None:
        super().__init__(config, tokenizer, model.image_token_id)
        self._config, self._token_size = config, config.patch_size * config.merge_size
        token_area = self._token_size**2
        self._max_pixels = min(
            config.max_pixels or config.size.longest_edge, _MAX_IMAGE_TOKENS * token_area
        )
        self._min_pixels = min(config.min_pixels or config.size.shortest_edge, self._max_pixels)
        min_tokens, max_tokens = self._min_pixels / token_area, self._max_pixels / token_area
        # Rounding up adds at most a row and a column, which can exceed a narrow range.
        rounded_tokens = min_tokens + 2 * math.sqrt(_MAX_ASPECT_RATIO * max_tokens) + 1
        self.max_patch_count = math.ceil(max(max_tokens, rounded_tokens)) * config.merge_size**2
        sizes = (config.patch_size, config.temporal_patch_size, config.merge_size)
        if sizes != (model_sizes := msgspec.structs.astuple(model.vision_config)):
            raise StartError(
                f"the image processor's patch_size, temporal_patch_size and merge_size {sizes} "
                f"differ from those of vision_config {model_sizes}"
            )

    def plan_image(self, width: int, height: int) -> ImagePlan:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ImageError(
                f"The image has {width} x {height} pixels; "
                f"this model takes aspect ratios up to {_MAX_ASPECT_RATIO}."
            )
        sides = (width, height)
        min_pixels, max_pixels, token_size = self._min_pixels, self._max_pixels, self._token_size
        columns, rows = (round(side / token_size) for side in sides)
        if rows * columns * token_size**2 > max_pixels:
            divisor = math.sqrt(width * height / max_pixels)
            columns, rows = (max(math.floor(side / divisor / token_size), 1) for side in sides)
        elif rows * columns * token_size**2 < min_pixels:
            factor = math.sqrt(min_pixels / (width * height))
            columns, rows = (math.ceil(side * factor / token_size) for side in sides)
        return ImagePlan(
            (self.placeholder_token_id,) * (rows * columns),
            (TileSpan(0, rows * columns, rows, columns),),
            (columns * token_size, rows * token_size),
        )

    def process_image(self, rgb: Image.Image, plan: ImagePlan) -> list[ImageTile]:
        config, [span], merge_size = self._config, plan.spans, self._config.merge_size
        patches = self._split_patches(self._resize_image(rgb, plan.decode_size), config.patch_size)
        # The patches of one token are consecutive, and a still image fills every frame.
        shape = (span.rows, merge_size, span.columns, merge_size, 3, 1, config.patch_size**2)
        blocks = patches.reshape(shape).swapaxes(1, 2)
        frames = np.repeat(blocks, config.temporal_patch_size, axis=5)
        return [create_tile(frames, span.rows * merge_size, span.columns * merge_size)]
