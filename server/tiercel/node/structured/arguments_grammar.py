"""Compiles a tool's JSON schema to a Lark grammar for arguments that are not written as JSON.

llguidance's lexer is greedy and does not backtrack. A string and its closing delimiter are
therefore one terminal, as is any alternative that a string could start like.
"""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from tiercel.node.structured.argument_syntax import (
    BARE_KEY_PATTERN,
    PYTHON_CONSTANTS,
    LiteralSyntax,
    TaggedSyntax,
    format_json,
)
from tiercel.node.structured.lark import ANY_TEXT, format_alternatives, format_literal, format_rules
from tiercel.node.structured.schemas import WHITESPACE_OPTIONS, Schema
from tiercel.node.structured.string_constraints import format_length, list_content_patterns
from tiercel.node.structured.tagged_values import NUMBER_PATTERNS, create_tagged_value
from tiercel.node.structured.tool_schema import ToolSchema, expand_constant, list_properties

_MAX_UNORDERED_PROPERTIES = 64  # the number of bits in the parameter of an llguidance rule
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
# JSON's escape sequences and \', except for surrogates.
_ESCAPE_PATTERN = r"""\\([\\'"\/bfnrt]|u([0-9a-cA-CeEfF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"""


def build_arguments_grammar(schema: ToolSchema, syntax: TaggedSyntax | LiteralSyntax) -> str:
    """Return the grammar of the arguments and their terminator, or raise ValueError."""
    if isinstance(syntax, TaggedSyntax):
        return _TaggedGrammar(schema, syntax).build_source()
    return _LiteralGrammar(schema, syntax).build_source()


class _ArgumentsGrammar(ABC):
    """The rules for objects, which are common to both syntaxes."""

    def __init__(self, schema: ToolSchema, item_separator: str, terminator: str) -> None:
        self._schema, self._terminator = schema, terminator
        self._separator = format_literal(item_separator)
        self._rules: dict[str, str] = {}
        self._names_by_body: dict[str, str] = {}
        self._name_count = 0

    def build_source(self) -> str:
        branches = map(expand_constant, self._schema.list_branches(self._schema.root))
        objects = [self._add_members(item, self._terminator, is_nested=False) for item in branches]
        if not any(objects):
            raise ValueError("no arguments satisfy the schema")
        return format_rules({"start": " | ".join(filter(None, objects))} | self._rules)

    @abstractmethod
    def _add_value(self, subschema: Any) -> str | None:
        """Return the rule for a value, or None if `subschema` is unsatisfiable."""

    @abstractmethod
    def _format_key(self, key: str, *, is_nested: bool) -> str:
        """Return the expression for all that precedes the value of `key`."""

    @abstractmethod
    def _add_other_key(self, excluded_keys: list[str], *, is_nested: bool) -> str:
        """Return the equivalent of `_format_key` for any key but `excluded_keys`."""

    def _create_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def _add_rule(self, body: str, prefix: str = "rule", attributes: str = "") -> str:
        if (key := f"{prefix} {body}") not in self._names_by_body:
            self._names_by_body[key] = self._create_name(prefix)
            self._rules[self._names_by_body[key] + attributes] = body
        return self._names_by_body[key]

    def _add_terminal(self, body: str) -> str:
        return self._add_rule(body, "TERMINAL")

    def _add_json(self, branch: Schema) -> str:
        document = self._schema.embed_references(branch) | {"x-guidance": WHITESPACE_OPTIONS}
        return self._add_rule(f"%json {json.dumps(document)}")

    def _add_verbatim_string(
        self, opening: str, branch: Schema, closing: str, *constraints: str
    ) -> str:
        """Return a rule for a string without escape sequences, with its delimiters.

        The string cannot contain `closing`. An intersection of that condition with `maxLength`
        exceeds llguidance's limits, so the rule is lazy, which ends it at the first match.
        """
        no_closing = f"~({ANY_TEXT} {format_literal(closing)} {ANY_TEXT})"
        patterns = list_content_patterns(branch)
        if "maxLength" not in branch:
            terms = ["/(?s:.)/" + format_length(branch), no_closing]
        elif patterns:  # A pattern could skip the first `closing`. Every delimiter has a "<".
            terms = ["/[^<]/" + format_length(branch)]
        else:
            terms = ["/(?s:.)/" + format_length(branch | {"minLength": 0})]
            if min_length := branch.get("minLength"):
                # A `closing` that starts too early would lie within the first `window` characters.
                window = min_length + len(closing) - 1
                short = f"(/(?s:.)/{{{min_length},{window}}} & {no_closing})"
                terms.append(f"({short} | (/(?s:.)/{{{window}}} & {no_closing}) {ANY_TEXT})")
        text = " & ".join([*terms, *patterns, *constraints])
        body = f"{format_literal(opening)} ({text}) {format_literal(closing)}"
        return self._add_rule(body, "string", "[lazy]")

    def _add_members(self, branch: Schema, closing: str, *, is_nested: bool) -> str | None:
        """Return the rule for an object's members and `closing`, or None if it is unsatisfiable."""
        properties, additional = list_properties(branch)
        required = set(branch.get("required", ()))
        members = {}
        for key, subschema in properties.items():
            if value := self._add_value(subschema):
                key_expression = self._format_key(key, is_nested=is_nested)
                members[key] = self._add_rule(f"{key_expression} {value}")
            elif key in required:
                return None
        other = self._add_value(additional)
        if other:
            other_key = self._add_other_key(list(properties), is_nested=is_nested)
            other = self._add_rule(f"{other_key} {other}")

        supported = set(_OBJECT_KEYWORDS)
        if branch.get("minProperties", 0) <= max(1, len(required)):
            supported.add("minProperties")
        if not other and branch.get("maxProperties", 0) >= len(members):
            supported.add("maxProperties")
        if branch.keys() - supported:
            self._schema.is_exact = False

        end = format_literal(closing)
        alternatives = [] if required or branch.get("minProperties") else [end]
        if len(members) > _MAX_UNORDERED_PROPERTIES:
            alternatives.append(self._add_ordered_members(members, required, other, end))
        elif members or other:
            alternatives.append(self._add_unordered_members(members, required, other, end))
        return self._add_rule(" | ".join(alternatives)) if alternatives else None

    def _add_unordered_members(
        self, members: dict[str, str], required: set[str], other: str | None, end: str
    ) -> str:
        """Allow one or more members in any order. The rules' parameter has a bit for each key."""
        first, rest = self._create_name("members"), self._create_name("rest")
        keys = sorted(members, key=lambda key: key not in required)
        choices = [
            f"{members[key]} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        self._rules[f"{first}::_"] = " | ".join(choices + [f"{other} {rest}::_"] * bool(other))
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        if_any_unused = "" if other else f" %if not(is_ones([0:{len(keys)}]))"
        self._rules[f"{rest}::_"] = (
            f"{end}{if_complete} | {self._separator} {first}::_{if_any_unused}"
        )
        return f"{first}::0x0"

    def _add_ordered_members(
        self, members: dict[str, str], required: set[str], other: str | None, end: str
    ) -> str:
        """Allow one or more members in the schema's order."""
        later = other and self._add_rule(f"{other} ({self._separator} {other})* {end}")
        can_end = True
        for key, member in reversed(members.items()):
            rest = [end] * can_end + [f"{self._separator} {later}"] * bool(later)
            skip = f" | {later}" if later and key not in required else ""
            later = self._add_rule(f"{member} ({' | '.join(rest)}){skip}")
            can_end = can_end and key not in required
        assert later
        return later


class _TaggedGrammar(_ArgumentsGrammar):
    def __init__(self, schema: ToolSchema, syntax: TaggedSyntax) -> None:
        super().__init__(schema, "", syntax.terminator)
        self._syntax = syntax

    def _add_value(self, subschema: Any) -> str | None:
        value = create_tagged_value(self._schema, subschema, self._syntax)
        delimiter, padding = self._syntax.value_suffix, format_literal(self._syntax.padding)
        if value.is_unconstrained:
            return self._add_rule(f"{self._add_verbatim_string('', {}, delimiter)} {padding}")
        bounded_numbers = [branch for branch in value.numbers if len(branch) > 1]
        suffix = format_literal(delimiter)
        alternatives = [
            f"{self._add_json(branch)} {suffix}" for branch in bounded_numbers + value.containers
        ]
        # The first character selects between a string and a value that llguidance compiles.
        reserved = re.escape("".join(value.opening_brackets)) + r"\-0-9" * bool(bounded_numbers)
        exclusions = [f"/([^{reserved}](?s:.*))?/"] if reserved else []
        alternatives += [
            self._add_verbatim_string("", branch, delimiter, *exclusions)
            for branch in value.strings
        ]
        texts = [f"/{NUMBER_PATTERNS[item['type']]}/" for item in value.numbers if len(item) == 1]
        if value.constants:
            texts.append(format_alternatives(value.constants))
        if texts:
            alternatives.append(self._add_terminal(f"({' | '.join(texts)}) {suffix}"))
        return self._add_rule(f"({' | '.join(alternatives)}) {padding}") if alternatives else None

    def _format_key(self, key: str, *, is_nested: bool) -> str:
        syntax = self._syntax
        if syntax.key_suffix in key:
            raise ValueError(f"the model's tool call format cannot express the key {key!r}")
        return format_literal(syntax.key_prefix + key + syntax.key_suffix)

    def _add_other_key(self, excluded_keys: list[str], *, is_nested: bool) -> str:
        key = self._add_terminal(rf"/[^<>\n]+/ & ~{format_alternatives(excluded_keys)}")
        prefix, suffix = map(format_literal, (self._syntax.key_prefix, self._syntax.key_suffix))
        return self._add_terminal(f"{prefix} {key} {suffix}")


class _LiteralGrammar(_ArgumentsGrammar):
    def __init__(self, schema: ToolSchema, syntax: LiteralSyntax) -> None:
        super().__init__(schema, syntax.item_separator, syntax.terminator)
        self._syntax = syntax
        self._value_rules: dict[str, str | None] = {}  # by subschema, which ends recursion

    def _add_value(self, subschema: Any) -> str | None:
        if (key := json.dumps(subschema)) not in self._value_rules:
            name = self._value_rules[key] = self._create_name("value")
            branches = map(expand_constant, self._schema.list_branches(subschema))
            if alternatives := list(filter(None, map(self._add_branch, branches))):
                self._rules[name] = " | ".join(alternatives)
            else:
                self._value_rules[key] = None
        return self._value_rules[key]

    def _add_branch(self, branch: Schema) -> str | None:
        match branch:
            case {"const": str(text)}:
                self._check_expressible(text)
                quotes = self._syntax.quotes
                return format_alternatives(self._syntax.format_string(text, q) for q in quotes)
            case {"const": constant}:
                text = format_json(constant)
                aliases = [alias for alias, name in PYTHON_CONSTANTS.items() if name == text]
                return format_alternatives([text, *aliases])
            case {"type": "string"}:
                return self._add_string(branch)
            case {"type": "array"}:
                return self._add_array(branch)
            case {"type": "object"}:
                members = self._add_members(branch, "}", is_nested=True)
                return members and f'"{{" {members}'
        return self._add_json(branch)

    def _add_string(self, branch: Schema) -> str:
        if not self._syntax.has_escapes:
            quotes = self._syntax.quotes
            return " | ".join(self._add_verbatim_string(quote, branch, quote) for quote in quotes)
        patterns, alternatives = list_content_patterns(branch), []
        for quote in self._syntax.quotes:
            # A pattern applies to the decoded text, so it cannot be matched against escapes.
            character = rf"/[^{quote}\\]{'' if patterns else '|' + _ESCAPE_PATTERN}/"
            text = " & ".join([character + format_length(branch), *patterns])
            delimiter = format_literal(quote)
            alternatives.append(self._add_terminal(f"{delimiter} ({text}) {delimiter}"))
        if "pattern" in branch:  # A JSON string can have both.
            alternatives.append(self._add_json(branch))
        return " | ".join(alternatives)

    def _add_array(self, branch: Schema) -> str | None:
        min_count, max_count = branch.get("minItems", 0), branch.get("maxItems")
        repeated = self._add_value(branch.get("items", True))
        leading = list(map(self._add_value, branch.get("prefixItems", ()))) or [repeated]
        if None in [*leading, repeated]:  # An unsatisfiable item ends the array.
            limit = [*leading, repeated].index(None)
            max_count = limit if max_count is None else min(max_count, limit)
        if max_count is not None and min_count > max_count:
            return None
        leading, tail = leading[:max_count], ""
        if max_count is None or max_count > len(leading):
            max_repeats = "" if max_count is None else max_count - len(leading)
            min_repeats = max(min_count - len(leading), 0)
            tail = f"({self._separator} {repeated}){{{min_repeats},{max_repeats}}}"
        for index, item in reversed(list(enumerate(leading))):
            tail = self._add_rule(f"{self._separator if index else ''} {item} {tail}")
            tail += "?" if index >= min_count else ""
        return f'"[" {tail} "]"'

    def _format_key(self, key: str, *, is_nested: bool) -> str:
        self._check_expressible(key)
        return format_alternatives(self._syntax.list_key_spellings(key, is_nested=is_nested))

    def _add_other_key(self, excluded_keys: list[str], *, is_nested: bool) -> str:
        syntax, exclusion = self._syntax, f"~{format_alternatives(excluded_keys)}"
        key = self._add_terminal(rf"""/[^\\<'"]*/ & {exclusion}""")
        spellings = [f"{quote} {key} {quote}" for quote in map(format_literal, syntax.quotes)]
        if syntax.has_bare_nested_keys or not is_nested:
            spellings.append(self._add_terminal(f"/{BARE_KEY_PATTERN}/ & {exclusion}"))
        separator = format_literal(syntax.key_separator if is_nested else syntax.assignment)
        return self._add_terminal(f"({' | '.join(spellings)}) {separator}")

    def _check_expressible(self, text: str) -> None:
        if not self._syntax.has_escapes and any(quote in text for quote in self._syntax.quotes):
            raise ValueError(f"the model's tool call format cannot express the string {text!r}")
