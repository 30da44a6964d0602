"""Cooperative time slicing.

gevent switches greenlets only when a socket would block, and a fast sender's socket never does.
"""

import time

import gevent

_SLICE_SECONDS = 0.002
_YIELD_SECONDS = 1e-6  # After sleep(0), a greenlet may resume before any socket is polled.


class TimeSlice:
    def __init__(self) -> None:
        self._deadline = time.monotonic() + _SLICE_SECONDS

    def yield_if_expired(self) -> None:
        """Let other greenlets run if this one has used its time slice."""
        if time.monotonic() > self._deadline:
            gevent.sleep(_YIELD_SECONDS)
            self._deadline = time.monotonic() + _SLICE_SECONDS
