"""Computes the prompt tokens of images from their headers, so that no pixel is decoded."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tiercel.errors import ApiError
from tiercel.image_limits import MAX_IMAGE_COUNT
from tiercel.images import ImageError, read_image_header
from tiercel.models.vision.processor import ImagePlan, ImageProcessor, TileSpan
from tiercel.rpc.generation import ImageInput

LOW_DETAIL_SIDE = 512  # pixels, as in OpenAI's API


class PlannedImage(NamedTuple):
    source: ImageInput
    plan: ImagePlan
    digest: bytes  # identifies the embeddings, for one model
    spans: list[TileSpan]  # with positions in the whole prompt


class ImagePlanner:
    def __init__(self, processor: ImageProcessor) -> None:
        self._processor = processor

    def count_tokens(self, images: list[ImageInput]) -> int | None:
        """Return the tokens that `images` add to their placeholders, or None for too many."""
        if len(images) > MAX_IMAGE_COUNT:
            return None
        return sum(len(self._plan_image(image).tokens) - 1 for image in images)

    def expand_prompt(
        self, tokens: list[int], images: list[ImageInput]
    ) -> tuple[list[int], list[PlannedImage]]:
        """Replace the placeholders in `tokens`, which are in the order of `images`."""
        if len(images) > MAX_IMAGE_COUNT:
            message = f"A conversation may contain at most {MAX_IMAGE_COUNT} images."
            raise ApiError.invalid(message, images[MAX_IMAGE_COUNT].param, "too_many_images")
        plans = list(map(self._plan_image, images))
        with attribute_errors_to_image(images[0]):
            tokens, spans = self._processor.expand_prompt(tokens, plans)
        planned_images, remaining_spans = [], iter(spans)
        for image, plan in zip(images, plans, strict=True):
            digest = hashlib.sha256(image.data).digest() + bytes([image.is_low_detail])
            image_spans = [next(remaining_spans) for _ in plan.spans]
            planned_images.append(PlannedImage(image, plan, digest, image_spans))
        return tokens, planned_images

    def _plan_image(self, image: ImageInput) -> ImagePlan:
        with attribute_errors_to_image(image):
            _, width, height = read_image_header(image.data)
            scale = min(1, LOW_DETAIL_SIDE / max(width, height)) if image.is_low_detail else 1
            return self._processor.plan_image(
                max(1, round(width * scale)), max(1, round(height * scale))
            )


@contextmanager
def attribute_errors_to_image(image: ImageInput) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise ApiError.invalid(f"'{image.param}': {error}", image.param, error.code) from None
