"""The scheduling, caching and memory limits of image work on a node."""

import asyncio
import threading
from functools import cache

import numpy as np
import pytest

from tests.support.pictures import draw_circle
from tiercel.models.source import resolve_model_directory
from tiercel.models.vision.processors import read_image_processor
from tiercel.node.image_embedder import ImageEmbedder
from tiercel.node.image_memory import EmbeddingCache, MemoryBudget
from tiercel.node.image_planner import ImagePlanner
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.common import Usage
from tiercel.rpc.generation import ImageInput

TILE_COUNT = 5  # of the images that plan_images draws


class RecordingEncoder:
    """Records each tile, and then blocks until it acquires one of `permits`."""

    def __init__(self, permit_count=1000):
        self.tiles, self.permits = [], threading.Semaphore(permit_count)

    def encode_tile(self, tile):
        self.tiles.append(tile)
        assert self.permits.acquire(timeout=30)
        return np.zeros((64, 8), np.float32)


@cache
def load_processor():
    directory = resolve_model_directory("HuggingFaceTB/SmolVLM-256M-Instruct")
    return read_image_processor(directory, Tokenizer(directory).backend)


def plan_images(*colors):
    images = [ImageInput("", draw_circle(color, (80, 20)), "image") for color in colors]
    placeholders = [load_processor().placeholder_token_id] * len(images)
    return ImagePlanner(load_processor()).expand_prompt(placeholders, images)[1]


async def embed_images(embedder, tenant, *colors, usage=None):
    async with embedder.embed_images(tenant, plan_images(*colors), usage or Usage()) as spans:
        assert len(spans) == TILE_COUNT * len(colors)


async def wait_for_tiles(encoder, tile_count):
    async with asyncio.timeout(30):
        while len(encoder.tiles) < tile_count:
            await asyncio.sleep(0.005)


@pytest.mark.parametrize(("tenants", "image_count"), [((1, 1, 1), 1), ((1, 2, 1), 2)])
def test_image_is_encoded_once_for_each_tenant(tenants, image_count):
    encoder = RecordingEncoder()

    async def run_requests():
        embedder = ImageEmbedder(load_processor(), encoder, 8, 2**20)
        await asyncio.gather(*(embed_images(embedder, tenant, "red", "red") for tenant in tenants))
        await embed_images(embedder, 1, "red")

    asyncio.run(run_requests())
    assert len(encoder.tiles) == image_count * TILE_COUNT


def test_tenant_does_not_wait_for_the_images_of_another():
    encoder = RecordingEncoder(0)

    async def run_requests():
        embedder = ImageEmbedder(load_processor(), encoder, 8, 2**20)
        colors = ("red", "green", "blue", "black", "gray", "pink")
        backlog = asyncio.gather(*(embed_images(embedder, 1, color) for color in colors))
        await wait_for_tiles(encoder, 1)
        other = asyncio.create_task(embed_images(embedder, 2, "red"))
        await asyncio.sleep(0.5)  # for its decoding
        while not other.done():
            encoder.permits.release()
            await asyncio.wait([other], timeout=0.1)
        tile_count = len(encoder.tiles)
        encoder.permits.release(1000)
        await asyncio.gather(other, backlog)
        return tile_count

    # Alternation takes about two images' tiles, and the order of arrival would take seven.
    assert asyncio.run(run_requests()) < 6 * TILE_COUNT


def test_cancellation_stops_after_the_current_tile_which_is_counted():
    encoder, usage = RecordingEncoder(0), Usage()

    async def run_requests():
        embedder = ImageEmbedder(load_processor(), encoder, 8, 2**20)
        task = asyncio.create_task(embed_images(embedder, 1, "red", "blue", usage=usage))
        await wait_for_tiles(encoder, 1)
        task.cancel()
        await asyncio.wait([task])
        encoder.permits.release(1000)
        await embed_images(embedder, 1, "red")

    asyncio.run(run_requests())
    assert (len(encoder.tiles), usage.prompt_tokens) == (1 + TILE_COUNT, 64)


def test_cache_evicts_least_recently_used_entry_of_largest_tenant():
    embeddings = [np.zeros((1, 25), np.float32)]
    cache = EmbeddingCache(400)
    for tenant, digest in [(2, b"a"), (1, b"a"), (1, b"b"), (1, b"c")]:
        cache.add_embeddings(tenant, digest, embeddings)
    cache.find_embeddings(1, b"a")
    cache.add_embeddings(1, b"d", embeddings)
    cache.add_embeddings(1, b"e", embeddings * 5)  # larger than the cache
    assert [cache.find_embeddings(1, bytes([key])) is not None for key in b"abcde"] == [
        1,
        0,
        1,
        1,
        0,
    ]
    assert cache.find_embeddings(2, b"a") is embeddings


def test_budget_admits_in_order_and_always_admits_a_new_tenant():
    admitted = []

    async def hold_reservation(budget, name, tenant, size):
        async with budget.reserve_bytes(tenant, size):
            admitted.append(name)
            await asyncio.Event().wait()

    async def run_requests():
        budget = MemoryBudget(100)
        requests = [("a", 1, 60), ("b", 1, 60), ("c", 1, 1), ("d", 2, 60), ("e", 1, 1)]
        tasks = {row[0]: asyncio.create_task(hold_reservation(budget, *row)) for row in requests}
        for cancelled_names, expected in [("", "ad"), ("c", "ad"), ("a", "adb"), ("d", "adbe")]:
            for name in cancelled_names:
                tasks[name].cancel()
            for _ in range(20):  # A timer could expire before these iterations of the loop.
                await asyncio.sleep(0)
            assert "".join(admitted) == expected

    asyncio.run(run_requests())
