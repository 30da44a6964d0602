"""Tiercel, an OpenAI-compatible LLM server."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tiercel.offline.llm import LLM as LLM
    from tiercel.offline.results import RequestError as RequestError

__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    """Import LLM on first use, because every role and command imports this package."""
    if name not in ("LLM", "RequestError"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tiercel.offline import llm

    return getattr(llm, name)
