"""Negation and disjointness of loaded subschemas. Both give up rather than guess."""

import json
from dataclasses import dataclass, field
from math import prod
from typing import Any

from tiercel.node.structured.schemas import (
    ALL_TYPES,
    PATH_KEYWORD,
    Schema,
    Subschema,
    get_target,
    get_type_name,
    get_types,
)

_MAX_DEPTH = 8  # also ends the recursion through circular references
_MAX_STEPS = 300_000
_MAX_EXCLUDED_CHARACTERS = 500
# For each bound: the type that it applies to, the opposite bound, and the offset of its value.
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


class _InexactError(Exception):
    """The result cannot be written with the keywords of a grammar, or is too costly to find."""


@dataclass
class Summary:
    """Conditions that every instance of a schema meets."""

    types: frozenset[str] = ALL_TYPES
    constants: frozenset[str] | None = None  # as JSON, if there are finitely many scalars
    required: frozenset[str] = frozenset()
    properties: dict[str, Subschema] = field(default_factory=dict)
    allowed_keys: frozenset[str] | None = None

    def intersect(self, other: "Summary") -> "Summary":
        return Summary(
            self.types & other.types,
            _intersect_sets(self.constants, other.constants),
            self.required | other.required,
            self.properties | other.properties,
            _intersect_sets(self.allowed_keys, other.allowed_keys),
        )


class SchemaAlgebra:
    """Analyzes the subschemas of one loaded document, within one budget of steps."""

    def __init__(self, document: Schema) -> None:
        self._document = document
        self._step_count, self._omits_fractions = 0, False
        self._summaries: dict[int, tuple[Schema, Summary]] = {}  # The node keeps its id() in use.

    def summarize_schema(self, node: Subschema, depth: int = 0) -> Summary:
        if isinstance(node, bool) or depth > _MAX_DEPTH:
            return Summary(frozenset() if node is False else ALL_TYPES)
        if id(node) not in self._summaries:
            summary = _summarize_own_keywords(node)
            parts = [get_target(self._document, node["$ref"])] if "$ref" in node else []
            for part in [*parts, *node.get("allOf", ())]:
                other = self.summarize_schema(part, depth + 1)
                if self._spend_steps(1 + len(summary.properties) + len(other.properties)):
                    summary = summary.intersect(other)
            self._summaries[id(node)] = node, summary
        return self._summaries[id(node)][1]

    def are_disjoint(self, left: Summary, right: Summary, depth: int = 0) -> bool:
        """Return True only if no value meets both summaries."""
        types = left.types & right.types
        if not types or _intersect_sets(left.constants, right.constants) == frozenset():
            return True
        required = left.required | right.required
        if types != {"object"} or depth > _MAX_DEPTH or not self._spend_steps(1 + len(required)):
            return False
        allowed_keys = _intersect_sets(left.allowed_keys, right.allowed_keys)
        if allowed_keys is not None and not required <= allowed_keys:
            return True
        return any(
            self.are_disjoint(
                self.summarize_schema(left.properties.get(name, True)),
                self.summarize_schema(right.properties.get(name, True)),
                depth + 1,
            )
            for name in sorted(required)
        )

    def negate_schema(self, node: Subschema, *, omits_fractions: bool = False) -> Subschema | None:
        """Return a loaded schema for exactly the values that `node` rejects, or None.

        No grammar keyword selects the numbers that are not integers. With `omits_fractions`, the
        negation of the type "integer" has no numbers, instead of being None.
        """
        self._omits_fractions = omits_fractions
        try:
            return self._negate(node, 0)
        except _InexactError:
            return None

    def _spend_steps(self, count: int) -> bool:
        self._step_count += count
        return self._step_count <= _MAX_STEPS

    def _negate(self, node: Subschema, depth: int) -> Subschema:
        if isinstance(node, bool):
            return not node
        if depth > _MAX_DEPTH or not self._spend_steps(len(node)):
            raise _InexactError
        violations = [
            violation
            for keyword in node
            for violation in self._list_violations(node, keyword, depth + 1)
        ]
        return violations[0] if len(violations) == 1 else bool(violations) and {"anyOf": violations}

    def _list_violations(self, node: Schema, keyword: str, depth: int) -> list[Subschema]:
        """Return schemas whose union has exactly the values that violate `keyword`."""
        if keyword == PATH_KEYWORD:
            return []
        value = node[keyword]
        # The result repeats the names and constants, so their length counts.
        items = value if isinstance(value, list | dict) else [value]
        if not self._spend_steps(sum(len(item) if type(item) is str else 1 for item in items)):
            raise _InexactError
        match keyword:
            case "type":
                if "number" not in (types := get_types(node)) and "integer" in types:
                    if not self._omits_fractions:
                        raise _InexactError
                    types |= {"number"}
                return [{"type": sorted(ALL_TYPES - types)}]
            case "const" | "enum":
                return _exclude_constants(value if keyword == "enum" else [value])
            case "required":
                return [{"type": "object", "properties": {name: False}} for name in value]
            case "properties":
                negations = {name: self._negate(item, depth) for name, item in value.items()}
                return [
                    {"type": "object", "properties": {name: negation}, "required": [name]}
                    for name, negation in negations.items()
                    if negation is not False
                ]
            case "not":
                self._negate(value, depth)  # This bounds the size of the copy.
                return [value]
            case "$ref":
                return [self._negate(get_target(self._document, value), depth)]
            case "allOf":
                return [self._negate(part, depth) for part in value]
            case "anyOf":
                return [{"allOf": [self._negate(part, depth) for part in value]}]
        if keyword in _OPPOSITE_BOUNDS:
            type_name, opposite, offset = _OPPOSITE_BOUNDS[keyword]
            return [] if offset < 0 == value else [{"type": type_name, opposite: value + offset}]
        if keyword == "additionalProperties" and value is True:
            return []
        raise _InexactError


def count_alternatives(node: Subschema) -> int:
    """Estimate the number of alternatives that `node` has once its unions are distributed."""
    if isinstance(node, bool):
        return 1
    union_size = sum(map(count_alternatives, node.get("anyOf", [True])))
    return union_size * prod(map(count_alternatives, node.get("allOf", ())))


def _summarize_own_keywords(node: Schema) -> Summary:
    summary = Summary(
        get_types(node), None, frozenset(node.get("required", ())), node.get("properties", {})
    )
    if node.get("additionalProperties") is False and "patternProperties" not in node:
        summary.allowed_keys = frozenset(summary.properties)
    if (values := [node["const"]] if "const" in node else node.get("enum")) is not None:
        types = frozenset(map(get_type_name, values))
        summary.types &= types
        if not types & {"array", "object"}:
            scalars = (int(item) if get_type_name(item) == "integer" else item for item in values)
            summary.constants = frozenset(map(json.dumps, scalars))
    return summary


def _intersect_sets(
    left: frozenset[str] | None, right: frozenset[str] | None
) -> frozenset[str] | None:
    """None stands for the set of all strings."""
    return right if left is None else left if right is None else left & right


def _exclude_constants(values: list[Any]) -> list[Subschema]:
    """Return schemas whose union has every value but `values`."""
    types = {get_type_name(value) for value in values}
    strings = {value for value in values if isinstance(value, str)}
    if types & {"array", "object"} or sum(map(len, strings)) > _MAX_EXCLUDED_CHARACTERS:
        raise _InexactError
    alternatives: list[Subschema] = []
    if strings:
        alternatives.append({"type": "string", "pattern": _format_exclusion_pattern(strings)})
    if "boolean" in types:
        alternatives += [
            {"const": flag} for flag in (False, True) if not any(flag is item for item in values)
        ]
    if numbers := sorted(value for value in values if type(value) in (int, float)):
        types |= {"integer", "number"}
        lower_bounds = [{}, *({"exclusiveMinimum": number} for number in numbers)]
        upper_bounds = [*({"exclusiveMaximum": number} for number in numbers), {}]
        alternatives += [
            {"type": "number", **lower, **upper}
            for lower, upper in zip(lower_bounds, upper_bounds, strict=True)
        ]
    return [*alternatives, {"type": sorted(ALL_TYPES - types)}]


def _format_exclusion_pattern(strings: set[str]) -> str:
    """Return a pattern for any other string: it leaves their prefix tree, or ends inside it."""

    def escape_text(text: str) -> str:
        return "".join(item if item.isalnum() else f"\\U{ord(item):08x}" for item in text)

    successors: dict[str, str] = {}
    for text in sorted(strings):
        for length in range(len(text) + 1):
            prefix = text[:length]
            successors[prefix] = successors.get(prefix, "") + text[length : length + 1]
    alternatives = [
        escape_text(prefix)
        + (f"([^{escape_text(characters)}]" if characters else r"([\s\S]")
        + (r"[\s\S]*)" if prefix in strings else r"[\s\S]*)?")
        for prefix, characters in successors.items()
    ]
    return f"^({'|'.join(alternatives)})$"
