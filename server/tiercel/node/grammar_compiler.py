"""Compiles the grammar of an OutputSpec for one model's vocabulary."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import cached_property, lru_cache, partial
from typing import Any

from tiercel import _engine
from tiercel.errors import ApiError
from tiercel.node.structured.compile_check import check_grammar_in_subprocess
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.structured.schema_compiler import SchemaCompiler
from tiercel.node.structured.vocabulary import Definition, GrammarVocabulary, serialize_grammar
from tiercel.node.token_filter import CompiledTokenFilter, FilteredMatcher, TokenFilter
from tiercel.node.tokenizer import Tokenizer

_MAX_CACHED_CHECKS = 1024


class GrammarCompiler:
    """Compilation can be slow, so callers run it off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_token_ids: list[int],
        hidden_token_ids: frozenset[int],
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids, self._hidden_token_ids = eos_token_ids, hidden_token_ids
        self._vocabulary_lock = threading.Lock()
        self._vocabulary: GrammarVocabulary | None = None
        # Maps a grammar's digest to an event that is set once it has passed the subprocess check.
        self._get_checked_flag = lru_cache(_MAX_CACHED_CHECKS)(lambda _: threading.Event())

    def compile_grammar(
        self, spec: OutputSpec, token_filter: TokenFilter, cancelled: threading.Event
    ) -> _engine.Grammar:
        """Return a grammar for one request. Raise CancelledError soon after `cancelled` is set."""
        wrap_matcher = None
        if token_filter.is_active:
            compiled_filter = CompiledTokenFilter(
                token_filter, self._token_bytes, self._ids_by_bytes
            )
            wrap_matcher = partial(FilteredMatcher, compiled_filter)
        if not spec.needs_grammar:
            if not self._eos_token_ids:  # GrammarVocabulary needs one.
                message = "'allowed_token_ids', 'bad_words' and 'min_tokens' need an EOS token."
                raise ApiError.invalid(message, "model", "unsupported_model")
            return self._get_vocabulary().compile_grammar(None, wrap_matcher)
        compile_definitions = partial(
            self._compile_definitions, cancelled=cancelled, wrap_matcher=wrap_matcher
        )
        return SchemaCompiler(spec, compile_definitions).compile_spec()

    def _compile_definitions(
        self,
        definitions: list[Definition],
        cancelled: threading.Event,
        wrap_matcher: Callable[[Any], FilteredMatcher] | None,
    ) -> _engine.Grammar:
        source = serialize_grammar(definitions)
        checked = self._get_checked_flag(hashlib.sha256(source.encode()).digest())
        if not checked.is_set():
            check_grammar_in_subprocess(source, cancelled)
            checked.set()
        vocabulary = self._get_vocabulary()
        if cancelled.is_set():
            raise CancelledError
        return vocabulary.compile_grammar(source, wrap_matcher)

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return list(map(self._tokenizer.decoder.get_token_bytes, range(self._vocab_size)))

    @cached_property
    def _ids_by_bytes(self) -> dict[bytes, list[int]]:
        ids_by_bytes: dict[bytes, list[int]] = {}
        for token, data in enumerate(self._token_bytes):
            ids_by_bytes.setdefault(data, []).append(token)
        return ids_by_bytes

    def _get_vocabulary(self) -> GrammarVocabulary:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = self._build_vocabulary()
            return self._vocabulary

    def _build_vocabulary(self) -> GrammarVocabulary:
        token_bytes = self._token_bytes.copy()
        empty_ids = (token for token, data in enumerate(token_bytes) if not data)
        for token in self._hidden_token_ids.union(self._eos_token_ids, empty_ids):
            if token < self._vocab_size:
                token_bytes[token] = b"\xff" + token_bytes[token]
        return GrammarVocabulary(token_bytes, self._eos_token_ids)
