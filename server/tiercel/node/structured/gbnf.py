"""Converts llama.cpp's GBNF grammars to Lark, with llguidance's GBNF parser.

llguidance's own `gbnf_to_lark` is not used. It copies names, literals and character classes that
Lark reads differently, and takes quadratic time for a chain of rules.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from tiercel.errors import get_first_line, quote_text

if TYPE_CHECKING:
    from llguidance.gbnf_to_lark import ASTNode, RuleNode

_MAX_RULES = 1000
# A comment, or else a literal or a character class, inside which "#" does not start one.
_COMMENT = re.compile(r'#[^\r\n]*|("(?:[^"\\]|\\.)*+"?|\[(?:[^\]\\]|\\.)*+\]?)', re.DOTALL)
_CLASS_CHARACTER = r"(\\x..|\\u....|\\.|[^\]])"
_CLASS_ITEM = re.compile(rf"{_CLASS_CHARACTER}(?:-{_CLASS_CHARACTER})?")
# In a class of a Rust regex, "&&", "~~" and "--" are set operators.
_CLASS_ESCAPES = {character: "\\" + character for character in "&~-"}
# A Lark literal can have neither an escaped bracket nor an unescaped control character.
_LITERAL_ESCAPES = {r"\[": "[", r"\]": "]"} | {
    chr(code): rf"\u{code:04x}" for code in (*range(0x20), 0x7F)
}


def convert_gbnf_to_lark(source: str) -> str:
    """Raise ValueError if `source` is not valid."""
    from llguidance.gbnf_to_lark import GbnfToLarkError, GrammarParser

    source = _COMMENT.sub(r"\1", source)  # The parser accumulates comments in quadratic time.
    source = re.sub(r"\\.", _replace_escaped_hyphen, source)
    try:
        return _convert_rules(GrammarParser().parse(source + "\n"))
    except GbnfToLarkError as error:
        raise ValueError(get_first_line(error)) from None
    except RecursionError:
        raise ValueError("the GBNF grammar is nested too deeply") from None


def _replace_escaped_hyphen(escape: re.Match[str]) -> str:
    """llama.cpp accepts this escape, but llguidance's parser does not."""
    return r"\x2d" if escape[0] == r"\-" else escape[0]


def _convert_rules(rules: dict[str, "RuleNode"]) -> str:
    from llguidance.gbnf_to_lark import RuleRefNode

    if len(rules) > _MAX_RULES:
        raise ValueError(f"a GBNF grammar may have at most {_MAX_RULES} rules")
    if "root" not in rules:
        raise ValueError("the GBNF grammar has no rule named 'root'")
    references: dict[str, set[str]] = {name: set() for name in rules}
    for name, rule in rules.items():
        for node in _iter_nodes(rule):
            _rewrite_node(node)
            if isinstance(node, RuleRefNode):
                if node.name not in rules:
                    raise ValueError(f"the GBNF grammar does not define {quote_text(node.name)}")
                node.target = rules[node.name]
                references[name].add(node.name)
    # The root is also a terminal if it can be. As a sequence of greedy terminals, one such as
    # `[a-z]+ "ing"` could never end.
    terminal_names = _find_nonrecursive_rules(references)
    for index, (name, rule) in enumerate(rules.items()):
        rule.name = f"{'TERMINAL' if name in terminal_names else 'rule'}{index}"
        rule.alternatives = rule.alternatives.simplify()
    return "\n".join([f"start: {rules['root'].name}", *map(str, rules.values())])


def _iter_nodes(root: "ASTNode") -> Iterator["ASTNode"]:
    stack = [root]
    while stack:
        yield (node := stack.pop())
        stack += node.children()


def _rewrite_node(node: "ASTNode") -> None:
    """Rewrite `node` in place, so that it has the same meaning in Lark as in GBNF."""
    from llguidance.gbnf_to_lark import LiteralNode, RegexNode, RepetitionNode

    match node:
        case RepetitionNode(min_times=0, max_times=0):  # llguidance rejects a maximum of 0.
            node.node, node.max_times = LiteralNode(""), 1
        case LiteralNode(text):
            node.value = "".join(
                _LITERAL_ESCAPES.get(item, item) for item in re.findall(r"(?s)\\?.", text)
            )
        case RegexNode("."):
            node.rx = "(?s:.)"
        case RegexNode(pattern):
            start = 2 if pattern.startswith("[^") else 1
            node.rx = pattern[:start] + _CLASS_ITEM.sub(_escape_class_item, pattern[start:])


def _escape_class_item(match: re.Match[str]) -> str:
    return "-".join(_CLASS_ESCAPES.get(bound, bound) for bound in match.groups() if bound)


def _find_nonrecursive_rules(references: dict[str, set[str]]) -> set[str]:
    """Return the rules from which no cycle of `references` is reachable."""
    sorter, names = TopologicalSorter(references), set[str]()
    with suppress(CycleError):  # The sorter still returns the rules that no cycle blocks.
        sorter.prepare()
    while ready_names := sorter.get_ready():
        names.update(ready_names)
        sorter.done(*ready_names)
    return names
