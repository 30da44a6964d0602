"""Determines which HTML elements are not displayed."""

import re
from collections.abc import Iterable
from typing import Any

import tinycss2

_HIDING_DECLARATION = re.compile(
    r"(?<![-\w])(display\s*:\s*none|visibility\s*:\s*(hidden|collapse))", re.IGNORECASE
)
_VISIBILITY_DECLARATION = re.compile(r"(?<![-\w])(display|visibility)\s*:", re.IGNORECASE)
_NAME_SELECTOR = re.compile(r"[.#][-\w]+")


class HiddenElements:
    """Applies the rules of a page's own style sheets whose selector is one class or one id.

    There is no cascade. An element counts as visible if any other rule might display it.
    """

    def __init__(self, style_sheets: Iterable[str]) -> None:
        self._hiding_names = {".katex-html"}  # KaTeX repeats each formula for display.
        self._showing_names: set[str] = set()
        for sheet in style_sheets:
            self._add_rules(tinycss2.parse_stylesheet(sheet), is_conditional=False)

    def is_hidden(self, attributes: dict[str, str | None]) -> bool:
        if attributes.get("hidden", "until-found") != "until-found":  # That only collapses it.
            return True
        if _VISIBILITY_DECLARATION.search(style := attributes.get("style") or ""):
            return bool(_HIDING_DECLARATION.search(style))
        names = {f".{name}" for name in (attributes.get("class") or "").split()}
        names.add(f"#{attributes.get('id') or ''}")
        return bool(names & self._hiding_names) and not names & self._showing_names

    def _add_rules(self, rules: list[Any], *, is_conditional: bool) -> None:
        for rule in rules:
            if rule.type == "at-rule" and rule.content:
                self._add_rules(tinycss2.parse_blocks_contents(rule.content), is_conditional=True)
            elif rule.type == "qualified-rule":
                declarations = tinycss2.serialize(rule.content)
                selectors = tinycss2.serialize(rule.prelude)
                if _HIDING_DECLARATION.search(declarations):
                    if not is_conditional:
                        self._hiding_names.update(map(str.strip, selectors.split(",")))
                elif _VISIBILITY_DECLARATION.search(declarations):
                    self._showing_names.update(_NAME_SELECTOR.findall(selectors))
