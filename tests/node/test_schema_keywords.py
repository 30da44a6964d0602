"""Keywords that llguidance lacks, in every syntax of arguments, with jsonschema as reference."""

import json

import jsonschema
import pytest

from tests.support.structured import create_matcher, is_accepted
from tests.support.templates import read_template
from tiercel.errors import ApiError
from tiercel.node.structured.model_formats import HERMES, detect_format
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.structured.schema_lowering import MAX_OPTIONAL_PROPERTIES
from tiercel.node.structured.schema_validation import run_checks
from tiercel.rpc.generation import OutputFormat, Tool, ToolCall, ToolOptions

TEMPLATE_NAMES = [None, "qwen3_coder", "glm4_7", "gemma4", "lfm2_v2"]
STRING, INTEGER, OBJECT = {"type": "string"}, {"type": "integer"}, {"type": "object"}
PAIR = OBJECT | {"properties": {"a": INTEGER, "b": INTEGER}}
PAIR_VALUES = [{}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2}, {"a": 7, "b": 2}]
MAP = OBJECT | {"additionalProperties": INTEGER}
MAP_VALUES = [{}, {"a": 1}, {"ab": 1, "b": 2}, {"c": 1}, {"a": "x"}]
SHAPE = OBJECT | {"properties": {"kind": {"enum": ["box", "bo", "a-b"]}, "size": INTEGER}}
SHAPE_VALUES = [
    *({"kind": kind} for kind in ("box", "bo", "a-b")),
    *({"kind": kind, "size": 1} for kind in ("box", "bo", "a-b")),
]
IS_BOX = {"properties": {"kind": {"enum": ["box", "a-b"]}}}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))


def require_key(name, value=INTEGER):
    return OBJECT | {"properties": {name: value}, "required": [name]}


# Each case is a schema and sample values, of which some are valid and some are not.
GRAMMAR_CASES = {
    "oneOf objects": ({"oneOf": [require_key("a"), require_key("b")]}, PAIR_VALUES),
    "oneOf required": (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, PAIR_VALUES),
    "oneOf subset": ({"oneOf": [PAIR | {"required": ["a"]}, require_key("b")]}, PAIR_VALUES),
    "dependentRequired": (PAIR | {"dependentRequired": {"a": ["b"]}}, PAIR_VALUES),
    "dependentSchemas": (
        PAIR | {"dependentSchemas": {"b": {"properties": {"a": {"maximum": 5}}}}},
        PAIR_VALUES,
    ),
    "not required": (PAIR | {"not": {"required": ["a", "b"]}}, PAIR_VALUES),
    "not strings": (STRING | {"not": {"enum": ["ab", "a.c"]}}, ["", "a", "ab", "abc", "a.c", "x"]),
    "not numbers": (INTEGER | {"not": {"enum": [1, 3]}}, [0, 1, 2, 3, 4]),
    "if": (
        SHAPE
        | {"if": IS_BOX, "then": {"required": ["size"]}, "else": {"not": {"required": ["size"]}}},
        SHAPE_VALUES,
    ),
    "propertyNames enum": (MAP | {"propertyNames": {"enum": ["a", "ab", "b"]}}, MAP_VALUES),
    "minProperties": (PAIR | {"minProperties": 1}, PAIR_VALUES),
    "unevaluatedProperties": (PAIR | {"unevaluatedProperties": False}, [{"a": 1}, {"c": 1}]),
    "enum with pattern": ({"enum": ["ab", "cd"], "pattern": "^a"}, ["ab", "cd"]),
    "date": (STRING | {"format": "date"}, ["2024-02-29", "2023-02-29"]),
}
VALIDATED_CASES = {
    "uniqueItems": ({"type": "array", "items": STRING, "uniqueItems": True}, [["a"], ["a", "a"]]),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[2, 1], [2]]),
    "lookahead": (STRING | {"pattern": "^(?!x)"}, ["ax", "xa"]),
    "oneOf overlap": ({"oneOf": [STRING, STRING | {"maxLength": 2}]}, ["abc", "a"]),
    "propertyNames pattern": (MAP | {"propertyNames": {"pattern": "^[ab]+$"}}, MAP_VALUES),
    "propertyNames length": (MAP | {"propertyNames": {"maxLength": 1}}, MAP_VALUES),
    "overlapping patterns": (
        OBJECT | {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}},
        MAP_VALUES,
    ),
    "minProperties": (PAIR | {"minProperties": 2}, PAIR_VALUES),
    "maxProperties": (PAIR | {"maxProperties": 1}, PAIR_VALUES),
    "two patterns": (STRING | {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, ["ab", "a", "b"]),
    "long string": (STRING | {"maxLength": 60_000}, ["x" * 60_000, "x" * 60_001]),
}


def create_tool_spec(template_name, schema, strict):
    tools = ToolOptions([Tool("f", None, json.dumps(schema), strict)], ["f"], True, False)
    model_format = detect_format(read_template(template_name)) if template_name else HERMES
    return OutputSpec(None, tools, model_format)


def create_format_spec(schema):
    return OutputSpec(OutputFormat("json_schema", json.dumps(schema), "response_format"))


def is_call_accepted(spec, arguments):
    call = ToolCall("", "f", json.dumps(arguments))
    return is_accepted(spec, spec.model_format.format_calls([call]))


def passes_validation(spec, value):
    checks = [(schema, [json.dumps(value)]) for schema in spec.validation_schemas.values()]
    return run_checks(checks) is None


def classify_values(schema, values):
    validator_class = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator = validator_class(schema, format_checker=jsonschema.FormatChecker())
    results = [(value, validator.is_valid(value)) for value in values]
    assert {is_valid for _, is_valid in results} == {True, False}
    return results


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize("name", GRAMMAR_CASES)
def test_grammar_alone_enforces_keyword(template_name, name):
    schema, values = GRAMMAR_CASES[name]
    spec = create_tool_spec(template_name, require_key("x", schema), strict=False)
    for value, is_valid in classify_values(schema, values):
        assert is_call_accepted(spec, {"x": value}) == is_valid, value


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize("name", VALIDATED_CASES)
def test_strict_tool_returns_exactly_the_valid_values(template_name, name):
    schema, values = VALIDATED_CASES[name]
    spec = create_tool_spec(template_name, require_key("x", schema), strict=True)
    for value, is_valid in classify_values(schema, values):
        is_returned = is_call_accepted(spec, {"x": value}) and passes_validation(spec, {"x": value})
        assert is_returned == is_valid, value


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (PAIR | {"$schema": DRAFT_7, "dependencies": {"a": ["b"]}}, PAIR_VALUES),
        (INTEGER | {"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, [1, 2]),
        ({"$schema": DRAFT_7, "items": [STRING], "additionalItems": False}, [["a"], ["a", 1], [1]]),
        (
            {
                "$schema": DRAFT_7,
                "$ref": "#/definitions/a",
                "maximum": 0,
                "definitions": {"a": INTEGER},
            },
            [1, "a"],
        ),
        ({"$ref": "#name", "$defs": {"a": STRING | {"$anchor": "name"}}}, ["a", 1]),
        (
            {
                "$id": "urn:root",
                "items": {"$ref": "urn:a"},
                "$defs": {"a": STRING | {"$id": "urn:a"}},
            },
            [["a"], [1]],
        ),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": STRING}}, ["a", 1]),
        (MAP | {"propertyNames": {"pattern": "^[ab]+$"}}, MAP_VALUES),
        (
            {"oneOf": [require_key("a", {"const": 1}), require_key("a", {"const": 7})]},
            [{"a": 7}, {}],
        ),
    ],
)
def test_response_format_needs_no_validation(schema, values):
    spec = create_format_spec(schema)
    for value, is_valid in classify_values(schema, values):
        assert is_accepted(spec, json.dumps(value)) == is_valid, value
    assert not spec.validation_schemas


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "http://127.0.0.1:1/schema"}, {"a": 1}),
        ({"$ref": "#/$defs/absent"}, [1]),
        ({"$dynamicRef": "#node"}, 1),
        (False, 1),  # No call can be valid, so any is allowed.
        (STRING | {"pattern": r"^(\w)\1$"}, "aa"),
        (STRING | {"enum": ["a", "</arg_value>", "\n</parameter>", '<|"|>']}, "a"),
        (OBJECT | {"allOf": [{"anyOf": [require_key("a"), PAIR]}] * 18}, {"a": 1}),
        ({"type": "number", "multipleOf": 1e-20}, 1),
    ],
)
def test_non_strict_tool_is_never_rejected(template_name, schema, value):
    spec = create_tool_spec(template_name, require_key("x", schema), strict=False)
    assert is_call_accepted(spec, {"x": value})
    assert not spec.validation_schemas


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize("count", [501, MAX_OPTIONAL_PROPERTIES + 1])
def test_many_optional_properties(template_name, count):
    schema = OBJECT | {"properties": {f"key{index}": INTEGER for index in range(count)}}
    spec = create_tool_spec(template_name, schema, strict=False)
    matcher = create_matcher(spec)
    call = ToolCall("", "f", '{"key0": 1, "key500": 2}')
    for byte in spec.model_format.format_calls([call]).encode():
        assert matcher.compute_logit_bias()[byte], matcher.get_error()
        matcher.consume_token(byte)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"minLength": "1"}, "'minLength' at #/properties/a~1b has the invalid value"),
        ({"type": "int"}, "'type' at #/properties/a~1b has the invalid value"),
        ({"items": [{"$ref": "#/absent"}]}, "'$ref' at #/properties/a~1b/items/0 is '#/absent'"),
        ({"$ref": "#/properties/a~1b"}, "'$ref' at #/properties/a~1b refers to itself"),
        (
            {
                "properties": {"c": {"$ref": "#/properties/a~1b/$defs/d"}},
                "$defs": {"d": INTEGER | {"minimum": 2, "maximum": 1}},
            },
            "'maximum' at #/properties/a~1b/$defs/d: minimum (2) is greater than maximum (1)",
        ),
        ({"$dynamicRef": "#a"}, "'$dynamicRef' at #/properties/a~1b is not supported"),
        (
            require_key("c", INTEGER | {"minimum": 2, "maximum": 1}),
            "no value satisfies 'type', 'minimum', 'maximum' at #/properties/a~1b/properties/c",
        ),
        (
            {"properties": dict.fromkeys(range(MAX_OPTIONAL_PROPERTIES + 1), True)},
            "'properties' at #/properties/a~1b has 2001 optional properties; the limit is 2000",
        ),
    ],
)
def test_error_names_keyword_and_path(schema, message):
    with pytest.raises(ApiError) as error:
        create_matcher(create_format_spec(require_key("a/b", schema)))
    assert message in error.value.message
