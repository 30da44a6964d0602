"""Incremental UTF-8 decoding of token bytes, with stop string matching."""

from collections.abc import Iterable
from typing import final

@final
class StopStrings:
    """Stop strings, compiled once and shared by a request's choices. Empty strings are ignored."""

    def __init__(self, strings: Iterable[str]) -> None: ...

@final
class Detokenizer:
    """Decodes one sequence, and buffers any text that may be the start of a stop string."""

    stopped: bool  # whether a stop string has matched; no text is returned after that
    stop_string: str | None  # the stop string that matched
    decoded_length: int  # characters decoded so far, including the buffered ones
    released_length: int  # characters returned so far

    def __init__(self, stop_strings: StopStrings) -> None: ...
    def push_bytes(self, token_bytes: bytes) -> str:
        """Return the text that can be sent now. Invalid UTF-8 becomes U+FFFD."""

    def flush(self) -> str:
        """Return the buffered text, at the end of the sequence."""
