"""Asks llguidance about a small schema without references, which is safe to compile in-process."""

import json
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from tiercel.node.structured.compile_check import MAX_UNCHECKED_CHARACTERS
from tiercel.node.structured.schemas import Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

UNSATISFIABLE_ERROR_PREFIX = "Unsatisfiable schema: "


def is_supported(schema: Schema) -> bool:
    """Return whether `schema` compiles, or fails only because no value satisfies it."""
    source = json.dumps(schema)
    return len(source) <= MAX_UNCHECKED_CHARACTERS and _is_source_supported(source)


def matches_pattern(pattern: str, text: str) -> bool:
    """Return whether `text` matches `pattern`, which must be supported."""
    matcher = _create_matcher(json.dumps({"type": "string", "pattern": pattern}))
    return matcher.consume_tokens(list(json.dumps(text, ensure_ascii=False).encode()))


@lru_cache(4096)
def _is_source_supported(source: str) -> bool:
    error = _create_matcher(source).get_error()
    return not error or error.startswith(UNSATISFIABLE_ERROR_PREFIX)


def _create_matcher(source: str) -> "LLMatcher":
    from llguidance import LLMatcher

    grammar = f'{{"grammars": [{{"json_schema": {source}}}]}}'
    return LLMatcher(_load_byte_tokenizer(), grammar, log_level=0)


@cache
def _load_byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
