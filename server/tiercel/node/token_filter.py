"""Enforces `allowed_token_ids`, `bad_words` and `min_tokens` through a grammar's token bitmask.

Every backend applies that bitmask, and each draft token has its own, so speculation stays lossless.
A bitmask is an int here, in which bit t is token t.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass
class TokenFilter:
    allowed_tokens: Sequence[int]  # Empty allows all.
    bad_words: Sequence[str]
    min_tokens: int
    stop_tokens: Sequence[int]  # masked until `min_tokens` have been generated
    has_masked_all: bool = False  # set once a bitmask is empty, which fails a sample

    @property
    def is_active(self) -> bool:
        return bool(self.allowed_tokens or self.bad_words or self.min_tokens)


class CompiledTokenFilter:
    """A word is banned in every tokenization that starts and ends at a token boundary."""

    def __init__(
        self,
        token_filter: TokenFilter,
        token_bytes: Sequence[bytes],
        ids_by_bytes: Mapping[bytes, list[int]],
    ) -> None:
        self._token_bytes, self._filter = token_bytes, token_filter
        # The tokens that would complete a word, by the bytes of the tokens before them.
        self._completions: defaultdict[bytes, list[int]] = defaultdict(list)
        words = {
            prefix + word.lstrip(" ") for word in token_filter.bad_words for prefix in ("", " ")
        }
        for word in map(str.encode, words | set(token_filter.bad_words)):
            for index in range(len(word)):
                if ids := ids_by_bytes.get(word[index:]):
                    self._completions[word[:index]] += ids
        self._max_prefix_length = max(map(len, self._completions), default=0)
        self._allowed_mask = (1 << len(token_bytes)) - 1
        if token_filter.allowed_tokens:
            self._allowed_mask = self._to_bitmask(token_filter.allowed_tokens)
        self._allowed_mask &= ~self._to_bitmask(self._completions.pop(b"", ()))
        self._stop_mask = self._to_bitmask(token_filter.stop_tokens)

    def restrict_bitmask(self, bitmask: int, output_tokens: list[int]) -> int:
        bitmask &= self._allowed_mask
        suffix = b""
        for token in output_tokens[: -self._max_prefix_length - 1 : -1]:
            suffix = self._token_bytes[token] + suffix
            if len(suffix) > self._max_prefix_length:
                break
            if suffix in self._completions:
                bitmask &= ~self._to_bitmask(self._completions[suffix])
        if len(output_tokens) < self._filter.min_tokens:
            bitmask = bitmask & ~self._stop_mask or bitmask  # A complete grammar has to stop.
        if not bitmask:
            self._filter.has_masked_all = True
        return bitmask

    def _to_bitmask(self, tokens: Iterable[int]) -> int:
        bits = bytearray(len(self._token_bytes) // 8 + 1)
        for token in tokens:
            bits[token // 8] |= 1 << token % 8
        return int.from_bytes(bits, "little")


class FilteredMatcher:
    """Has the methods of LLMatcher that `_engine.Grammar` calls, on its bitmask threads."""

    def __init__(self, token_filter: CompiledTokenFilter, grammar: "LLMatcher | None") -> None:
        self._filter, self._grammar = token_filter, grammar
        self._tokens: list[int] = []

    def deep_copy(self) -> "FilteredMatcher":
        copy = FilteredMatcher(self._filter, self._grammar and self._grammar.deep_copy())
        copy._tokens = self._tokens.copy()
        return copy

    def consume_token(self, token: int) -> None:
        self._tokens.append(token)
        if self._grammar:
            self._grammar.consume_token(token)

    def rollback(self, token_count: int) -> None:
        del self._tokens[-token_count:]
        if self._grammar:
            self._grammar.rollback(token_count)

    def unsafe_compute_mask_ptr(self, address: int, size: int) -> None:
        """Write the bitmask to the `size` bytes at `address`, which the engine owns."""
        bitmask = -1
        if self._grammar:
            self._grammar.unsafe_compute_mask_ptr(address, size)
            bitmask = int.from_bytes(ctypes.string_at(address, size), "little")
        bitmask = self._filter.restrict_bitmask(bitmask, self._tokens)
        ctypes.memmove(address, bitmask.to_bytes(size, "little"), size)

    def is_error(self) -> bool:
        return bool(self._grammar and self._grammar.is_error())

    def get_error(self) -> str:
        return self._grammar.get_error() if self._grammar else ""
