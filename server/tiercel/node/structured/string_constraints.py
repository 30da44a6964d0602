"""Converts a string schema's keywords to Lark expressions over the string's unquoted content."""

import re

from tiercel.node.structured.lark import ANY_TEXT
from tiercel.node.structured.schemas import Schema

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_AND_DAY = (
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
)
_DATE = f"([0-9]{{4}}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION_DATE = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEXTET = "[0-9a-fA-F]{1,4}"
# "::" replaces at least one of the eight groups.
_COMPRESSED_IPV6 = "|".join(
    ":".join([_HEXTET] * count)
    + "::"
    + (f"({_HEXTET}(:{_HEXTET}){{0,{6 - count}}})?" if count < 7 else "")
    for count in range(8)
)
_URI_CHARACTER = "([A-Za-z0-9._~!$&'()*+,;=-]|%[0-9a-fA-F]{2})"
_URI_SEGMENT = f"({_URI_CHARACTER}|[:@])"
_URI_AUTHORITY = f"(({_URI_CHARACTER}|:)*@)?{_URI_CHARACTER}*(:[0-9]+)?"
# Each pattern matches only valid strings of its format, though not every rare form of them.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P(\d+W|{_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME})",
    "email": rf"[A-Za-z0-9_'+-]+(\.[A-Za-z0-9_'+-]+)*@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEXTET}(:{_HEXTET}){{7}}|{_COMPRESSED_IPV6}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": (
        f"[A-Za-z][A-Za-z0-9+.-]*:(//{_URI_AUTHORITY}|/?{_URI_SEGMENT}+)(/{_URI_SEGMENT}*)*"
        rf"(\?({_URI_SEGMENT}|[/?])*)?(#({_URI_SEGMENT}|[/?])*)?"
    ),
}
# llguidance has no lookahead. These prefixes of patterns from Zod and Pydantic are replaced with
# ones that match a subset of the same strings.
LOOKAHEAD_REPLACEMENTS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@": (
        r"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (  # noqa: E501
        r"^P(\d+W|(\d+[YMD]|\d+Y\d+[MD]|(\d+Y)?\d+M\d+D)|"
        r"(\d+Y)?(\d+M)?(\d+D)?T(\d+[HMS]|\d+H\d+[MS]|(\d+H)?\d+M\d+S))$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(\\.|[^\]\\])*\]", re.DOTALL)


def replace_lookahead(pattern: str) -> str:
    for prefix, replacement in LOOKAHEAD_REPLACEMENTS.items():
        if pattern.startswith(prefix):
            return replacement + pattern.removeprefix(prefix)
    return pattern


def has_unbalanced_brackets(pattern: str) -> bool:
    """Return whether `pattern` is malformed in every dialect. It takes quadratic time."""
    operators = _ESCAPE_OR_CLASS.sub("", pattern)
    return "[" in operators or operators.count("(") != operators.count(")")


def format_length(branch: Schema) -> str:
    """Return the repetition operator for the characters of a string."""
    return f"{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}}"


def list_content_patterns(branch: Schema) -> list[str]:
    """Return the expressions that enforce `format` and `pattern`. A string must match all."""
    from llguidance import regex_to_lark

    expressions = []
    if format_pattern := FORMAT_PATTERNS.get(branch.get("format", "")):
        expressions.append(f"/{regex_to_lark(format_pattern, 'd')}/")
    if pattern := branch.get("pattern"):
        # A JSON schema's pattern may match anywhere in the string, but a Lark regex matches all.
        operators = _ESCAPE_OR_CLASS.sub("", pattern)
        prefix, suffix = ("" if anchor in operators else ANY_TEXT for anchor in "^$")
        expressions.append(f"({prefix} /{regex_to_lark(pattern, 'dw')}/ {suffix})")
    return expressions
