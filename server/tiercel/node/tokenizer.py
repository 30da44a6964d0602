"""Loads a model's tokenizer.json, and encodes text to token ids."""

from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import tokenizers

from tiercel.errors import StartError
from tiercel.models.files import read_bytes
from tiercel.node.control_tokens import MAX_ESCAPE_CHARACTERS, ControlTokens
from tiercel.node.token_decoder import END_OF_TEXT, TokenDecoder
from tiercel.node.windowed_encoding import encode_windows
from tiercel.node.word_cache import WordCache

# WordPiece encodes a run of any length as one token or none, so a token count bounds no length.
_MAX_PREFIX_CHARACTERS = 2**20
_CHARACTERS_PER_TOKEN = 8  # an overestimate for most text


class EncodedPrefix(NamedTuple):
    tokens: list[int]
    is_complete: bool  # whether `tokens` covers the whole text


class Tokenizer:
    """Encodes the control tokens in a text as tokens, unless `control_tokens` has escaped them."""

    def __init__(self, directory: Path, template_markup: str = "") -> None:
        path = directory / "tokenizer.json"
        content = read_bytes(path)
        try:
            self.backend = backend = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # `tokenizers` has no more specific exception type.
            raise StartError(f"{path} is not valid: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        added_tokens = backend.get_added_tokens_decoder()
        self.special_tokens = {
            token_id: token for token_id, token in added_tokens.items() if token.special
        }
        self.special_token_ids = frozenset(self.special_tokens)
        base_vocab_size = backend.get_vocab_size(with_added_tokens=False)
        self.vocab_size = max(base_vocab_size - 1, *added_tokens, 0) + 1
        self.decoder = TokenDecoder(backend, self.vocab_size, self.special_token_ids)
        self._word_cache = WordCache.create_if_supported(backend)
        # This comes last because it adds tokens to `backend`, which the lines above must not see.
        self.control_tokens = ControlTokens(backend, template_markup)

    def find_token_id(self, text: str) -> int | None:
        token: int | None = self.backend.token_to_id(text)
        return token

    def encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        """Return the token ids of each text. The GIL is released for most of the call."""
        encodings = self._encode_with_aliases(texts, add_special_tokens)
        return [self.control_tokens.resolve_alias_ids(encoding.ids) for encoding in encodings]

    def encode_parts(self, text: str) -> Iterator[list[int]]:
        """Yield the tokens of `text` in parts, in bounded memory. No special tokens are added."""
        parts = encode_windows(self.backend, self.control_tokens.insert_aliases(text))
        return map(self.control_tokens.resolve_alias_ids, parts)

    def encode_prefixes(self, texts: list[str], min_token_count: int) -> list[EncodedPrefix]:
        """Encode each text, or of a long one a prefix with more than `min_token_count` tokens.

        No special tokens are added.
        """
        initial_length = _CHARACTERS_PER_TOKEN * min_token_count
        initial_tokens = self._encode_cached([text[:initial_length] for text in texts])
        prefixes = []
        for text, tokens in zip(texts, initial_tokens, strict=True):
            length, max_length = initial_length, min(len(text), _MAX_PREFIX_CHARACTERS)
            while length < max_length and len(tokens) <= min_token_count:
                length *= 4
                [tokens] = self._encode_cached([text[:length]])
            prefixes.append(EncodedPrefix(tokens, is_complete=length >= len(text)))
        return prefixes

    def encode_truncated(self, text: str, max_count: int, *, keeps_start: bool) -> list[int]:
        """Return the first or last `max_count` tokens of `text`. No special tokens are added."""
        length = (max_count + 1) * max(self._max_token_length, MAX_ESCAPE_CHARACTERS)
        tokens = chain.from_iterable(
            self.encode_parts(text[:length] if keeps_start else text[-length:])
        )
        return list(islice(tokens, max_count) if keeps_start else deque(tokens, max_count))

    def count_added_special_tokens(self, segment_count: int) -> int:
        """Return the number of tokens that `add_special_tokens` adds to one or two segments."""
        return int(self.backend.num_special_tokens_to_add(segment_count == 2))

    def get_enclosing_tokens(self) -> tuple[list[int], list[int]]:
        """Return the tokens that `add_special_tokens` puts before and after one segment."""
        tokens, _ = self.add_special_tokens([END_OF_TEXT])
        index = tokens.index(END_OF_TEXT)
        return tokens[:index], tokens[index + 1 :]

    def add_special_tokens(self, *segments: list[int]) -> tuple[list[int], int]:
        """Return the model's input for one or two segments, and the start of token type 1 in it."""
        tokens: list[int] = []
        first_type_length = 0
        for token, segment_index, type_id in self._input_templates[len(segments) - 1]:
            part = [token] if segment_index is None else segments[segment_index]
            tokens += part
            first_type_length += len(part) * (type_id == 0)
        return tokens, first_type_length

    def estimate_min_token_count(self, text: str, limit: int) -> int:
        """Return a lower bound on the token count, to reject a text far above `limit` cheaply."""
        length = _CHARACTERS_PER_TOKEN * limit
        if len(text) <= length:
            return 0
        min_count = len(text) // self._max_token_length
        while min_count <= limit and 2 * length < len(text):
            [encoding] = self._encode_with_aliases([text[:length]])
            # Truncation may split one token, or one escape, into a token for each character.
            min_count = len(encoding) - self._max_token_length - MAX_ESCAPE_CHARACTERS
            length *= 2
        return min_count

    def _encode_with_aliases(
        self, texts: list[str], add_special_tokens: bool = False
    ) -> list[tokenizers.Encoding]:
        aliased_texts = list(map(self.control_tokens.insert_aliases, texts))
        return list(
            self.backend.encode_batch_fast(aliased_texts, add_special_tokens=add_special_tokens)
        )

    def _encode_cached(self, texts: list[str]) -> list[list[int]]:
        if self._word_cache and not any(map(self.control_tokens.needs_substitution, texts)):
            return self._word_cache.encode(texts)
        return self.encode(texts, add_special_tokens=False)

    @cached_property
    def _input_templates(self) -> list[list[tuple[int, int | None, int]]]:
        """The post-processor's templates for one segment and for two.

        Each item is a token, the index of the segment that replaces it (if any), and its type id.
        """
        placeholder = tokenizers.Encoding()
        placeholder.pad(1)
        encodings = (self.backend.post_process(placeholder, pair) for pair in (None, placeholder))
        return [
            list(zip(encoding.ids, encoding.sequence_ids, encoding.type_ids, strict=True))
            for encoding in encodings
        ]

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.backend.get_vocab()))
