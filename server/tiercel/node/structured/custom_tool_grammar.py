"""Builds the grammar of a custom tool's arguments, which are one string in the tool's own format.

A model writes that string like any other argument: JSON-escaped, or verbatim between delimiters.
The tool's grammar describes the decoded text, so its literals and regexes are rewritten.

llguidance's lexer is greedy and does not backtrack. After `/.*/` it would take the backslash of
an escaped newline, or the start of the closing delimiter, and then fail. A grammar without
recursion is therefore compiled as a single terminal, which matches its language exactly. In a
recursive grammar, a terminal that is a repetition is split into lexemes before those characters.
"""

import json
import re
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tiercel.errors import quote_text
from tiercel.node.structured.argument_syntax import LiteralSyntax, TaggedSyntax, escape_json_string
from tiercel.node.structured.escaped_regex import escape_regex
from tiercel.node.structured.lark import ANY_TEXT, format_alternatives, format_literal, format_rules
from tiercel.rpc.generation import CUSTOM_TOOL_ARGUMENT, OutputFormat

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<skipped>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*\w+)
       | (?P<newline>\n)
       | (?P<range>{_STRING}[ \t]*\.\.[ \t]*{_STRING})
       | (?P<string>{_STRING}i?)
       | (?P<regex>/(?:[^/\\]|\\.)++/[imslux]*)
       | (?P<directive>%import\b[^\n/\#]*|%\w+)
       | (?P<name>[A-Za-z_](?:\w|-(?!>))*)
       | (?P<operator>[:|()\[\]?*+!]|~[ \t]*\d+(?:\.\.\d+)?|\{{[\d, ]*\}})
       | (?P<priority>\.-?\d+)
       | (?P<unsupported>.)""",
    re.VERBOSE | re.ASCII,
)
# Applies to a directive without its whitespace.
_IMPORT = re.compile(
    r"%import(?P<module>[\w.]+)"
    r"(?:\.(?P<name>\w++)(?:->(?P<alias>[\w-]++))?|\((?P<names>\w++(?:,\w++)*+)\))",
    re.ASCII,
)
# The terminals of Lark's library that can match a character which JSON escapes.
_LIBRARY_PATTERNS = {
    "common.CR": r"\r",
    "common.LF": r"\n",
    "common.NEWLINE": r"(\r?\n)+",
    "common.WS": r"[ \t\f\r\n]+",
    "common.WS_INLINE": r"[ \t]+",
    "common.ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "common.SH_COMMENT": "#.*",
    "common.SQL_COMMENT": "--.*",
    "common.CPP_COMMENT": r"\/\/.*",
    "common.C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "unicode.WS": r"[ \t\xa0\f\r\n]+",
    "unicode.WS_INLINE": r"[ \t\xa0]+",
}
_REPEATED_ATOM = r"(?:\.|\\\w|\[(?:[^][\\]|\\.)++\]|\([^()]++\))[+*]"
# A regex that matches any concatenation of its matches, or one for a line comment.
_REPETITION = re.compile(
    rf"/(?:{_REPEATED_ATOM}|\({_REPEATED_ATOM}\)"
    r"|(?P<marker>(?:[-#;%!]|\\/)++)(?P<line>\.\*|\[\^\\n\]\*))/[ims]*"
)


class _Token(NamedTuple):
    kind: str  # a group name of _TOKEN
    text: str


class _Delimiters(NamedTuple):
    opening: str  # all that precedes the string's content
    closing: str  # ends the string
    suffix: str  # the rest of the arguments
    has_escapes: bool


def build_custom_tool_grammar(
    input_format: OutputFormat, syntax: TaggedSyntax | LiteralSyntax | None
) -> str:
    """Return the Lark grammar of the arguments and their terminator, or raise ValueError."""
    source = input_format.source
    if input_format.kind == "regex":
        from llguidance import regex_to_lark

        source = f"start: /{regex_to_lark(source, '')}/" if source else 'start: ""'
    return _GrammarRewriter(source, _get_delimiters(syntax)).build_source()


def _get_delimiters(syntax: TaggedSyntax | LiteralSyntax | None) -> _Delimiters:
    key = CUSTOM_TOOL_ARGUMENT
    if syntax is None:
        return _Delimiters(f'{{"{key}": "', '"', "}", has_escapes=True)
    if isinstance(syntax, TaggedSyntax):
        opening, suffix = syntax.key_prefix + key + syntax.key_suffix, syntax.padding
        return _Delimiters(opening, syntax.value_suffix, suffix + syntax.terminator, False)
    quote = syntax.quotes[0]
    return _Delimiters(
        key + syntax.assignment + quote, quote, syntax.terminator, syntax.has_escapes
    )


class _GrammarRewriter:
    def __init__(self, source: str, delimiters: _Delimiters) -> None:
        self._delimiters = delimiters
        self._definitions: dict[str, list[_Token]] = {}  # rules and terminals, by name
        self._imports: dict[str, str] = {}  # the qualified name, by local name
        self._ignored: list[list[_Token]] = []
        self._lexemes: dict[str, str] = {}  # the names of added terminals, by body
        self._references: dict[_Token, str] = {}  # the results of `_format_lexemes`
        for statement in _split_statements(source):
            self._parse_statement(statement)
        self._resolve_imports()
        self._indices = {name: i for i, name in enumerate(self._definitions | self._imports)}
        self._is_recursive = _has_cycle(self._definitions)
        self._ignored_name = "ignored" if self._is_recursive else "IGNORED"

    def build_source(self) -> str:
        opening, closing, suffix = map(format_literal, self._delimiters[:3])
        rules = {
            self._rename_symbol(name): self._format_body(body, is_rule=not name.isupper())
            for name, body in self._definitions.items()
        }
        content = self._rename_symbol("start")
        if self._ignored:
            ignored = " | ".join(map(self._format_lexemes, self._ignored))
            rules[self._ignored_name] = f"({ignored})+"
            content = f"({content} {self._ignored_name}?)"
        rules |= {name: body for body, name in self._lexemes.items()}
        if self._is_recursive:
            rules["start"] = f"{opening} {content} {closing} {suffix}"
        else:
            rules["start"] = f"ARGUMENT {suffix}"
            rules["ARGUMENT"] = f"{opening} ({self._exclude_closing(content)}) {closing}"
        imports = (
            f"%import {qualified_name} -> {self._rename_symbol(name)}\n"
            for name, qualified_name in self._imports.items()
            if name not in self._definitions
        )
        return "".join(imports) + format_rules(rules)

    def _parse_statement(self, tokens: list[_Token]) -> None:
        if tokens[0].text == "%ignore":
            self._ignored.append(tokens[1:])
        elif imports := _parse_import(tokens):
            for name, qualified_name in imports.items():
                if self._imports.setdefault(name, qualified_name) != qualified_name:
                    raise _create_duplicate_error(name)
        else:
            # Modifiers and priorities affect only the parse tree.
            tokens = [token for token in tokens if token.kind != "priority"]
            name_token, *rest = tokens[tokens[0].text in "?!" :] or tokens
            if name_token.kind != "name" or not rest or rest[0].text != ":":
                line = " ".join(token.text for token in tokens[:10])
                raise ValueError(f"the grammar's statement {quote_text(line)} is not supported")
            if name_token.text in self._definitions:
                raise _create_duplicate_error(name_token.text)
            self._definitions[name_token.text] = rest[1:]

    def _resolve_imports(self) -> None:
        """Define the imported terminals that need rewriting. llguidance defines the others."""
        for name, qualified_name in self._imports.items():
            if name in self._definitions:
                raise _create_duplicate_error(name)
            if pattern := _LIBRARY_PATTERNS.get(qualified_name):
                self._definitions[name] = [_Token("regex", f"/{pattern}/")]
            elif not qualified_name.startswith("common."):
                raise ValueError(
                    f"the grammar cannot import {quote_text(qualified_name)}, which is not a "
                    "terminal of Lark's `common` or `unicode` module"
                )

    def _rename_symbol(self, name: str) -> str:
        """Return a name that is unique, and is a terminal's unless the symbol must stay a rule."""
        if name not in self._indices:
            raise ValueError(f"the grammar does not define {name!r}")
        is_rule = self._is_recursive and not name.isupper()
        return f"{'rule' if is_rule else 'TERMINAL'}{self._indices[name]}"

    def _format_body(self, tokens: list[_Token], *, is_rule: bool) -> str:
        parts = []
        for token in tokens:
            is_terminal = token.text.isupper() if token.kind == "name" else token.kind != "operator"
            if not (is_rule and is_terminal):
                parts.append(self._format_token(*token))
                continue
            ignored = f"{self._ignored_name}? " if self._ignored else ""
            if token not in self._references:
                self._references[token] = self._format_lexemes([token])
            parts.append(f"({ignored}{self._references[token]})")
        return " ".join(parts) or '""'

    def _format_lexemes(self, tokens: list[_Token]) -> str:
        """Return the expression with which a rule refers to the terminal that `tokens` define."""
        body = self._format_body(tokens, is_rule=False)
        if not self._is_recursive:
            return body
        if len(tokens) == 1:
            tokens = self._definitions.get(tokens[0].text, tokens)
        if any(token.kind == "regex" for token in tokens):
            body = self._exclude_partial_closing(body)
        if len(tokens) != 1 or not (match := _REPETITION.fullmatch(tokens[0].text)):
            return self._add_lexeme(body)
        marker = ""
        if match["marker"]:
            marker, body = (self._format_token("regex", f"/{text}/") for text in match.groups())
            marker, body = self._add_lexeme(marker), self._exclude_partial_closing(body)
        boundary = "\\" if self._delimiters.has_escapes else self._delimiters.closing[0]
        longer = f"(({body}) & /(?s:.+)/) {format_literal(boundary)} {ANY_TEXT}"
        return f"{marker} {self._add_lexeme(f'({body}) & ~({longer})')}+"

    def _add_lexeme(self, body: str) -> str:
        return self._lexemes.setdefault(self._exclude_closing(body), f"LEXEME{len(self._lexemes)}")

    def _format_token(self, kind: str, text: str) -> str:
        match kind:
            case "name":
                return self._rename_symbol(text)
            case "directive":
                raise ValueError(f"the grammar's directive {text!r} is not supported")
            case "operator":
                return text
        if not self._delimiters.has_escapes:
            return text
        if kind == "regex":
            pattern, _, flags = text[1:].rpartition("/")
            return f"/{escape_regex(f'(?{flags}:{pattern})')}/"
        strings = [json.loads(string, strict=False) for string in re.findall(_STRING, text)]
        if kind == "range":
            if any(len(string) != 1 for string in strings):
                raise ValueError(f"the bounds of the range {text} must be single characters")
            first, last = (rf"\x{{{ord(string):X}}}" for string in strings)
            return f"/{escape_regex(f'[{first}-{last}]')}/"
        if text.endswith("i"):
            pattern = "".join(rf"\x{{{ord(character):X}}}" for character in strings[0])
            return f"/{escape_regex(f'(?i:{pattern})')}/"
        return format_literal(escape_json_string(strings[0])) or '""'

    def _exclude_partial_closing(self, expression: str) -> str:
        """Keep a lexeme from ending inside the delimiter, which the next one could complete."""
        if self._delimiters.has_escapes:
            return expression
        closing = self._delimiters.closing.lstrip("\n")
        prefixes = format_alternatives(closing[:end] for end in range(2, len(closing)))
        return f"({expression}) & ~({ANY_TEXT} {prefixes})"

    def _exclude_closing(self, expression: str) -> str:
        if self._delimiters.has_escapes:
            return expression
        closing = self._delimiters.closing
        # In a recursive grammar, the delimiter's newline can be a lexeme of its own.
        closing = format_literal(closing.lstrip("\n") if self._is_recursive else closing)
        return f"({expression}) & ~({ANY_TEXT} {closing} {ANY_TEXT})"


def _split_statements(source: str) -> list[list[_Token]]:
    """A statement ends with its line, unless a bracket is open or the next line starts with |."""
    statements: list[list[_Token]] = []
    bracket_depth, is_line_start = 0, False
    for match in _TOKEN.finditer(source):
        kind, text = match.lastgroup or "", match[0]
        if kind == "unsupported":
            excerpt = source[match.start() : match.start() + 30]
            raise ValueError(f"the grammar's syntax at {excerpt!r} is not supported")
        if kind in ("skipped", "newline"):
            is_line_start |= kind == "newline"
            continue
        if not statements or (is_line_start and bracket_depth == 0 and text != "|"):
            statements.append([])
        statements[-1].append(_Token(kind, text))
        bracket_depth += (text in ("(", "[")) - (text in (")", "]"))
        is_line_start = False
    return statements


def _parse_import(tokens: list[_Token]) -> dict[str, str]:
    """Return qualified names by local name, or nothing if `tokens` are not a valid `%import`."""
    if len(tokens) > 1 or not (match := _IMPORT.fullmatch("".join(tokens[0].text.split()))):
        return {}
    names = (match["name"] or match["names"]).split(",")
    return {match["alias"] or name: f"{match['module']}.{name}" for name in names}


def _create_duplicate_error(name: str) -> ValueError:
    return ValueError(f"the grammar defines {name!r} twice")


def _has_cycle(definitions: dict[str, list[_Token]]) -> bool:
    references = {
        name: [token.text for token in body if token.kind == "name"]
        for name, body in definitions.items()
    }
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False
