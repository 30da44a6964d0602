"""Schema enforcement for arguments that are not written as JSON, with jsonschema as reference."""

import json
import random

import jsonschema
import pytest

from tests.support.structured import create_matcher, is_accepted, parse_in_chunks
from tests.support.templates import read_template
from tiercel.errors import ApiError
from tiercel.node.structured.model_formats import detect_format
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.rpc.generation import Tool, ToolCall, ToolOptions

TEMPLATE_NAMES = ["qwen3_coder", "glm4_7", "gemma4", "lfm2_v2"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER, "a:b": STRING}, "required": ["x"]}
TREE = {"properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
LONG_TEXT = "Text with <b>tags</b>, a | and a \\, over\ntwo lines."
# Each case is the schema of one argument, its valid values and its invalid values.
CASES = [
    (STRING | {"minLength": 2, "maxLength": 3}, ["12", "é\n'", '\\"'], ["a", "abcd"]),
    (STRING | {"maxLength": 100_000}, ["null", "[1]", LONG_TEXT], []),
    (STRING | {"minLength": 30, "maxLength": 255}, [LONG_TEXT], ["a"]),
    (STRING | {"minLength": 30}, [LONG_TEXT], ["a"]),
    (STRING | {"pattern": "^[A-Z].*$", "maxLength": 255}, ["A b"], ["a", "A" * 256]),
    (STRING | {"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://example.org"], [""]),
    ({"type": ["string", "array"], "maxLength": 255}, [LONG_TEXT, ["a"]], [LONG_TEXT * 9]),
    (STRING | {"pattern": r"^\d{2}/[^a]$"}, ["12/b"], ["12/a", "12/bb", "x12/b"]),
    (STRING | {"pattern": r"b\\"}, ["ab\\c"], ["ac"]),
    (STRING | {"pattern": "^a$|^b$"}, ["a", "b"], ["ab"]),
    (STRING | {"format": "date-time"}, ["2024-02-29T23:59:00Z"], ["2023-02-29T23:59:00Z"]),
    (STRING | {"format": "duration"}, ["P1DT2H", "P3W"], ["P"]),
    (STRING | {"format": "email"}, ["a.b+c@example.org"], ["a"]),
    (STRING | {"format": "ipv4"}, ["192.0.2.255"], ["192.0.2.256"]),
    (STRING | {"format": "ipv6"}, ["2001:db8::1", "::"], ["1:2"]),
    (STRING | {"format": "uri"}, ["https://example.org:8/a?b=%20#c", "urn:a:b"], ["a b"]),
    (STRING | {"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    ({"type": "integer", "minimum": 3, "multipleOf": 3}, [3, 12], [0, 4, 3.5]),
    ({"type": ["string", "integer", "boolean"]}, ["1 apple", "1.5", "truest", 1, True], []),
    ({"anyOf": [STRING, INTEGER | {"minimum": 5}]}, ["five", 5], [4]),
    ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, ["a", ["a", "b"]], [[1]]),
    ({"enum": ["1", 2, None, "a'b", [1], {"a": True}]}, ["1", 2, None, [1], {"a": True}], [3]),
    ({"enum": ["a", "bb", 1], "type": "string", "maxLength": 1}, ["a"], ["bb", 1]),
    ({}, ["[draft] 1", 1.5, None, {"a": [True, "b"]}], []),
    ({"items": INTEGER, "minItems": 1, "maxItems": 3}, [[1], [1, 2, 3]], [[], [1, 2, 3, 4]]),
    ({"prefixItems": [INTEGER, STRING], "items": False}, [[], [1, "a"]], [["a"], [1, "a", 1]]),
    (POINT, [{"x": 1, "a:b": ""}], [{}, {"x": 1, "y": 2}]),
    (POINT | {"additionalProperties": STRING}, [{"x": 1, "y z": "", "c:d": ""}], [{"x": ""}]),
    ({"allOf": [POINT, {"properties": {"x": {"minimum": 1}}}]}, [{"x": 1}], [{"x": 0}]),
    ({"oneOf": [POINT, {"type": "null"}]}, [{"x": 1}, None], [1]),
    ({"$ref": "#/$defs/tree"}, [{"children": [{"children": [{}]}]}], [{"children": [{"a": 1}]}]),
]
# A random output prefers these bytes, so that it has markup and soon ends its strings.
MARKUP_BYTES = b"\"'\\\n,:=<>|{}[]()01tn"


def create_spec(template_name, schema):
    tool = Tool("f", None, json.dumps(schema), strict=True)
    tools = ToolOptions([tool], ["f"], required=True, parallel=False)
    return OutputSpec(None, tools, detect_format(read_template(template_name)))


def wrap_schema(value_schema):
    return {"properties": {"value": value_schema}, "required": ["value"], "$defs": {"tree": TREE}}


def format_call(spec, arguments):
    return spec.model_format.format_calls([ToolCall("", "f", json.dumps(arguments))])


def parse_arguments(spec, text, chunk_size=1):
    [(_, arguments)] = parse_in_chunks(spec, text, chunk_size)[2]
    return json.loads(arguments)


def check_arguments(spec, arguments):
    text = format_call(spec, arguments)
    assert is_accepted(spec, text), text
    assert json.dumps(parse_arguments(spec, text)) == json.dumps(arguments)


def generate_random_output(matcher, fragments, generator):
    """Return a text that the grammar accepts, or None if it is not complete in 200 steps."""
    output = b""
    for _ in range(200):
        if matcher.is_accepting():
            return output.decode()
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
        assert allowed, (output, matcher.get_error())
        candidates = [bytes([generator.choice(allowed)]), bytes([generator.choice(MARKUP_BYTES)])]
        candidates += generator.choices(fragments, k=3)
        generator.shuffle(candidates)
        data = next(item for item in candidates if matcher.validate_tokens(list(item)) == len(item))
        assert matcher.consume_tokens(list(data))
        output += data
    return None


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize(("value_schema", "valid_values", "invalid_values"), CASES)
def test_grammar_agrees_with_schema(template_name, value_schema, valid_values, invalid_values):
    schema = wrap_schema(value_schema)
    spec = create_spec(template_name, schema)
    for value in valid_values:
        check_arguments(spec, {"value": value})
    for value in invalid_values:
        assert not is_accepted(spec, format_call(spec, {"value": value})), value

    generator, matcher = random.Random(0), create_matcher(spec)
    sample = format_call(spec, {"value": valid_values[0]})
    suffixes = [sample[start:] for start in range(1, len(sample))]  # These complete an output.
    fragments = [text.encode() for text in [*spec.model_format.arguments.markers * 9, *suffixes]]
    outputs = [generate_random_output(matcher.deep_copy(), fragments, generator) for _ in range(5)]
    assert any(outputs)
    for text in filter(None, outputs):
        arguments = parse_arguments(spec, text, generator.randint(1, 9))
        jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(
            arguments
        )


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_arguments_are_accepted_in_any_order_but_once(template_name):
    schema = {"properties": dict.fromkeys("xyz", INTEGER), "required": ["y"]}
    spec = create_spec(template_name, schema)
    check_arguments(spec, {"z": 1, "y": 2, "x": 3})
    assert not is_accepted(spec, format_call(spec, {"y": 1, "z": 2}).replace("z", "y"))
    assert not is_accepted(spec, format_call(spec, {"x": 1, "z": 2}))


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize("property_count", [64, 65])
def test_tool_with_many_arguments(template_name, property_count):
    names = [f"key{index}" for index in range(property_count)]
    schema = {"properties": dict.fromkeys(names, STRING), "required": ["key9"]}
    spec = create_spec(template_name, schema)
    check_arguments(spec, dict.fromkeys(names, "1"))
    check_arguments(spec, {"key9": "a"})
    assert not is_accepted(spec, format_call(spec, {"key8": "a", "key10": "a"}))


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"additionalProperties": INTEGER}, {"a": 1, "b c": 2}),
        ({"$ref": "#/$defs/point", "$defs": {"point": POINT}}, {"a:b": "1", "x": 1}),
        ({"anyOf": [POINT, {"properties": {"y": STRING}}]}, {"y": "1"}),
        ({"properties": {"a": INTEGER, "next": {"$ref": "#"}}}, {"next": {"a": 1}}),
    ],
)
def test_root_schema_forms(template_name, schema, arguments):
    check_arguments(create_spec(template_name, schema), arguments)


@pytest.mark.parametrize("template_name", TEMPLATE_NAMES)
def test_string_argument_is_streamed_before_it_ends(template_name):
    spec = create_spec(template_name, wrap_schema({"type": ["string", "null"]}))
    text = format_call(spec, {"value": "first second"})
    assert is_accepted(spec, text)
    calls = parse_in_chunks(spec, text.partition("second")[0], 1)[2]
    assert calls == [("f", '{"value": "first ')]


@pytest.mark.parametrize(
    ("template_name", "schema", "message"),
    [
        ("qwen3_coder", wrap_schema({"minLength": "1"}), "'minLength' at #/properties/value"),
        ("qwen3_coder", wrap_schema({"$ref": "#/missing"}), "'#/missing', which has no target"),
        ("qwen3_coder", wrap_schema({"$ref": "#/properties/value"}), "refers to itself"),
        ("qwen3_coder", wrap_schema(False), "no arguments satisfy"),
        ("glm4_7", wrap_schema({"const": "</arg_value>"}), "cannot express the string"),
    ],
)
def test_unenforceable_strict_schema_is_rejected(template_name, schema, message):
    with pytest.raises(ApiError, match=message):
        create_matcher(create_spec(template_name, schema))


def test_argument_whose_type_depends_on_others_is_validated():
    spec = create_spec("qwen3_coder", {"anyOf": [wrap_schema(STRING), wrap_schema(INTEGER)]})
    check_arguments(spec, {"value": 1})
    assert "f" in spec.validation_schemas
