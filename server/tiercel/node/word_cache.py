"""Caches the tokens of each word for BERT tokenizers, in which a space always ends a token.

`tokenizers` has such a cache for BPE but not for WordPiece, where it takes 1.5 microseconds per
token. That is up to a tenth of an embedding request on a fast CPU: see the `embed` benchmark.
"""

from itertools import chain
from typing import Self

from tokenizers import Tokenizer, normalizers, pre_tokenizers

_MAX_WORD_COUNT = 2**16
_MAX_WORD_LENGTH = 40


class WordCache:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._ids_by_word: dict[str, list[int]] = {}

    @classmethod
    def create_if_supported(cls, backend: Tokenizer) -> Self | None:
        """Return None unless `backend` tokenizes each word independently of the others."""
        added_tokens = backend.get_added_tokens_decoder().values()
        is_supported = (
            isinstance(backend.normalizer, normalizers.BertNormalizer)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and all(token.special for token in added_tokens)
        )
        return cls(backend) if is_supported else None

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Encode `texts` without adding special tokens. It is thread-safe."""
        word_lists, cache = [text.split(" ") for text in texts], self._ids_by_word
        missing_words = list({word for word in chain(*word_lists) if word not in cache})
        encodings = self._backend.encode_batch_fast(missing_words, add_special_tokens=False)
        new_ids = {
            word: encoding.ids for word, encoding in zip(missing_words, encodings, strict=True)
        }
        cache.update({word: ids for word, ids in new_ids.items() if len(word) <= _MAX_WORD_LENGTH})
        if len(cache) > _MAX_WORD_COUNT:
            self._ids_by_word = {}  # Not cleared in place, since another thread may be reading it.
        return [
            [
                token
                for word in words
                for token in (new_ids[word] if word in new_ids else cache[word])
            ]
            for words in word_lists
        ]
