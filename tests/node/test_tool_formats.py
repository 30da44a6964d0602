"""Each format's grammar and parser, against sample calls from its model family."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_model import CITY_SCHEMA
from tests.support.structured import is_accepted, parse_in_chunks
from tests.support.tool_calls import FIRST_ARGUMENTS, SECOND_ARGUMENTS, TOOL_CALL_SAMPLES, TOOLS
from tiercel.node.structured import string_constraints
from tiercel.node.structured.grammar_builder import build_definitions
from tiercel.node.structured.model_formats import THINK_TAGS, detect_format
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.rpc.generation import Tool, ToolOptions

EXPECTED_CALLS = [("f", FIRST_ARGUMENTS), ("f", SECOND_ARGUMENTS)]


def create_spec(family):
    model_format = replace(detect_format(TOOL_CALL_SAMPLES[family].template), reasoning=THINK_TAGS)
    spec = OutputSpec(None, TOOLS, model_format, ReasoningState.MAY_OPEN)
    build_definitions(spec)  # The parser needs the argument types that this collects.
    return spec


@pytest.mark.parametrize("family", TOOL_CALL_SAMPLES)
def test_calls_are_accepted_and_parsed_at_any_chunk_size(family):
    spec, text = (
        create_spec(family),
        "<think>\nHm.\n</think>\n\n" + TOOL_CALL_SAMPLES[family].output,
    )
    assert is_accepted(spec, text)
    assert is_accepted(spec, "Plain text, with {braces} and <tags>.")
    assert not is_accepted(spec, text.replace("city", "town"))
    assert not is_accepted(spec, text.replace("f", "g"))
    for chunk_size in range(1, 20):
        assert parse_in_chunks(spec, text, chunk_size) == ("Hm.", "", EXPECTED_CALLS)


FRAGMENTS = ["<think>", "</think>", "<tool", "_call>", "[TOOL", '{"na', "<", "\n", " ", "x"]


@pytest.mark.parametrize("family", TOOL_CALL_SAMPLES)
@settings(max_examples=50)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS)),
    has_calls=st.booleans(),
    chunk_size=st.integers(1, 9),
)
def test_parse_result_is_independent_of_chunk_size(family, fragments, has_calls, chunk_size):
    spec, text = (
        create_spec(family),
        "".join(fragments) + has_calls * TOOL_CALL_SAMPLES[family].output,
    )
    expected = parse_in_chunks(spec, text, len(text) + 1)
    assert parse_in_chunks(spec, text, chunk_size) == expected
    if is_accepted(spec, text):
        assert expected[2] in ([], EXPECTED_CALLS)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {}, "additionalProperties": True},
        {"required": ["city"]},
        {"$ref": "#/$defs/city", "$defs": {"city": CITY_SCHEMA}},
        {"anyOf": [CITY_SCHEMA]},
    ],
)
def test_tool_without_declared_properties_accepts_arguments(schema):
    tools = ToolOptions([Tool("f", None, json.dumps(schema))], ["f"], required=True, parallel=True)
    assert is_accepted(OutputSpec(None, tools), TOOL_CALL_SAMPLES["hermes"].output)


@pytest.mark.parametrize("prefix", string_constraints.LOOKAHEAD_REPLACEMENTS)
@given(data=st.data())
def test_lookahead_replacement_matches_subset_of_original(prefix, data):
    original = prefix + "a$" * prefix.endswith("@")
    replacement = string_constraints.replace_lookahead(original)
    assert re.search(original, data.draw(st.from_regex(replacement, fullmatch=True)))
