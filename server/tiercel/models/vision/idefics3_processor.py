"""Idefics3 and SmolVLM: a grid of square tiles, followed by the whole image as one more tile."""

import math

import msgspec
import tokenizers
from PIL import Image

from tiercel.errors import StartError
from tiercel.images import Size
from tiercel.models.vision.processor import (
    ImagePlan,
    ImageProcessor,
    ImageTile,
    PixelConfig,
    PositiveInt,
    TileSpan,
    create_tile,
)

_MAX_RESIZED_SIDE = 4096


class _EdgeLimit(msgspec.Struct, frozen=True):
    longest_edge: PositiveInt


class Idefics3PixelConfig(PixelConfig):
    resample: Image.Resampling = Image.Resampling.LANCZOS
    size: _EdgeLimit = _EdgeLimit(4 * 364)
    max_image_size: _EdgeLimit = _EdgeLimit(364)  # of a tile
    do_image_splitting: bool = True


class _VisionConfig(msgspec.Struct):
    patch_size: PositiveInt = 32


class Idefics3ModelConfig(msgspec.Struct):
    vision_config: _VisionConfig
    image_token_id: int = 128257
    scale_factor: PositiveInt = 2  # patches per token, on each side


class Idefics3Processor(ImageProcessor):
    def __init__(
        self,
        config: Idefics3PixelConfig,
        model: Idefics3ModelConfig,
        tokenizer: tokenizers.Tokenizer,
    ) -> None:
        super().__init__(config, tokenizer, model.image_token_id)
        self._config, self._patch_size = config, model.vision_config.patch_size
        self._tile_size = config.max_image_size.longest_edge
        self._tokens_per_side = self._tile_size // self._patch_size // model.scale_factor
        self.max_patch_count = (self._tile_size // self._patch_size) ** 2
        if config.size.longest_edge > _MAX_RESIZED_SIDE:
            raise StartError(
                f"size.longest_edge {config.size.longest_edge} exceeds {_MAX_RESIZED_SIDE}"
            )

    def plan_image(self, width: int, height: int) -> ImagePlan:
        size = self._scale_longest_edge(width, height)
        columns, rows = self._count_tiles(size)
        labels = []  # for each tile, the text before and after its boundary token
        if rows * columns > 1:
            labels = [
                ("\n" * (row > 0 and column == 0), f"<row_{row + 1}_col_{column + 1}>")
                for row in range(rows)
                for column in range(columns)
            ]
        labels.append(("\n\n" * bool(labels), "<global-img>"))
        boundary, side = self._encode_markup("<fake_token_around_image>"), self._tokens_per_side
        tokens, spans = list[int](), []
        for separator, label in labels:
            tokens += (*self._encode_markup(separator), *boundary, *self._encode_markup(label))
            spans.append(TileSpan(len(tokens), side * side, side, side))
            tokens += [self.placeholder_token_id] * (side * side)
        return ImagePlan((*tokens, *boundary), tuple(spans), size)

    def process_image(self, rgb: Image.Image, plan: ImagePlan) -> list[ImageTile]:
        size, (columns, rows) = self._tile_size, self._count_tiles(plan.decode_size)
        # The model was trained on images that are resized in these separate steps.
        rgb = self._resize_image(rgb, plan.decode_size)
        rgb = self._resize_image(rgb, (columns * size, rows * size))
        crops = [
            rgb.crop((left, top, left + size, top + size))
            for top in range(0, rgb.height, size)
            for left in range(0, rgb.width, size)
        ]
        if len(crops) > 1:
            crops.append(self._resize_image(rgb, (size, size)))
        side = size // self._patch_size
        return [
            create_tile(self._split_patches(crop, self._patch_size), side, side) for crop in crops
        ]

    def _scale_longest_edge(self, width: int, height: int) -> Size:
        long_side = self._config.size.longest_edge
        short_side = _scale_short_side(width, height, long_side)
        short_side = max(short_side + short_side % 2, 1)
        return (long_side, short_side) if width >= height else (short_side, long_side)

    def _count_tiles(self, size: Size) -> Size:
        """Return the columns and rows of the grid that an image of `size` is stretched to."""
        if not self._config.do_image_splitting:
            return 1, 1
        long_count = math.ceil(max(size) / self._tile_size)
        short_side = _scale_short_side(*size, long_count * self._tile_size)
        short_count = max(math.ceil(short_side / self._tile_size), 1)
        return (long_count, short_count) if size[0] >= size[1] else (short_count, long_count)


def _scale_short_side(width: int, height: int, long_side: int) -> int:
    """The order of the float operations decides the truncation, so it is that of transformers."""
    aspect_ratio = width / height
    return int(long_side / aspect_ratio if width >= height else long_side * aspect_ratio)
