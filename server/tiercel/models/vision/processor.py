"""What the families' image processors share: plans, tiles, normalization and prompt expansion."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray
from PIL import Image

from tiercel.errors import StartError
from tiercel.images import ImageError, Size

PositiveInt = Annotated[int, msgspec.Meta(gt=0)]
ChannelValues = float | tuple[float, float, float]


class ImageTile(NamedTuple):
    """One input of the vision encoder. `rows` and `columns` count patches."""

    patches: NDArray[np.float32]  # [rows * columns, values per patch]
    rows: int
    columns: int


class TileSpan(NamedTuple):
    """The prompt tokens whose embeddings come from one tile. `rows` and `columns` count tokens."""

    start: int
    token_count: int
    rows: int
    columns: int


@dataclass(frozen=True)
class ImagePlan:
    """Everything that follows from an image's size alone."""

    tokens: tuple[int, ...]  # They replace the placeholder.
    spans: tuple[TileSpan, ...]  # one per tile, with `start` an index into `tokens`
    decode_size: Size  # The first resize is to this size, so a decoder need not supply more.


class PixelConfig(msgspec.Struct, kw_only=True):
    """The common fields of preprocessor_config.json. A family's subclass sets its defaults."""

    do_resize: bool = True
    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: ChannelValues = 0.5
    image_std: ChannelValues = 0.5


class ImageProcessor(ABC):
    """Immutable, so threads may share it."""

    max_patch_count: int  # of one tile

    def __init__(
        self, config: PixelConfig, tokenizer: tokenizers.Tokenizer, placeholder_token_id: int
    ) -> None:
        self.placeholder_token_id = placeholder_token_id  # A chat template writes one per image.
        self._tokenizer, self._resample = tokenizer, config.resample
        scale = config.rescale_factor if config.do_rescale else 1.0
        mean, std = (config.image_mean, config.image_std) if config.do_normalize else (0.0, 1.0)
        # [3, 256]: each channel's normalized value of each 8-bit level
        levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
        with np.errstate(all="ignore"):
            levels -= np.array(mean, np.float32).reshape(-1, 1)
            levels /= np.array(std, np.float32).reshape(-1, 1)
        if not np.isfinite(levels).all():
            raise StartError(
                f"rescale_factor {scale}, image_mean {mean} and image_std {std} "
                "give pixel values that are not finite"
            )
        self._normalized_levels: list[list[float]] = levels.tolist()

    @abstractmethod
    def plan_image(self, width: int, height: int) -> ImagePlan:
        """Raises ImageError if the family cannot take an image of this size."""

    @abstractmethod
    def process_image(self, rgb: Image.Image, plan: ImagePlan) -> list[ImageTile]:
        """Return one tile for each of `plan.spans`."""

    def expand_prompt(
        self, tokens: Sequence[int], plans: Sequence[ImagePlan]
    ) -> tuple[list[int], list[TileSpan]]:
        """Replace each placeholder with its plan's tokens, and return the spans of all tiles."""
        texts = self._split_prompt(tokens)
        if len(texts) != len(plans) + 1:
            raise ImageError(
                f"The chat template wrote {len(texts) - 1} image placeholders "
                f"for {len(plans)} images."
            )
        expanded, spans = texts[0], list[TileSpan]()
        for plan, text in zip(plans, texts[1:], strict=True):
            spans += (span._replace(start=len(expanded) + span.start) for span in plan.spans)
            expanded += (*plan.tokens, *text)
        return expanded, spans

    def _split_prompt(self, tokens: Sequence[int]) -> list[list[int]]:
        """Return the tokens before, between and after the placeholders."""
        texts: list[list[int]] = [[]]
        for token in tokens:
            if token == self.placeholder_token_id:
                texts.append([])
            else:
                texts[-1].append(token)
        return texts

    def _encode_markup(self, text: str) -> list[int]:
        """Encode `text`, which is a single control token or contains none."""
        if (token := self._tokenizer.token_to_id(text)) is not None:
            return [token]
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _resize_image(self, rgb: Image.Image, size: Size) -> Image.Image:
        return rgb if rgb.size == size else rgb.resize(size, self._resample)

    def _split_patches(self, rgb: Image.Image, patch_size: int) -> NDArray[np.float32]:
        """Return normalized values as [patch row, patch column, channel, y, x]."""
        rows, columns = rgb.height // patch_size, rgb.width // patch_size
        patches = np.empty((rows, columns, 3, patch_size, patch_size), np.float32)
        for index, channel in enumerate(rgb.split()):
            values = np.asarray(channel.point(self._normalized_levels[index], "F"))
            values = values[: rows * patch_size, : columns * patch_size]
            patches[:, :, index] = values.reshape(rows, patch_size, columns, -1).swapaxes(1, 2)
        return patches


def create_tile(patches: NDArray[np.float32], rows: int, columns: int) -> ImageTile:
    """Flatten `patches`, whose leading axes enumerate the patches in the encoder's order."""
    return ImageTile(np.ascontiguousarray(patches).reshape(rows * columns, -1), rows, columns)
