"""Limits the pauses of the cyclic garbage collector, which stop a role's event loop."""

import gc


def enable_gc_after_imports() -> None:
    """Enable the collector, and exclude all existing objects from its scans.

    Scanning the modules would take tens of milliseconds, and copy the pages that forks share.
    """
    gc.freeze()
    gc.enable()


def set_full_gc_threshold(request_count: int) -> None:
    """Make full collections less frequent as `request_count`, of concurrent requests, grows.

    A full collection scans every request's objects, while streams and health probes wait.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 10 + request_count // 10)
