"""What the caller of a model load permits, and how far the load has progressed.

A load spans the model, its draft model, its adapters and its vision encoder. They all find this
object through a context variable, which `asyncio.to_thread` copies to the loading thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from tiercel.rpc.nodes import LoadStage

_current_context: ContextVar["LoadContext"] = ContextVar("load_context")


@dataclass
class LoadContext:
    allows_downloads: bool = True
    # The stage and its completed fraction. One value, because another thread reads it.
    progress: tuple[LoadStage, float | None] = ("queued", None)

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _current_context.set(self)
        try:
            yield
        finally:
            _current_context.reset(token)


def get_load_context() -> LoadContext:
    """Return the active context, or a default one that nothing reads."""
    return _current_context.get(LoadContext())
