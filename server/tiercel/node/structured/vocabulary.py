"""A model's vocabulary as llguidance indexes it, and grammar compilation over that index."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from tiercel import _engine

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Definition = dict[str, Any]  # one entry of llguidance's list of grammars

# An option in any grammar of a list applies to all. Without no_forcing, a mask allows only the
# canonical tokenization of forced text, which the mask thread would call into Python to get.
_NO_FORCING = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def serialize_grammar(definitions: Iterable[Definition]) -> str:
    """Return llguidance's JSON for `definitions`, of which the first is the root."""
    return json.dumps({"grammars": [*definitions, _NO_FORCING]})


@dataclass
class _TokenTable:
    """The attributes that llguidance.TokenizerWrapper reads."""

    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> NoReturn:
        raise NotImplementedError("a grammar with no_forcing does not tokenize text")


class GrammarVocabulary:
    def __init__(self, token_bytes: list[bytes], eos_token_ids: list[int]) -> None:
        """Index `token_bytes`, in which special tokens start with 0xFF.

        A complete grammar allows only `eos_token_ids`.
        """
        from llguidance import LLTokenizer, TokenizerWrapper

        if not eos_token_ids:
            raise ValueError("the model has no EOS token")
        table = TokenizerWrapper(_TokenTable(token_bytes, eos_token_ids[0]))
        self._tokenizer = LLTokenizer(table, eos_token=eos_token_ids)
        self._token_bytes = _engine.TokenBytes(token_bytes)

    def compile_grammar(
        self, source: str | None, wrap_matcher: Callable[[Any], Any] | None = None
    ) -> _engine.Grammar:
        """Compile the result of `serialize_grammar` without the GIL. Raise ValueError if invalid.

        The sequences that start from the result share one lexer, with its lock, its limit on states
        and its errors. A result must therefore be used for one request only.

        `wrap_matcher` adds restrictions to the matcher, which is None if `source` is.
        """
        matcher: Any = source and create_matcher(self._tokenizer, source)
        return _engine.Grammar(
            self._token_bytes, wrap_matcher(matcher) if wrap_matcher else matcher
        )


def create_matcher(tokenizer: "LLTokenizer", source: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(
        # Each optional property of an object takes four items. The defaults allow only 500.
        max_items_in_row=40_000,
        step_max_items=500_000,
        verbose_errors=False,  # Verbose errors quote the generated text.
    )
    return LLMatcher(tokenizer, source, log_level=0, limits=limits)
