"""Rewrites a regex to match the JSON-escaped form of the texts that it matches."""

import re
from functools import lru_cache

from tiercel.node.structured.argument_syntax import escape_json_string

_ESCAPED_CHARACTERS = [*map(chr, range(0x20)), '"', "\\"]
_UNESCAPED_CLASS = r"[^\x00-\x1F\x22\x5C]"
# One element of Rust's regex syntax. A class can nest, so only its opening bracket is matched.
_ELEMENT = re.compile(
    r"""(?P<group>\((?:\?(?:P?<\w+>|(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?[:)]))?)
      | (?P<operator>[)|*+?^$]|\{[\d, ]*\}|\\[AzbB])
      | \\[pPxuU]\{[^{}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_CLASS_BRACKET = re.compile(r"\\.|\[\^?\]?|\]", re.DOTALL)


def escape_regex(pattern: str) -> str:
    """Return the rewritten `pattern`, for use between slashes in Lark. Raise ValueError."""
    parts, offset = [], 0
    dot_matches_newline = [False]  # for each open group
    while match := _ELEMENT.match(pattern, offset):
        offset = _find_class_end(pattern, offset) if match[0] == "[" else match.end()
        text = pattern[match.start() : offset]
        if match["group"]:
            enabled, disabled = match["on"] or "", match["off"] or ""
            if "x" in enabled:
                raise ValueError("the regex flag 'x' is not supported")
            if not text.endswith(")"):
                dot_matches_newline.append(dot_matches_newline[-1])
            if "s" in enabled + disabled:
                dot_matches_newline[-1] = "s" in enabled
        elif text == ")" and len(dot_matches_newline) > 1:
            dot_matches_newline.pop()
        elif text == ".":
            text = _escape_class(r"[\s\S]" if dot_matches_newline[-1] else r"[^\n]")
        elif text in _ESCAPED_CHARACTERS:
            text = _escape_class(rf"\x{ord(text):02X}")
        elif len(text) > 1 and not match["operator"]:
            text = _escape_class(text)
        parts.append(text)
    return "".join(parts)


def _find_class_end(pattern: str, start: int) -> int:
    depth = 0
    for match in _CLASS_BRACKET.finditer(pattern, start):
        depth += match[0].startswith("[") - (match[0] == "]")
        if depth == 0:
            return match.end()
    raise ValueError("a regex has an unclosed character class")


@lru_cache(maxsize=256)
def _escape_class(character_class: str) -> str:
    """Rewrite a regex that matches one character. llguidance decides which ones it matches."""
    from llguidance import LLMatcher, LLTokenizer

    source = f'%llguidance {{"no_forcing": true}}\nstart: /{character_class}/'
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    is_allowed = matcher.compute_logit_bias()  # by byte
    escapes = [escape_json_string(text) for text in _ESCAPED_CHARACTERS if is_allowed[ord(text)]]
    if not escapes:
        return character_class
    alternatives = "|".join(map(re.escape, escapes))
    return f"(?:[{character_class}&&{_UNESCAPED_CLASS}]|(?-i:{alternatives}))"
