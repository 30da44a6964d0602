"""Decodes and encodes a request's images, sharing that work fairly between tenants."""

import hashlib
import threading
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tiercel import _engine
from tiercel.images import decode_image
from tiercel.models.vision.encoder import VisionEncoder
from tiercel.models.vision.processor import ImageProcessor, ImageTile
from tiercel.node.fair_executor import FairExecutor, acquire_slot
from tiercel.node.image_memory import EmbeddingCache, ImageEmbeddings, MemoryBudget
from tiercel.node.image_planner import PlannedImage, attribute_errors_to_image
from tiercel.process.fair_queue import FairQueue
from tiercel.rpc.common import Usage

_MAX_DECODED_IMAGES = 3  # at once, each of a different tenant
_MAX_REQUEST_BYTES = 2**30  # the files and embeddings of the requests in progress


class ImageEmbedder:
    def __init__(
        self, processor: ImageProcessor, encoder: VisionEncoder, width: int, cache_bytes: int
    ) -> None:
        """`width` is the number of values in a token's embedding."""
        self._processor, self._encoder = processor, encoder
        self._token_bytes = width * np.dtype(np.float32).itemsize
        self._cache, self._budget = EmbeddingCache(cache_bytes), MemoryBudget(_MAX_REQUEST_BYTES)
        # An image holds a slot for as long as it has pixels. A tenant gets one slot at a time.
        self._image_queue = FairQueue(shared_slots=1, max_slots=_MAX_DECODED_IMAGES)
        self._decode_executor = FairExecutor("image", shared_slots=1, max_slots=_MAX_DECODED_IMAGES)
        self._encode_executor = FairExecutor("vision", shared_slots=1, max_slots=1)

    @asynccontextmanager
    async def embed_images(
        self, tenant: int, images: list[PlannedImage], usage: Usage
    ) -> AsyncIterator[list[_engine.ImageSpan]]:
        """Yield the engine's spans, whose memory is reserved until the context exits.

        Each tile is added to `usage` before it is encoded, so cancelled work is counted too.
        """
        token_count = sum(span.token_count for image in images for span in image.spans)
        size = token_count * self._token_bytes + sum(len(image.source.data) for image in images)
        async with self._budget.reserve_bytes(tenant, size):
            # All hits are taken first, because encoding the other images may evict them.
            by_digest = {
                image.digest: embeddings
                for image in images
                if (embeddings := self._cache.find_embeddings(tenant, image.digest))
            }
            for image in images:
                if image.digest not in by_digest:
                    by_digest[image.digest] = await self._embed_image(tenant, image, usage)
            yield [
                span for image in images for span in _create_spans(image, by_digest[image.digest])
            ]

    async def _embed_image(self, tenant: int, image: PlannedImage, usage: Usage) -> ImageEmbeddings:
        async with acquire_slot(self._image_queue, tenant):
            # The tenant's previous slot may have encoded the same image.
            if cached := self._cache.find_embeddings(tenant, image.digest):
                return cached
            create_tiles = partial(self._create_tiles, image)
            tiles = await self._decode_executor.run_function(tenant, create_tiles)
            embeddings = []
            for tile, span in zip(tiles, image.spans, strict=True):
                usage.prompt_tokens += span.token_count
                encode_tile = partial(self._encode_tile, tile)
                embeddings.append(await self._encode_executor.run_function(tenant, encode_tile))
            self._cache.add_embeddings(tenant, image.digest, embeddings)
            return embeddings

    def _create_tiles(self, image: PlannedImage, cancelled: threading.Event) -> list[ImageTile]:
        with attribute_errors_to_image(image.source):
            rgb = decode_image(image.source.data, image.plan.decode_size)
            if cancelled.is_set():
                raise CancelledError
            return self._processor.process_image(rgb, image.plan)

    def _encode_tile(self, tile: ImageTile, cancelled: threading.Event) -> NDArray[np.float32]:
        return self._encoder.encode_tile(tile)


def _create_spans(image: PlannedImage, embeddings: ImageEmbeddings) -> list[_engine.ImageSpan]:
    return [
        _engine.ImageSpan(
            span.start,
            tile_embeddings,
            hashlib.sha256(image.digest + index.to_bytes(4)).digest(),
            span.rows,
            span.columns,
        )
        for index, (span, tile_embeddings) in enumerate(zip(image.spans, embeddings, strict=True))
    ]
