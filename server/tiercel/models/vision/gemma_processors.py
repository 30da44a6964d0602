"""Gemma 3 stretches an image to a square. Gemma 4 scales it to a token budget."""

import math
from collections.abc import Sequence

import msgspec
import tokenizers
from PIL import Image

from tiercel.errors import StartError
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

_GEMMA3_SEPARATOR = "\n\n"  # on both sides of an image


class _ImageSize(msgspec.Struct, frozen=True):
    height: PositiveInt
    width: PositiveInt


class Gemma3PixelConfig(PixelConfig):
    """`do_pan_and_scan` is absent because transformers enables it only for a single call."""

    resample: Image.Resampling = Image.Resampling.BILINEAR
    size: _ImageSize = _ImageSize(224, 224)


class _Gemma3VisionConfig(msgspec.Struct):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16


class Gemma3ModelConfig(msgspec.Struct):
    vision_config: _Gemma3VisionConfig
    mm_tokens_per_image: PositiveInt = 256
    boi_token_index: int = 255_999
    eoi_token_index: int = 256_000
    image_token_index: int = 262_144


class Gemma3Processor(ImageProcessor):
    def __init__(
        self, config: Gemma3PixelConfig, model: Gemma3ModelConfig, tokenizer: tokenizers.Tokenizer
    ) -> None:
        super().__init__(config, tokenizer, model.boi_token_index)
        size, self._patch_size = model.vision_config.image_size, model.vision_config.patch_size
        if config.size != _ImageSize(size, size):
            raise StartError(
                f"the image processor's size {config.size.width} x {config.size.height} "
                f"differs from vision_config.image_size {size}"
            )
        count, side = model.mm_tokens_per_image, math.isqrt(model.mm_tokens_per_image)
        tokens = (model.boi_token_index, *[model.image_token_index] * count, model.eoi_token_index)
        self._plan = ImagePlan(tokens, (TileSpan(1, count, side, side),), (size, size))
        self.max_patch_count = (size // self._patch_size) ** 2

    def plan_image(self, width: int, height: int) -> ImagePlan:
        return self._plan

    def process_image(self, rgb: Image.Image, plan: ImagePlan) -> list[ImageTile]:
        patches = self._split_patches(self._resize_image(rgb, plan.decode_size), self._patch_size)
        return [create_tile(patches, *patches.shape[:2])]

    def _split_prompt(self, tokens: Sequence[int]) -> list[list[int]]:
        """Add the separators, which form one token with any newlines that they adjoin."""
        texts = super()._split_prompt(tokens)
        for index in range(len(texts) - 1):
            before, after = texts[index], texts[index + 1]
            before += self._encode_markup(self._pop_newlines(before) + _GEMMA3_SEPARATOR)
            after.reverse()
            after += self._encode_markup(_GEMMA3_SEPARATOR + self._pop_newlines(after))[::-1]
            after.reverse()
        return texts

    def _pop_newlines(self, tokens: list[int]) -> str:
        """Remove the trailing tokens that consist of newlines, and return their text."""
        newline_count = 0
        while tokens and set(text := self._tokenizer.id_to_token(tokens[-1]) or "") == {"\n"}:
            newline_count += len(text)
            tokens.pop()
        return "\n" * newline_count


class Gemma4PixelConfig(PixelConfig):
    do_normalize: bool = False
    image_mean: ChannelValues = 0.0
    image_std: ChannelValues = 1.0
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3  # patches per token, on each side
    max_soft_tokens: PositiveInt = 280


class Gemma4ModelConfig(msgspec.Struct):
    boi_token_id: int = 255_999
    eoi_token_id: int = 258_882
    image_token_id: int = 258_880


class Gemma4Processor(ImageProcessor):
    def __init__(
        self, config: Gemma4PixelConfig, model: Gemma4ModelConfig, tokenizer: tokenizers.Tokenizer
    ) -> None:
        super().__init__(config, tokenizer, model.image_token_id)
        self._config, self._model = config, model
        self.max_patch_count = config.max_soft_tokens * config.pooling_kernel_size**2

    def plan_image(self, width: int, height: int) -> ImagePlan:
        model, max_tokens = self._model, self._config.max_soft_tokens
        token_size = self._config.patch_size * self._config.pooling_kernel_size
        factor = math.sqrt(max_tokens * token_size**2 / (width * height))
        columns, rows = (math.floor(factor * side / token_size) for side in (width, height))
        if rows == 0:
            columns, rows = min(width // height, max_tokens), 1
        elif columns == 0:
            columns, rows = 1, min(height // width, max_tokens)
        return ImagePlan(
            (model.boi_token_id, *[model.image_token_id] * (rows * columns), model.eoi_token_id),
            (TileSpan(1, rows * columns, rows, columns),),
            (columns * token_size, rows * token_size),
        )

    def process_image(self, rgb: Image.Image, plan: ImagePlan) -> list[ImageTile]:
        rgb = self._resize_image(rgb, plan.decode_size)
        patches = self._split_patches(rgb, self._config.patch_size)
        return [create_tile(patches.transpose(0, 1, 3, 4, 2), *patches.shape[:2])]  # channels last
