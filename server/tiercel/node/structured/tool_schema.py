"""Reduces a tool's lowered schema to simple branches, for arguments that are not JSON."""

import operator
from collections.abc import Callable
from typing import Any

from tiercel.node.structured import json_probe
from tiercel.node.structured.schemas import (
    NUMBER_KEYWORDS,
    Schema,
    get_target,
    get_type_name,
    get_types,
    walk_subschemas,
)

# For each JSON type, the keywords that constrain it.
_TYPE_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": NUMBER_KEYWORDS,
    "integer": NUMBER_KEYWORDS,
    "boolean": (),
    "null": (),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ),
}
_CONSTRAINT_KEYWORDS = {keyword for keywords in _TYPE_KEYWORDS.values() for keyword in keywords}
# Whether a constant, or the length of a string constant, satisfies a keyword's value.
_CONSTANT_CHECKS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(("minimum", "minLength"), operator.ge),
    **dict.fromkeys(("maximum", "maxLength"), operator.le),
    **{"exclusiveMinimum": operator.gt, "exclusiveMaximum": operator.lt},
    "format": lambda _value, _format: True,
}
_MAX_EXPANSION_STEPS = 200_000
_MAX_PRODUCT_SIZE = 1000  # of an intersection of unions
_STEPS_PER_PATTERN_MATCH = 100
_CONFLICT = "x-conflict"  # marks an intersection that allows more than its operands do


class ToolSchema:
    """A tool's lowered schema. Its methods raise ValueError for a schema that they cannot use.

    A branch is a schema without references or combinators. It has either `const` alone, or one
    `type` and keywords for that type. Every instance of a branch matches the lowered schema, unless
    `is_exact` is false. Whatever leaves a keyword unenforced clears that flag.
    """

    def __init__(self, root: Schema) -> None:
        self.root, self.is_exact = root, True
        self._step_count = 0

    def embed_references(self, subschema: Schema) -> Schema:
        """Return `subschema` as a document of its own, with the definitions that it can reach."""
        definitions: Schema = {}
        pending: list[Any] = [subschema]
        while pending:
            for node in walk_subschemas(pending.pop()):
                self._count_steps(1)
                if (name := node.get("$ref", "").rpartition("/")[2]) and name not in definitions:
                    definitions[name] = get_target(self.root, node["$ref"])
                    pending.append(definitions[name])
        return subschema | {"$defs": definitions} if definitions else subschema

    def list_branches(self, subschema: Any) -> list[Schema]:
        """Return the branches whose union replaces `subschema`; none if it is unsatisfiable."""
        branches = []
        for node in self._flatten(subschema):
            if "const" not in node:
                branches += _split_by_type(node)
            elif self._allows_constant(node, node["const"]):
                branches.append({"const": node["const"]})
        return branches

    def is_unconstrained(self, subschema: Any) -> bool:
        return {} in self._flatten(subschema)

    def _flatten(self, node: Any) -> list[Schema]:
        """Resolve the references and combinators at the top level of `node`."""
        self._count_steps(1)
        if isinstance(node, bool):
            return [{}] if node else []
        own = {keyword: value for keyword, value in node.items() if keyword in _CONSTRAINT_KEYWORDS}
        if "type" in node:
            own["type"] = get_types(node)
        factors = [self._flatten(part) for part in node.get("allOf", ())]
        if "anyOf" in node:
            factors.append([result for part in node["anyOf"] for result in self._flatten(part)])
        if "$ref" in node:
            factors.append(self._flatten(get_target(self.root, node["$ref"])))
        if "enum" in node:
            factors.append([{"const": value} for value in node["enum"]])
        if "const" in node:
            factors.append([{"const": node["const"]}])
        results = [own]
        for factor in factors:
            if len(results) > 1 and len(results) * len(factor) > _MAX_PRODUCT_SIZE:
                raise ValueError(f"a value has more than {_MAX_PRODUCT_SIZE} alternatives")
            self._count_steps(len(results) * len(factor))
            results = [_intersect(left, right) for left in results for right in factor]
            results = [result for result in results if result.get("type", True)]
        self.is_exact = self.is_exact and not any(_CONFLICT in result for result in results)
        return results

    def _allows_constant(self, node: Schema, value: Any) -> bool:
        if (type_name := get_type_name(value)) not in node.get("type", _TYPE_KEYWORDS):
            return False
        keywords = [keyword for keyword in _TYPE_KEYWORDS[type_name] if keyword in node]
        if "pattern" in keywords:
            keywords.remove("pattern")
            self._count_steps(_STEPS_PER_PATTERN_MATCH)
            if not json_probe.matches_pattern(node["pattern"], value):
                return False
        self.is_exact = self.is_exact and all(keyword in _CONSTANT_CHECKS for keyword in keywords)
        measure = len(value) if isinstance(value, str) else value
        checks = {key: _CONSTANT_CHECKS[key] for key in keywords if key in _CONSTANT_CHECKS}
        return all(check(measure, node[keyword]) for keyword, check in checks.items())

    def _count_steps(self, count: int) -> None:
        self._step_count += count
        if self._step_count > _MAX_EXPANSION_STEPS:
            raise ValueError(f"the schema expands to more than {_MAX_EXPANSION_STEPS} subschemas")


def list_properties(branch: Schema) -> tuple[dict[str, Any], Any]:
    """Return the schemas of an object's named properties, and the schema of any other property."""
    declared = branch.get("properties", {})
    if patterns := branch.get("patternProperties"):  # The keys are not matched against them.
        union = {"anyOf": [*patterns.values(), branch.get("additionalProperties", False)]}
        branch = branch | {"additionalProperties": union}
    additional = branch.get("additionalProperties", True)
    undeclared = {name: additional for name in branch.get("required", ()) if name not in declared}
    return declared | undeclared, branch.get("additionalProperties", not declared)


def expand_constant(branch: Schema) -> Schema:
    """Rewrite an array or object constant as a typed branch. Return any other branch unchanged."""
    match branch.get("const"):
        case list(items):
            prefix = [{"const": item} for item in items]
            return {"type": "array", "prefixItems": prefix, "items": False, "minItems": len(items)}
        case dict(members):
            return {
                "type": "object",
                "properties": {key: {"const": value} for key, value in members.items()},
                "required": list(members),
                "additionalProperties": False,
            }
    return branch


def _intersect(left: Schema, right: Schema) -> Schema:
    result = left | right
    for keyword in sorted(left.keys() & right.keys(), reverse=True):  # "const" can override "type".
        first, second = left[keyword], right[keyword]
        if keyword == "type":
            result[keyword] = first & second
        elif keyword == "const":
            if first != second or isinstance(first, bool) != isinstance(second, bool):
                result["type"] = set()
        elif keyword == "required":
            result[keyword] = list(dict.fromkeys(first + second))
        elif keyword in ("items", "additionalProperties"):
            result[keyword] = {"allOf": [first, second]}
        elif keyword.startswith(("min", "exclusiveMin")):
            result[keyword] = max(first, second)
        elif keyword.startswith(("max", "exclusiveMax")):
            result[keyword] = min(first, second)
        elif keyword != "properties" and first != second:
            result[_CONFLICT] = True
    for one, other in ((left, right), (right, left)):
        if "patternProperties" in one and "additionalProperties" in other:
            result[_CONFLICT] = True
        if "prefixItems" in one and "items" in other and "prefixItems" not in other:
            result["prefixItems"] = [{"allOf": [x, other["items"]]} for x in one["prefixItems"]]
    if "properties" in result and all(
        "properties" in side or "additionalProperties" in side for side in (left, right)
    ):
        result["properties"] = {
            name: {"allOf": [_get_property_schema(side, name) for side in (left, right)]}
            for name in left.get("properties", {}) | right.get("properties", {})
        }
    return result


def _get_property_schema(node: Schema, name: str) -> Any:
    return node.get("properties", {}).get(name, node.get("additionalProperties", True))


def _split_by_type(node: Schema) -> list[Schema]:
    types = node.get("type")
    if types is None:  # The keywords imply the intended types.
        implied = {name for name, keywords in _TYPE_KEYWORDS.items() if node.keys() & keywords}
        types = implied or set(_TYPE_KEYWORDS)
    branches: list[Schema] = []
    for name, keywords in _TYPE_KEYWORDS.items():
        if name not in types or (name == "integer" and "number" in types):
            continue
        if name == "boolean":
            branches += [{"const": True}, {"const": False}]
        elif name == "null":
            branches.append({"const": None})
        else:
            branches.append({"type": name} | {key: node[key] for key in keywords if key in node})
    return branches
