"""The vocabulary that the stages of JSON schema compilation share.

`schema_loader` converts a client's schema to one dialect, and `schema_lowering` rewrites that with
the keywords that a grammar can express. `output_validator` checks the remaining keywords.
"""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
Subschema = Schema | bool

# Flexible whitespace would let a model loop. These separators are the most common in training data.
WHITESPACE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PATH_KEYWORD = "$comment"  # holds a loaded subschema's JSON pointer in the client's schema
REFERENCE_PREFIX = "#/$defs/"
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
SINGLE_SCHEMA_KEYWORDS = (
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
SCHEMA_LIST_KEYWORDS = ("prefixItems", "allOf", "anyOf", "oneOf")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = frozenset(JSON_TYPES.values())


class KeywordError(ValueError):
    """A schema is rejected because of one keyword. Simplifying the schema would not help."""

    def __init__(self, keyword: str, path: str, problem: str) -> None:
        super().__init__(f"'{keyword}' at {path} {problem}")


def get_type_name(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else JSON_TYPES[type(value)]


def get_types(node: Schema) -> frozenset[str]:
    """Return the types that the keyword `type` allows. "number" implies "integer"."""
    value = node.get("type", ALL_TYPES)
    names = frozenset([value] if isinstance(value, str) else value)
    return names | {"integer"} if "number" in names else names


def get_target(document: Schema, reference: str) -> Subschema:
    """Return the target of a `$ref` in a loaded or lowered `document`."""
    target: Subschema = document["$defs"][reference.removeprefix(REFERENCE_PREFIX)]
    return target


def list_subschemas(node: Schema) -> list[Subschema]:
    """Return the direct subschemas of a loaded or lowered `node`, except those in `$defs`."""
    children = []
    for keyword, value in node.items():
        if keyword in SINGLE_SCHEMA_KEYWORDS:
            children.append(value)
        elif keyword in SCHEMA_LIST_KEYWORDS:
            children += value
        elif keyword in SCHEMA_MAP_KEYWORDS:
            children += value.values()
    return children


def walk_subschemas(root: Subschema) -> Iterator[Schema]:
    pending = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending += list_subschemas(node)
