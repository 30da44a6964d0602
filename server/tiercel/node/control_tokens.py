"""Distinguishes a control token that a template wrote from the same characters in client text."""

import re
import secrets
from collections.abc import Container

import tokenizers

MAX_ESCAPE_CHARACTERS = 32  # the length of one escaped or aliased token
# Added tokens also include words and runs of whitespace, which are ordinary text.
_TAG = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")
_ROLE_TAG = re.compile("<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """The special tokens, and added tokens that are tags in `template_markup` or like `<|name|>`.

    The added tokens count because many models do not mark their role tokens as special.

    The constructor configures `backend` to encode control tokens as plain text, and gives each a
    secret alias. `insert_aliases` substitutes the aliases before encoding, `resolve_alias_ids` maps
    their ids back afterwards, and `escape` protects client text from the substitution.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template_markup: str) -> None:
        self._tokens = {
            token_id: token
            for token_id, token in backend.get_added_tokens_decoder().items()
            if _is_control_token(token, template_markup)
        }
        self.ids = {token.content: token_id for token_id, token in self._tokens.items()}
        self._alias_prefix, self._escape_prefix = secrets.token_hex(12), secrets.token_hex(12)
        self._ids_by_alias_id = self._register_aliases(backend)
        longest_first = sorted(self.ids, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._token_pattern = re.compile(alternatives)
        self._token_or_escape_pattern = re.compile(rf"{self._escape_prefix}(\d+)z|{alternatives}")

    def escape(self, text: str, exempt: Container[str] = ()) -> str:
        """Escape the control tokens in `text`, except `exempt`, so they encode as plain text."""

        def escape_match(match: re.Match[str]) -> str:
            tag = match[0]
            return tag if tag in exempt else f"{self._escape_prefix}{self.ids[tag]}z"

        return self._token_pattern.sub(escape_match, text)

    def needs_substitution(self, text: str) -> bool:
        """Return whether `insert_aliases` would change `text`."""
        return self._token_or_escape_pattern.search(text) is not None

    def insert_aliases(self, text: str) -> str:
        """Replace control tokens with their aliases, and escaped ones with their plain text."""
        return self._token_or_escape_pattern.sub(self._substitute_match, text)

    def resolve_alias_ids(self, ids: list[int]) -> list[int]:
        return list(map(self._ids_by_alias_id.get, ids, ids))

    def _substitute_match(self, match: re.Match[str]) -> str:
        if match[1]:
            return str(self._tokens[int(match[1])].content)
        return f"{self._alias_prefix}{self.ids[match[0]]}z"

    def _register_aliases(self, backend: tokenizers.Tokenizer) -> dict[int | None, int]:
        """Add the aliases to `backend`, and return the control token id for each alias id."""
        normalizer, prefix = backend.normalizer, self._alias_prefix
        # A normalizer that prepends "▁" would make an alias match only after a space.
        is_invariant = not normalizer or normalizer.normalize_str(prefix) == prefix
        aliases = {
            token_id: tokenizers.AddedToken(
                f"{prefix}{token_id}z",
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and is_invariant,
            )
            for token_id, token in self._tokens.items()
        }
        backend.add_special_tokens(
            [token.content for token in self._tokens.values() if not token.special]
        )
        backend.add_tokens(list(aliases.values()))
        backend.encode_special_tokens = True
        return {backend.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}


def _is_control_token(token: tokenizers.AddedToken, template_markup: str) -> bool:
    text = token.content
    is_template_tag = _TAG.fullmatch(text) and text in template_markup
    return bool(token.special or is_template_tag or _ROLE_TAG.fullmatch(text))
