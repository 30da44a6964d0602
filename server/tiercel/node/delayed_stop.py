"""Postpones the matching of stop strings, for `min_tokens`."""

from tiercel.node._detokenizer import Detokenizer, StopStrings


class DelayedStopDetokenizer:
    """A Detokenizer that matches stop strings only in text pushed after `is_matching` is set."""

    def __init__(self, stop_strings: StopStrings) -> None:
        self.is_matching = False
        self._decoder, self._matcher = Detokenizer(StopStrings(())), Detokenizer(stop_strings)
        self._unmatched_length = 0

    @property
    def stopped(self) -> bool:
        return self._matcher.stopped

    @property
    def stop_string(self) -> str | None:
        return self._matcher.stop_string

    @property
    def decoded_length(self) -> int:
        return self._decoder.decoded_length

    @property
    def released_length(self) -> int:
        return self._unmatched_length + self._matcher.released_length

    def push_bytes(self, token_bytes: bytes) -> str:
        return self._match_text(self._decoder.push_bytes(token_bytes))

    def flush(self) -> str:
        return self._match_text(self._decoder.flush()) + self._matcher.flush()

    def _match_text(self, text: str) -> str:
        if self.is_matching:
            return self._matcher.push_bytes(text.encode())
        self._unmatched_length += len(text)
        return text
