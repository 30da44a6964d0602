"""Accounts for the memory of a node's models, from their load until they are freed."""

import asyncio
import ctypes
import gc
import weakref

from tiercel.models.devices import Device
from tiercel.models.memory_plan import DeviceMemory
from tiercel.node.loaded_model import LoadedModel

# A worker thread can hold a model for a moment after its last request has ended.
_COLLECTION_DELAYS = (0, 0.05, 0.2, 1, 2, 4, 8)


class MemoryAccountant:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._initial_free_bytes = device.get_free_memory()
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._evictable_models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()

    def add_model(self, model: LoadedModel, *, is_evictable: bool) -> None:
        self._models.add(model)
        if is_evictable:
            self._evictable_models.add(model)

    def measure_memory(self, pending_model_count: int) -> DeviceMemory:
        """Return the memory for the next load.

        It includes that of evictable models, so that a model's context and caches do not depend on
        which other models happen to be loaded.
        """
        free_bytes = self._device.get_free_memory()
        if not self._models:  # Other programs may have released memory since startup.
            self._initial_free_bytes = free_bytes
        # The operating system counts mapped weights and unused KV pages as free.
        fixed_sizes = [model.memory_bytes for model in self._models - self._evictable_models]
        evictable_sizes = [model.memory_bytes for model in self._evictable_models]
        max_bytes = self._initial_free_bytes - sum(fixed_sizes)
        free_bytes = min(free_bytes, max_bytes - sum(evictable_sizes))
        available_bytes = max_bytes if evictable_sizes else free_bytes
        return DeviceMemory(
            available_bytes,
            on_gpu=bool(self._device.gpu),
            pending_model_count=pending_model_count,
            loaded_model_count=len(fixed_sizes),
            evictable_bytes=available_bytes - free_bytes,
        )

    async def free_model(self, reference: weakref.ref[LoadedModel]) -> None:
        """Return the memory of an unloaded model, whose requests have ended, to the system."""
        for delay in _COLLECTION_DELAYS:
            await asyncio.sleep(delay)
            gc.collect()  # Parts of a model, such as its tokenizer, may be in reference cycles.
            if not reference():
                break
        if model := reference():  # No load may wait for this memory any longer.
            self._evictable_models.discard(model)
        # glibc keeps freed small allocations, such as a tokenizer's, for reuse.
        await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
