"""Writes grammars in llguidance's Lark syntax."""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"


def format_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def format_alternatives(texts: Iterable[str]) -> str:
    return "(" + " | ".join(format_literal(text) or '""' for text in texts) + ")"


def format_rules(rules: dict[str, str]) -> str:
    return "\n".join(f"{name}: {body}" for name, body in rules.items())
