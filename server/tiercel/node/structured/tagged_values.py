"""Determines the JSON type of a value in TaggedSyntax, where a string has no quotes.

The grammar and the parser share one TaggedValue for each argument, so they agree on its type.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tiercel.node.structured.argument_syntax import PYTHON_CONSTANTS, TaggedSyntax, format_json
from tiercel.node.structured.schemas import Schema
from tiercel.node.structured.tool_schema import ToolSchema, expand_constant, list_properties

_INTEGER_PATTERN = "-?(0|[1-9][0-9]*)"
NUMBER_PATTERNS = {
    "integer": _INTEGER_PATTERN,
    "number": _INTEGER_PATTERN + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_NUMBER_PREFIX = re.compile("[-+.0-9eE]*")
# Bounds the scan for each token. A value that still looks like a number is buffered until it ends.
_MAX_SCANNED_LENGTH = 64
_OPENING_BRACKETS = {"array": "[", "object": "{"}


@dataclass
class TaggedValue:
    """The branches of one argument's schema, grouped by how they are written."""

    is_unconstrained: bool = False
    constants: dict[str, str] = field(default_factory=dict)  # the JSON for each spelling
    strings: list[Schema] = field(default_factory=list)
    numbers: list[Schema] = field(default_factory=list)
    containers: list[Schema] = field(default_factory=list)

    @property
    def opening_brackets(self) -> tuple[str, ...]:
        """The first characters that make the value a JSON array or object."""
        if self.is_unconstrained:
            return ()
        return tuple(sorted({_OPENING_BRACKETS[branch["type"]] for branch in self.containers}))

    def is_string_prefix(self, text: str) -> bool:
        """Return True only if every value that starts with `text` is a string."""
        return bool(
            self.strings
            and len(text) > max(map(len, self.constants), default=0)
            and not (self.numbers and _NUMBER_PREFIX.fullmatch(text, 0, _MAX_SCANNED_LENGTH))
            and not (self.is_unconstrained and text.startswith(("[", "{")))
        )

    def convert_to_json(self, text: str) -> str:
        """Return the JSON for a complete value that does not start with `opening_brackets`."""
        if text in self.constants:
            return self.constants[text]
        if any(re.fullmatch(NUMBER_PATTERNS[branch["type"]], text) for branch in self.numbers):
            return text
        if self.is_unconstrained and text.startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                msgspec.json.decode(text)
                return text
        # llguidance may write a bounded integer with a fraction or an exponent.
        is_number = self.numbers and re.fullmatch(NUMBER_PATTERNS["number"], text)
        return text if is_number and not self.strings else format_json(text)


def create_tagged_value(schema: ToolSchema, subschema: Any, syntax: TaggedSyntax) -> TaggedValue:
    value = TaggedValue(schema.is_unconstrained(subschema))
    string_constants = []
    for branch in map(expand_constant, schema.list_branches(subschema)):
        match branch:
            case {"const": str(text)}:
                string_constants.append(text)
            case {"const": constant}:
                value.constants[format_json(constant)] = format_json(constant)
            case {"type": "string"}:
                value.strings.append(branch)
            case {"type": "integer" | "number"}:
                value.numbers.append(branch)
            case {"required": names, "properties": members} if not all(
                schema.list_branches(members.get(name, True)) for name in names
            ):
                pass  # llguidance rejects an unsatisfiable schema.
            case _:
                value.containers.append(branch)
    if syntax.has_python_constants:
        value.constants |= {
            spelling: text for spelling, text in PYTHON_CONSTANTS.items() if text in value.constants
        }
    brackets = value.opening_brackets
    for text in string_constants:
        if syntax.value_suffix in text or text.startswith(brackets):
            raise ValueError(f"the model's tool call format cannot express the string {text!r}")
        value.constants[text] = format_json(text)
    return value


def collect_tagged_values(
    schema: ToolSchema, syntax: TaggedSyntax
) -> dict[str | None, TaggedValue]:
    """Return the value of each named argument. The key None is for any other argument."""
    objects = [list_properties(expand_constant(item)) for item in schema.list_branches(schema.root)]
    values = {}
    for name in {None, *(name for properties, _ in objects for name in properties)}:
        subschemas = [
            additional if name is None else properties.get(name, additional)
            for properties, additional in objects
        ]
        values[name] = union = create_tagged_value(schema, {"anyOf": subschemas}, syntax)
        # The parser does not know which branch of the root schema the model follows.
        for subschema in subschemas if len(subschemas) > 1 else ():
            if _is_ambiguous(create_tagged_value(schema, subschema, syntax), union):
                schema.is_exact = False
    return values


def _is_ambiguous(value: TaggedValue, union: TaggedValue) -> bool:
    """Return whether `union` could assign another type to a text that `value` allows."""
    if any(
        union.convert_to_json(text) != expected or text.startswith(union.opening_brackets)
        for text, expected in value.constants.items()
    ):
        return True
    if value.numbers and any(
        _NUMBER_PREFIX.fullmatch(text) and text != converted
        for text, converted in union.constants.items()
    ):
        return True
    return bool(value.strings) and _list_non_strings(value) != _list_non_strings(union)


def _list_non_strings(value: TaggedValue) -> set[str]:
    constants = (text for text in value.constants.values() if not text.startswith('"'))
    return {*constants, *(branch["type"] for branch in value.numbers), *value.opening_brackets}
