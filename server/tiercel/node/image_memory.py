"""Bounds the memory of image embeddings: those in the cache, and those that requests hold.

One event loop calls these classes, so they have no lock.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from numpy.typing import NDArray

ImageEmbeddings = list[NDArray[np.float32]]  # [token count, width] for each tile


class EmbeddingCache:
    """Each tenant has its own entries. The largest tenant loses its least recently used one."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[int, OrderedDict[bytes, ImageEmbeddings]] = {}  # by tenant and digest
        self._sizes: Counter[int] = Counter()  # by tenant

    def find_embeddings(self, tenant: int, digest: bytes) -> ImageEmbeddings | None:
        if embeddings := self._entries.get(tenant, OrderedDict()).get(digest):
            self._entries[tenant].move_to_end(digest)
        return embeddings

    def add_embeddings(self, tenant: int, digest: bytes, embeddings: ImageEmbeddings) -> None:
        """`digest` must not be in the cache."""
        if (size := _count_bytes(embeddings)) > self._max_bytes:
            return
        self._entries.setdefault(tenant, OrderedDict())[digest] = embeddings
        self._sizes[tenant] += size
        while self._sizes.total() > self._max_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            self._sizes[largest] -= _count_bytes(self._entries[largest].popitem(last=False)[1])
            if not self._entries[largest]:
                del self._entries[largest], self._sizes[largest]


class MemoryBudget:
    """Admits each tenant's reservations in order, while their total is within `max_bytes`.

    A tenant with no reservation is admitted regardless, so that no tenant can block another.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._reserved: Counter[int] = Counter()  # bytes by tenant
        self._waiting: dict[asyncio.Event, tuple[int, int]] = {}  # tenant and size, oldest first

    @asynccontextmanager
    async def reserve_bytes(self, tenant: int, size: int) -> AsyncIterator[None]:
        admitted = asyncio.Event()
        self._waiting[admitted] = tenant, size
        try:
            self._admit_waiting()
            await admitted.wait()
            yield
        finally:
            if not self._waiting.pop(admitted, None):
                self._reserved -= Counter({tenant: size})
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        total, blocked_tenants = self._reserved.total(), set[int]()
        for admitted, (tenant, size) in list(self._waiting.items()):
            exceeds_budget = self._reserved[tenant] and total + size > self._max_bytes
            if exceeds_budget or tenant in blocked_tenants:
                blocked_tenants.add(tenant)
                continue
            del self._waiting[admitted]
            self._reserved[tenant] += size
            total += size
            admitted.set()


def _count_bytes(embeddings: ImageEmbeddings) -> int:
    return sum(tile.nbytes for tile in embeddings)
