"""Limits the total memory of the request bodies in one worker."""

from typing import ClassVar

from tiercel.errors import ApiError
from tiercel.settings import MIB, Settings

# Not counted, for each body, so that large requests cannot cause small ones to be rejected.
EXEMPT_BYTES = 2**16
_MAX_FULL_SIZE_BODIES = 8


class BodyMemoryLimiter:
    """One connection's share of the limit. It counts bytes received, not Content-Length."""

    _total_bytes: ClassVar[int] = 0

    def __init__(self, settings: Settings) -> None:
        self._max_total_bytes = (
            _MAX_FULL_SIZE_BODIES * max(settings.max_body_mib, settings.max_file_mib) * MIB
        )
        self._counted_bytes = -EXEMPT_BYTES

    def reserve_bytes(self, size: int) -> None:
        """Count `size` more bytes. Raise ApiError if the worker's total would exceed the limit."""
        added_bytes = max(0, self._counted_bytes + size) - max(0, self._counted_bytes)
        if BodyMemoryLimiter._total_bytes + added_bytes > self._max_total_bytes:
            message = "The server is buffering too many large requests; retry later."
            raise ApiError.unavailable(message, "too_many_large_requests")
        BodyMemoryLimiter._total_bytes += added_bytes
        self._counted_bytes += size

    def release_bytes(self) -> None:
        BodyMemoryLimiter._total_bytes -= max(0, self._counted_bytes)
        self._counted_bytes = -EXEMPT_BYTES
