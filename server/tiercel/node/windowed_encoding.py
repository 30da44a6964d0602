"""Tokenizes a long text in overlapping windows, since `tokenizers` needs 150 bytes per input byte.

Only the tokens near a window's edges depend on where the text was split. Two windows are joined
in the middle of their overlap, and only if both give the same tokens there.

Unigram chooses the best segmentation of a whole word, so a word's first tokens can depend on its
last character. Its windows are therefore joined only between words.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import tokenizers

WINDOW_CHARACTERS = 2**16
_OVERLAP_TOKENS = 256
_COMPARED_TOKENS = 16  # on each side of the join


class _Window:
    """The tokens of text[start : start + size]. Offsets count characters of the whole text."""

    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        self.start, self.size, self._text = start, size, text[start : start + size]
        # Unlike `encode`, `encode_batch` releases the GIL.
        [self._encoding] = backend.encode_batch([self._text], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def get_offset(self, index: int) -> int:
        return self.start + self._get_span(index)[0]

    def has_exact_offsets(self, first_index: int) -> bool:
        """Return whether the tokens from `first_index` on cover all of their non-space text.

        BPE drops a character that has no token, and then reports offsets that are too small for
        the rest of the word, which leaves the end of the word uncovered.
        """
        spans = [*map(self._get_span, range(first_index, len(self.ids))), (len(self._text), 0)]
        return not any(self._text[end:start].strip() for (_, end), (start, _) in pairwise(spans))

    def find_index(self, offset: int) -> int:
        return bisect_left(range(len(self.ids)), offset, key=self.get_offset)

    def find_word_start(self, index: int) -> int:
        """Return the index of the first token of the word that contains token `index`."""
        word_ids = self._encoding.word_ids
        return int(word_ids.index(word_ids[index]))

    def list_tokens_around(self, index: int) -> list[tuple[int, int]]:
        indices = range(len(self.ids))[max(0, index - _COMPARED_TOKENS) : index + _COMPARED_TOKENS]
        return [(self.ids[i], self.get_offset(i)) for i in indices]

    def _get_span(self, index: int) -> tuple[int, int]:
        span: tuple[int, int] | None = self._encoding.token_to_chars(index)
        assert span
        return span


def encode_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield consecutive parts of the tokens of `text`, one per call of `backend`."""
    window, first_index = _Window(backend, text, 0, WINDOW_CHARACTERS), 0
    is_unigram = isinstance(backend.model, tokenizers.models.Unigram)
    while window.start + window.size < len(text):
        join_index = len(window.ids) - _OVERLAP_TOKENS // 2
        if is_unigram and join_index > 0:
            join_index = window.find_word_start(join_index)
        overlap_index = join_index - _OVERLAP_TOKENS // 2
        if overlap_index > first_index and window.has_exact_offsets(overlap_index):
            # Starting at a token boundary keeps the grouping of a repetitive run, such as digits.
            next_start = window.get_offset(overlap_index)
            next_window = _Window(backend, text, next_start, WINDOW_CHARACTERS)
            join_offset = window.get_offset(join_index)
            end_index = window.find_index(join_offset)
            next_index = next_window.find_index(join_offset)
            if window.list_tokens_around(end_index) == next_window.list_tokens_around(next_index):
                yield window.ids[first_index:end_index]
                window, first_index = next_window, next_index
                continue
        yield []  # The caller can cancel before the window is doubled.
        window = _Window(backend, text, window.start, 2 * window.size)
    yield window.ids[first_index:]
