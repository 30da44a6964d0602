"""Converts a JSON schema of any draft to an equivalent one in a small dialect of draft 2020-12.

A loaded schema has no annotations. Each `$ref` names an entry of the root's `$defs`, and each
subschema records its path in the client's schema, for error messages.
"""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tiercel.errors import quote_text
from tiercel.node.structured.schemas import (
    ALL_TYPES,
    NUMBER_KEYWORDS,
    PATH_KEYWORD,
    REFERENCE_PREFIX,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SINGLE_SCHEMA_KEYWORDS,
    KeywordError,
    Schema,
    Subschema,
    get_target,
    get_type_name,
    get_types,
)
from tiercel.node.structured.string_constraints import FORMAT_PATTERNS

if TYPE_CHECKING:
    from referencing._core import Resolver

# Marks a subschema with a reference that could not be followed, so that it is never negated.
UNRESOLVED_KEYWORD = "x-unresolved"
_COUNT_KEYWORDS = (
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains"),
)
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*NUMBER_KEYWORDS, *_COUNT_KEYWORDS), (int, float)),
    **dict.fromkeys((*SINGLE_SCHEMA_KEYWORDS, "additionalItems"), (dict, bool)),
    **dict.fromkeys((*SCHEMA_LIST_KEYWORDS, "enum", "required"), (list,)),
    **dict.fromkeys((*SCHEMA_MAP_KEYWORDS, "dependencies", "dependentRequired"), (dict,)),
    **dict.fromkeys(("pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"), (str,)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),
    **{"items": (dict, bool, list), "type": (str, list), "uniqueItems": (bool,)},
    "const": (dict, list, str, int, float, bool, type(None)),
}
# For each keyword that applies to one type only, that type. "integer" stands for both numbers.
_KEYWORD_TYPES = {
    **dict.fromkeys(NUMBER_KEYWORDS, "integer"),
    **dict.fromkeys(("minLength", "maxLength", "pattern", "format"), "string"),
    **dict.fromkeys(("items", "prefixItems", "minItems", "maxItems", "uniqueItems"), "array"),
    **dict.fromkeys(("properties", "required", "additionalProperties"), "object"),
}
_MALFORMED_SCHEMA_ERRORS = (AttributeError, TypeError, ValueError)  # `referencing` checks nothing.
_NON_POINTER_REFERENCE = re.compile(r'"\$ref": ?"(?!#/|#")')
_MAX_SUBSCHEMAS = 100_000
_MAX_PATH_LENGTH = 200


def load_schema(source: str, *, is_strict: bool) -> Schema:
    """Return the loaded schema. Raise KeywordError if a keyword's value is invalid.

    Nothing is fetched. A reference without a target is an error only if `is_strict`.
    """
    return _SchemaLoader(source, is_strict).load_document()


class _SchemaLoader:
    def __init__(self, source: str, is_strict: bool) -> None:
        from referencing import jsonschema

        self._root, self._is_strict = json.loads(source), is_strict
        self._refers_by_id = bool(_NON_POINTER_REFERENCE.search(source))
        # Draft 2019-09 is the default because it allows both forms of `items`.
        self._draft = jsonschema.specification_with(
            str(self._root.get("$schema")), jsonschema.DRAFT201909
        )
        old_drafts = (jsonschema.DRAFT4, jsonschema.DRAFT6, jsonschema.DRAFT7)
        self._ignores_reference_siblings = self._draft in old_drafts
        self._names_by_id: dict[int, str] = {}
        self._targets: list[tuple[Any, str, Resolver[Any]]] = []  # indexed by name
        self._subschema_count = 0

    def load_document(self) -> Schema:
        from referencing import Registry

        base_uri = self._get_id(self._root) or ""
        registry = Registry().with_resource(base_uri, self._draft.create_resource(self._root))
        if self._refers_by_id:
            # Otherwise each lookup by id would scan the whole schema again.
            with suppress(*_MALFORMED_SCHEMA_ERRORS):
                registry = registry.crawl()
        document = self._load_object(self._root, "#", registry.resolver(base_uri.rstrip("#")))
        # Loading a target can append others. A loop keeps a long chain of references off the stack.
        definitions: dict[str, Subschema] = {}
        document["$defs"] = definitions
        while len(definitions) < len(self._targets):
            definitions[str(len(definitions))] = self._load(*self._targets[len(definitions)])
        if self._is_strict:
            _reject_reference_cycles(document)
        return document

    def _get_id(self, node: Schema) -> str | None:
        has_valid_id = all(isinstance(node.get(keyword, ""), str) for keyword in ("id", "$id"))
        return self._draft.id_of(node) if has_valid_id else None

    def _load(self, node: Any, path: str, resolver: "Resolver[Any]") -> Subschema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            parent_path, _, key = path.rpartition("/")
            raise KeywordError(key, parent_path, f"must be a schema, not {_quote_value(node)}")
        return self._load_object(node, path, resolver)

    def _load_child(self, node: Any, path: str, resolver: "Resolver[Any]") -> Subschema:
        if isinstance(node, dict) and self._get_id(node):
            resolver = resolver.in_subresource(self._draft.create_resource(node))
        return self._load(node, path, resolver)

    def _load_object(self, node: Schema, path: str, resolver: "Resolver[Any]") -> Schema:
        self._subschema_count += 1
        if self._subschema_count > _MAX_SUBSCHEMAS:
            raise ValueError(f"the schema has more than {_MAX_SUBSCHEMAS} subschemas")
        if len(path) > _MAX_PATH_LENGTH:
            path = "..." + path[-_MAX_PATH_LENGTH:]
        if self._ignores_reference_siblings and "$ref" in node:
            node = {"$ref": node["$ref"]}
        result = _upgrade_keywords(_select_keywords(node, path))
        for keyword, value in list(result.items()):
            prefix = f"{path}/{_get_original_keyword(keyword, node)}"
            if keyword in SINGLE_SCHEMA_KEYWORDS:
                result[keyword] = self._load_child(value, prefix, resolver)
            elif keyword in SCHEMA_LIST_KEYWORDS:
                result[keyword] = [
                    self._load_child(item, f"{prefix}/{index}", resolver)
                    for index, item in enumerate(value)
                ]
            elif keyword in SCHEMA_MAP_KEYWORDS:
                result[keyword] = {
                    key: self._load_child(item, f"{prefix}/{_escape_key(key)}", resolver)
                    for key, item in value.items()
                }
            elif keyword == "$ref" and (name := self._resolve_reference(value, resolver)):
                result[keyword] = REFERENCE_PREFIX + name
            elif keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
                if self._is_strict:
                    problem = f"is {quote_text(value)}, which has no target within the schema"
                    raise KeywordError(
                        keyword, path, problem if keyword == "$ref" else "is not supported"
                    )
                result[UNRESOLVED_KEYWORD] = result.pop(keyword)
        return result | {PATH_KEYWORD: path}

    def _resolve_reference(self, reference: str, resolver: "Resolver[Any]") -> str | None:
        """Return the name of the target in `$defs`, or None if the schema does not contain it."""
        from referencing.exceptions import Unresolvable

        try:
            target = resolver.lookup(reference)
        except (Unresolvable, *_MALFORMED_SCHEMA_ERRORS):
            return None
        if id(target.contents) not in self._names_by_id:
            self._names_by_id[id(target.contents)] = str(len(self._targets))
            self._targets.append((target.contents, reference, target.resolver))
        return self._names_by_id[id(target.contents)]


def _select_keywords(node: Schema, path: str) -> Schema:
    """Return the keywords of `node` that can affect validation, after checking their values."""
    if "type" in node and not _has_valid_value("type", node["type"]):
        raise KeywordError("type", path, f"has the invalid value {_quote_value(node['type'])}")
    types, selected = {None, *get_types(node)}, {}
    for keyword, value in node.items():
        if keyword not in _VALUE_TYPES or _KEYWORD_TYPES.get(keyword) not in types:
            continue
        if keyword == "format" and not (isinstance(value, str) and value in FORMAT_PATTERNS):
            continue  # Any other format is only an annotation.
        if not _has_valid_value(keyword, value):
            raise KeywordError(keyword, path, f"has the invalid value {_quote_value(value)}")
        selected[keyword] = int(value) if keyword in _COUNT_KEYWORDS else value
    return selected


def _has_valid_value(keyword: str, value: Any) -> bool:
    if type(value) not in _VALUE_TYPES[keyword]:
        return False
    if keyword in _COUNT_KEYWORDS:
        return value >= 0 and get_type_name(value) == "integer"
    if keyword == "type":
        names = [value] if isinstance(value, str) else value
        return all(isinstance(name, str) and name in ALL_TYPES for name in names)
    if keyword == "required":
        return all(isinstance(name, str) for name in value)
    return True


def _upgrade_keywords(node: Schema) -> Schema:
    """Replace the keywords of older drafts, and remove those that have no effect. Modify `node`."""
    additional_items = node.pop("additionalItems", True)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], additional_items
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"  # Draft 4 has a flag instead of a bound.
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    dependents = dict(node.pop("dependentSchemas", {}))
    for keyword in ("dependencies", "dependentRequired"):
        for name, value in node.pop(keyword, {}).items():
            schema = {"required": value} if isinstance(value, list) else value
            dependents[name] = (
                {"allOf": [dependents[name], schema]} if name in dependents else schema
            )
    if dependents:
        node["dependentSchemas"] = dependents
    for keyword in ("required", "type"):
        if isinstance(node.get(keyword), list):
            node[keyword] = list(dict.fromkeys(node[keyword]))
    for keyword in ("uniqueItems", "required", "allOf", "prefixItems", "minProperties"):
        if not node.get(keyword, True):
            del node[keyword]
    if "if" not in node:
        node.pop("then", None)
        node.pop("else", None)
    return node


def _get_original_keyword(keyword: str, node: Schema) -> str:
    if isinstance(node.get("items"), list):
        keyword = {"prefixItems": "items", "items": "additionalItems"}.get(keyword, keyword)
    if keyword == "dependentSchemas" and keyword not in node:
        return "dependencies" if "dependencies" in node else "dependentRequired"
    return keyword


def _reject_reference_cycles(document: Schema) -> None:
    """Raise KeywordError if a chain of references never reaches another kind of schema."""
    finished: set[str] = set()
    for node in document["$defs"].values():
        chain: set[str] = set()
        while isinstance(node, dict) and "$ref" in node and node["$ref"] not in finished:
            if node["$ref"] in chain:
                raise KeywordError("$ref", node[PATH_KEYWORD], "refers to itself")
            chain.add(node["$ref"])
            node = get_target(document, node["$ref"])
        finished |= chain


def _escape_key(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _quote_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:100]
