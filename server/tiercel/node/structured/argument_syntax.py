"""The notations other than JSON in which models write the arguments of a tool call."""

import json
import re
from dataclasses import dataclass
from typing import Any

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# A key that LiteralSyntax writes without quotes. The pattern is valid in Python and in Lark.
BARE_KEY_PATTERN = r"""[^ \n:=,{}\[\]()<'"][^\n:=,{}\[\]()<'"]*"""


@dataclass(frozen=True)
class TaggedSyntax:
    """Each argument is enclosed in tags. A string is written verbatim, and other values as JSON.

    arguments = (key_prefix key key_suffix value value_suffix padding)* terminator

    Only the tool's schema distinguishes the string "1" from the number 1.
    """

    key_prefix: str
    key_suffix: str
    value_suffix: str  # No proper prefix of it may also be a suffix of it.
    padding: str
    terminator: str
    has_python_constants: bool = False  # True, False and None are accepted as whole values

    @property
    def markers(self) -> tuple[str, ...]:
        return self.key_prefix, self.key_suffix, self.value_suffix, self.terminator

    def format_arguments(self, arguments: dict[str, Any]) -> str:
        members = (
            f"{self.key_prefix}{key}{self.key_suffix}"
            f"{value if isinstance(value, str) else format_json(value)}"
            f"{self.value_suffix}{self.padding}"
            for key, value in arguments.items()
        )
        return "".join(members) + self.terminator


@dataclass(frozen=True)
class LiteralSyntax:
    """Arguments are nested literals with JSON's structure, but other quotes and separators.

    arguments = (key assignment value (item_separator key assignment value)*)? terminator

    Both JSON's and Python's names for true, false and null are accepted.
    """

    quotes: tuple[str, ...]
    has_escapes: bool  # a backslash in a string starts an escape sequence
    assignment: str  # follows the key of an argument
    key_separator: str  # follows a key in a nested object
    item_separator: str
    terminator: str
    has_bare_nested_keys: bool
    prefers_python_constants: bool

    @property
    def markers(self) -> tuple[str, ...]:
        return self.quotes

    def format_arguments(self, arguments: dict[str, Any]) -> str:
        return self._format_members(arguments, is_nested=False) + self.terminator

    def format_string(self, text: str, quote: str) -> str:
        if self.has_escapes:
            text = escape_json_string(text).replace('\\"', '"').replace(quote, "\\" + quote)
        return quote + text + quote

    def list_key_spellings(self, key: str, *, is_nested: bool) -> list[str]:
        """Return each way to write `key`, with the separator that follows it."""
        separator = self.key_separator if is_nested else self.assignment
        if (self.has_bare_nested_keys or not is_nested) and re.fullmatch(BARE_KEY_PATTERN, key):
            return [key + separator]
        return [self.format_string(key, quote) + separator for quote in self.quotes]

    def _format_members(self, members: dict[str, Any], *, is_nested: bool) -> str:
        return self.item_separator.join(
            self.list_key_spellings(key, is_nested=is_nested)[0] + self._format_value(value)
            for key, value in members.items()
        )

    def _format_value(self, value: Any) -> str:
        match value:
            case str():
                return self.format_string(value, self.quotes[0])
            case list():
                return f"[{self.item_separator.join(map(self._format_value, value))}]"
            case dict():
                return f"{{{self._format_members(value, is_nested=True)}}}"
        return repr(value) if self.prefers_python_constants else format_json(value)


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escape_json_string(text: str) -> str:
    """Return `text` as the content of a JSON string, without the quotes."""
    return format_json(text)[1:-1]
