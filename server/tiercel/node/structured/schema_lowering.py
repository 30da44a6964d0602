"""Rewrites a loaded schema with only the keywords that llguidance compiles.

A keyword is rewritten exactly where that is possible. Otherwise it is dropped, so that the grammar
allows more than the schema does, and the result is marked as inexact.
"""

import enum
import json
from dataclasses import dataclass, replace
from typing import Any

from tiercel.node.structured import json_probe
from tiercel.node.structured.compile_check import MAX_UNCHECKED_CHARACTERS
from tiercel.node.structured.schema_algebra import SchemaAlgebra, Summary, count_alternatives
from tiercel.node.structured.schema_loader import UNRESOLVED_KEYWORD
from tiercel.node.structured.schemas import (
    ALL_TYPES,
    NUMBER_KEYWORDS,
    PATH_KEYWORD,
    REFERENCE_PREFIX,
    KeywordError,
    Schema,
    Subschema,
    get_target,
)
from tiercel.node.structured.string_constraints import (
    FORMAT_PATTERNS,
    has_unbalanced_brackets,
    replace_lookahead,
)

MAX_OPTIONAL_PROPERTIES = 2000  # of one object. llguidance's time is quadratic in their number.
# Each character of a bounded string adds about 5.5 lexer states, of which 250,000 are allowed.
_MAX_COUNTED_CHARACTERS = 30_000
_MAX_ALTERNATIVES = 64  # into which the conditions on one value may be expanded
_MAX_PROBES = 1000
_MAX_COPIED_CHARACTERS = 2**20  # of subschemas that are repeated for several keys
_COPIED_KEYWORDS = ("type", "const", "enum", "required", "minItems", "maxItems")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_DROPPED_KEYWORDS = ("contains", "unevaluatedItems", UNRESOLVED_KEYWORD)
_APPLICATOR_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "dependentSchemas")
# The keywords through which a schema can describe or require the members of a value.
_MEMBER_KEYWORDS = (
    *("properties", "patternProperties", "additionalProperties", "propertyNames", "required"),
    *("minProperties", "enum", "const", "items", "prefixItems", "contains"),
)
# llguidance's own patterns for these allow February 29 in any year, and a leap second at any time.
_CALENDAR_FORMATS = ("date", "time", "date-time")


class Fidelity(enum.IntEnum):
    """How much of a schema its grammar enforces. A lower level is tried if a grammar fails."""

    ANY_OBJECT = enum.auto()
    ARGUMENT_TYPES = enum.auto()  # the names and types of the root's properties
    NO_INTERSECTIONS = enum.auto()  # of several schemas for one value, only one
    FULL = enum.auto()


@dataclass
class LoweredSchema:
    schema: Schema
    is_exact: bool  # every value that matches `schema` also matches the loaded schema


def lower_schema(document: Schema, fidelity: Fidelity, *, is_strict: bool) -> LoweredSchema:
    """Lower a loaded `document`.

    Raise KeywordError for a malformed pattern or, if `is_strict`, for exceeding a limit.
    """
    if fidelity > Fidelity.ARGUMENT_TYPES:
        return _Lowering(document, fidelity, is_strict).lower_document()
    schema: Schema = {"type": "object", "additionalProperties": True}
    algebra = SchemaAlgebra(document)
    root = algebra.summarize_schema(document)
    if fidelity is Fidelity.ARGUMENT_TYPES and len(root.properties) <= MAX_OPTIONAL_PROPERTIES:
        types = {
            name: algebra.summarize_schema(node).types for name, node in root.properties.items()
        }
        schema["properties"] = {
            name: {} if names == ALL_TYPES else {"type": sorted(names)}
            for name, names in types.items()
        }
        schema["required"] = sorted(root.required)
    return LoweredSchema(schema, is_exact=False)


def describes_members(node: Schema) -> bool:
    keywords = (*_MEMBER_KEYWORDS, *_APPLICATOR_KEYWORDS, UNRESOLVED_KEYWORD)
    return any(node.get(keyword) for keyword in (*keywords, "unevaluatedProperties"))


class _Lowering:
    """A subschema is *shared* if another one describes the members of the same value.

    A model that may add properties tends to generate many, so an object is closed to those that it
    declares. That is safe only if its schema is not shared.
    """

    def __init__(self, document: Schema, fidelity: Fidelity, is_strict: bool) -> None:
        self._document, self._is_strict = document, is_strict
        self._intersects = fidelity is Fidelity.FULL
        self._algebra = SchemaAlgebra(document)
        self._is_exact = True
        self._copied_characters = 0
        self._probes: set[str] = set()
        self._names: dict[tuple[str, bool], str] = {}  # by reference, and whether it is shared
        self._pending: list[tuple[str, bool]] = []

    def lower_document(self) -> LoweredSchema:
        schema, definitions = self._lower_node(self._document, is_shared=False), {}
        while self._pending:
            reference, is_shared = key = self._pending.pop()
            target = get_target(self._document, reference)
            definitions[self._names[key]] = self._lower(target, is_shared)
        return LoweredSchema(
            schema | ({"$defs": definitions} if definitions else {}), self._is_exact
        )

    def _lower(self, node: Subschema, is_shared: bool) -> Subschema:
        return node if isinstance(node, bool) else self._lower_node(node, is_shared)

    def _lower_node(self, node: Schema, is_shared: bool) -> Schema:
        if not self._intersects:
            node = self._drop_intersections(node)
        is_shared = is_shared or _count_descriptions(node) > 1
        result = {keyword: node[keyword] for keyword in _COPIED_KEYWORDS if keyword in node}
        result |= self._lower_string(node) | self._lower_number(node)
        result |= self._lower_array(node, is_shared) | self._lower_object(node, is_shared)
        if not node.keys().isdisjoint(_DROPPED_KEYWORDS):
            self._is_exact = False
        # Properties are generated in the order of the keywords that declare them.
        leading: list[Subschema] = []
        trailing: list[Subschema] = []
        parts = leading
        for keyword in node:
            if keyword == "properties":
                parts = trailing
            elif keyword in ("$ref", "allOf", "anyOf", "oneOf"):
                parts += self._lower_applicator(node, keyword, is_shared)
        trailing += self._limit_alternatives(self._list_conditions(node), node)
        if not leading and not trailing:
            return result
        all_parts = [*leading, *([result] if result else []), *trailing]
        first = all_parts[0]
        return first if len(all_parts) == 1 and isinstance(first, dict) else {"allOf": all_parts}

    def _drop_intersections(self, node: Schema) -> Schema:
        applicators = [keyword for keyword in node if keyword in _APPLICATOR_KEYWORDS]
        if not applicators:
            return node
        self._is_exact = False
        if node.get("properties") or applicators[0] not in ("$ref", "allOf", "anyOf", "oneOf"):
            own = {keyword: node[keyword] for keyword in node if keyword not in applicators}
            return {"additionalProperties": True} | own
        keyword, value = applicators[0], node[applicators[0]]
        if keyword == "allOf" and len(value) > 1:
            summary = self._algebra.summarize_schema(node)
            if not summary.properties:
                return {"type": sorted(summary.types)}
            return {
                "type": sorted(summary.types),
                "properties": summary.properties,
                "required": sorted(summary.required),
                "additionalProperties": True,
            }
        return {"anyOf" if keyword == "oneOf" else keyword: value}

    def _lower_applicator(self, node: Schema, keyword: str, is_shared: bool) -> list[Subschema]:
        value = node[keyword]
        if keyword == "$ref":
            if (key := (value, is_shared)) not in self._names:
                self._names[key] = str(len(self._names))
                self._pending.append(key)
            return [{"$ref": REFERENCE_PREFIX + self._names[key]}]
        parts = [self._lower(part, is_shared) for part in value]
        if keyword == "oneOf":
            parts = self._separate_branches(node, parts, is_shared)
        return parts if keyword == "allOf" else [{"anyOf": parts}]

    def _separate_branches(
        self, node: Schema, lowered_branches: list[Subschema], is_shared: bool
    ) -> list[Subschema]:
        """Restrict each branch of a `oneOf` to the values that match no other branch."""
        algebra, branches = self._algebra, node["oneOf"]
        if len(branches) > _MAX_ALTERNATIVES:
            self._is_exact = False
            return lowered_branches
        parent = algebra.summarize_schema(node)
        parent = Summary(parent.types, required=parent.required)
        summaries = [parent.intersect(algebra.summarize_schema(branch)) for branch in branches]
        results = []
        for index, (branch, summary) in enumerate(zip(lowered_branches, summaries, strict=True)):
            if not is_shared and self._is_closed(branches[index]):
                summary = replace(summary, allowed_keys=frozenset(summary.properties))
            negations = [
                # Excluding a branch that requires no further key could leave no sensible value.
                algebra.negate_schema(branches[other_index], omits_fractions=True)
                if other.required - summary.required
                else None
                for other_index, other in enumerate(summaries)
                if other_index != index and not algebra.are_disjoint(summary, other)
            ]
            exclusions = self._limit_alternatives(negations, node, len(branches))
            results.append({"allOf": [branch, *exclusions]} if exclusions else branch)
        return results

    def _is_closed(self, node: Subschema) -> bool:
        """Return whether lowering closes the object that an unshared `node` describes."""
        if isinstance(node, dict) and node.keys() == {"$ref", PATH_KEYWORD}:
            node = get_target(self._document, node["$ref"])
        return (
            isinstance(node, dict)
            and _can_close(node)
            and _count_descriptions(node) == 1
            and len(node["properties"]) <= MAX_OPTIONAL_PROPERTIES
        )

    def _list_conditions(self, node: Schema) -> list[Subschema | None]:
        """Express `not`, `if` and dependencies as unions. None stands for one that cannot be."""
        negate_schema = self._algebra.negate_schema
        conditions = [negate_schema(node["not"])] if "not" in node else []
        if "if" in node:
            negation = negate_schema(node["if"])
            cases = [[node["if"], node.get("then", True)], [negation, node.get("else", True)]]
            union = {"anyOf": [{"allOf": parts} for parts in cases]}
            conditions.append(None if negation is None else union)
        for name, dependent in node.get("dependentSchemas", {}).items():
            if_present = {"allOf": [{"type": "object", "required": [name]}, dependent]}
            conditions.append({"anyOf": [{"properties": {name: False}}, if_present]})
        return conditions

    def _limit_alternatives(
        self, conditions: list[Subschema | None], node: Schema, branch_count: int = 1
    ) -> list[Subschema]:
        """Lower as many of the `conditions` on `node` as the parser can follow at once."""
        property_count = len(node.get("properties", ())) or 1
        budget = min(_MAX_ALTERNATIVES, MAX_OPTIONAL_PROPERTIES // property_count // branch_count)
        lowered = []
        for condition in conditions:
            if condition is None or (count := count_alternatives(condition) or 1) > budget:
                self._is_exact = False
            else:
                budget //= count
                lowered.append(self._lower(condition, is_shared=True))
        return lowered

    def _is_supported(self, schema: Schema) -> bool:
        if len(self._probes) < _MAX_PROBES:
            self._probes.add(json.dumps(schema))
        return json.dumps(schema) in self._probes and json_probe.is_supported(schema)

    def _select_supported(self, type_name: str, keywords: Schema, drop_order: list[str]) -> Schema:
        """Drop `keywords` in `drop_order` until llguidance supports the remaining ones."""
        for keyword in drop_order:
            if keyword in keywords:
                if self._is_supported({"type": type_name} | keywords):
                    break
                del keywords[keyword]
                self._is_exact = False
        return keywords

    def _lower_string(self, node: Schema) -> Schema:
        result = {keyword: node[keyword] for keyword in _STRING_KEYWORDS if keyword in node}
        for keyword in ("minLength", "maxLength"):
            if result.get(keyword, 0) > _MAX_COUNTED_CHARACTERS:
                del result[keyword]
                self._is_exact = False
        if "pattern" in result:
            pattern = {"pattern": replace_lookahead(result.pop("pattern"))}
            pattern = self._select_supported("string", pattern, ["pattern"])
            result |= pattern
            is_short = len(node["pattern"]) <= MAX_UNCHECKED_CHARACTERS
            if not pattern and is_short and has_unbalanced_brackets(node["pattern"]):
                problem = "is not a valid regex: its brackets are unbalanced"
                raise KeywordError("pattern", node[PATH_KEYWORD], problem)
        if result.get("format") in _CALENDAR_FORMATS and "pattern" not in result:
            result["pattern"] = f"^({FORMAT_PATTERNS[result.pop('format')]})$"
        if len(result) < 2 or not result.keys() & {"pattern", "format"}:
            return result
        return self._select_supported("string", result, ["minLength", "maxLength", "format"])

    def _lower_number(self, node: Schema) -> Schema:
        result = {keyword: node[keyword] for keyword in NUMBER_KEYWORDS if keyword in node}
        numbers = [*result.values(), node.get("const"), *node.get("enum", ())]
        # llguidance rounds to a double, and clamps to the range of an int64.
        if any(type(item) is int and abs(item) > 2**53 and item != 2**63 - 1 for item in numbers):
            self._is_exact = False
        return self._select_supported("number", result, list(reversed(NUMBER_KEYWORDS)))

    def _lower_array(self, node: Schema, is_shared: bool) -> Schema:
        result: Schema = {}
        if "prefixItems" in node:
            result["prefixItems"] = [self._lower(item, is_shared) for item in node["prefixItems"]]
        if "items" in node:
            result["items"] = self._lower(node["items"], is_shared or "contains" in node)
        if "uniqueItems" in node and node.get("maxItems", 2) > 1:
            self._is_exact = False
        return result

    def _lower_object(self, node: Schema, is_shared: bool) -> Schema:
        node = self._inline_property_names(self._inline_unevaluated_properties(node))
        result: Schema = {
            keyword: {key: self._lower(item, is_shared) for key, item in node[keyword].items()}
            for keyword in ("properties", "patternProperties")
            if node.get(keyword)
        }
        if "additionalProperties" in node:
            result["additionalProperties"] = self._lower(node["additionalProperties"], is_shared)
        elif not is_shared and _can_close(node):
            result["additionalProperties"] = False
        self._merge_unsupported_patterns(result)

        required = set(node.get("required", ()))
        optional = [name for name in result.get("properties", ()) if name not in required]
        if len(optional) > MAX_OPTIONAL_PROPERTIES:
            if self._is_strict:
                limit = f"the limit is {MAX_OPTIONAL_PROPERTIES}"
                problem = f"has {len(optional)} optional properties; {limit}"
                raise KeywordError("properties", node.get(PATH_KEYWORD, "#"), problem)
            self._is_exact = False
            kept = {name: item for name, item in result["properties"].items() if name in required}
            return {"properties": kept, "additionalProperties": True}
        return result | self._lower_property_counts(node, result, len(optional), is_shared)

    def _inline_unevaluated_properties(self, node: Schema) -> Schema:
        if "unevaluatedProperties" not in node or "additionalProperties" in node:
            return node
        if node.keys().isdisjoint(_APPLICATOR_KEYWORDS):
            return node | {"additionalProperties": node["unevaluatedProperties"]}
        self._is_exact = False
        return node

    def _inline_property_names(self, node: Schema) -> Schema:
        """Express `propertyNames` through `properties` or `patternProperties`."""
        names = node.get("propertyNames", True)
        if isinstance(names, dict) and names.keys() == {"$ref", PATH_KEYWORD}:
            names = get_target(self._document, names["$ref"])
        if isinstance(names, bool):
            names = {} if names else {"enum": []}
        if names.get("type", "string") == "string":
            names = {key: item for key, item in names.items() if key not in ("type", PATH_KEYWORD)}
        if not names:
            return node
        declared, other = node.get("properties", {}), node.get("additionalProperties", True)
        closed = node | {"additionalProperties": False}
        if "patternProperties" not in node:
            if names.keys() in ({"enum"}, {"const"}):
                keys = [key for key in names.get("enum", [names.get("const")]) if type(key) is str]
                self._copied_characters += len(keys) * len(json.dumps(other))
                if self._copied_characters <= _MAX_COPIED_CHARACTERS:
                    return closed | {"properties": {key: declared.get(key, other) for key in keys}}
            elif (pattern := _get_key_pattern(names)) and not declared:
                return closed | {"patternProperties": {pattern: other}}
        self._is_exact = False
        return node

    def _merge_unsupported_patterns(self, result: Schema) -> None:
        """Replace `patternProperties` in `result` unless llguidance can prove them disjoint."""
        if not (patterns := result.get("patternProperties")):
            return
        probe = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
        if not self._intersects or not self._is_supported(probe):
            values = [*result.pop("patternProperties").values()]
            values.append(result.get("additionalProperties", True))
            result["additionalProperties"] = {"anyOf": values}
            self._is_exact = False

    def _lower_property_counts(
        self, node: Schema, result: Schema, optional_count: int, is_shared: bool
    ) -> Schema:
        """Return the bounds on the number of properties, if llguidance supports them."""
        required_count = len(node.get("required", ()))
        is_closed = (
            result.get("additionalProperties") is False and "patternProperties" not in result
        )
        excess = {}  # by keyword: the bound on the number of properties that are not required
        if node.get("minProperties", 0) > required_count:
            excess["minProperties"] = node["minProperties"] - required_count
        if "maxProperties" in node:
            excess["maxProperties"] = node["maxProperties"] - required_count
            if is_closed and excess["maxProperties"] >= optional_count:
                del excess["maxProperties"]
        is_supported = not is_shared and (
            not optional_count
            or (is_closed and set(excess.values()) == {1} and optional_count <= _MAX_ALTERNATIVES)
        )
        # A key that is not declared can be repeated, and then counts once.
        if excess and (not is_supported or excess.get("minProperties", 0) > 1):
            self._is_exact = False
        return {keyword: node[keyword] for keyword in excess if is_supported}


def _get_key_pattern(names: Schema) -> str | None:
    """Return a pattern that is equivalent to the value `names` of `propertyNames`, if any."""
    if names.keys() == {"pattern"}:
        return str(names["pattern"])
    if names.keys() == {"format"}:
        return f"^({FORMAT_PATTERNS[names['format']]})$"
    if names.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return None


def _can_close(node: Schema) -> bool:
    properties = node.get("properties", {})
    return (
        bool(properties)
        and node.keys().isdisjoint(("additionalProperties", "patternProperties", "enum", "const"))
        and node.keys().isdisjoint(("unevaluatedProperties", "propertyNames"))
        and all(name in properties for name in node.get("required", ()))
        and node.get("minProperties", 0) <= len(properties)
    )


def _count_descriptions(node: Schema) -> int:
    """Count the parts of `node` that could describe or require the members of its value."""
    declared = node.get("properties", {})
    groups: list[Any] = [[part] for part in node.get("allOf", ())]
    groups += [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
    groups += [[node[keyword]] for keyword in ("not", "if", "then", "else") if keyword in node]
    groups += [[part] for part in node.get("dependentSchemas", {}).values()]
    count = sum(not all(_only_selects_keys(part, declared) for part in group) for group in groups)
    return count + ("$ref" in node) + (not node.keys().isdisjoint(_MEMBER_KEYWORDS))


def _only_selects_keys(node: Subschema, declared: Schema) -> bool:
    """Return whether `node` at most requires or forbids some of the `declared` properties."""
    return isinstance(node, bool) or (
        node.keys() <= {"type", "required", PATH_KEYWORD}
        and all(name in declared for name in node.get("required", ()))
    )
