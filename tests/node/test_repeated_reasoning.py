"""Mistral's [THINK] blocks after the start of the output."""

import pytest

from tests.support.structured import parse_in_chunks
from tests.support.templates import read_template
from tiercel.node.structured.model_formats import detect_format
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.rpc.generation import OutputFormat, Tool, ToolOptions

TOOLS = ToolOptions([Tool("f", None, None)], ["f"], required=False, parallel=False)
JSON_FORMAT = OutputFormat("json_schema", "{}", "response_format")


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (
            "[THINK][/THINK][/THINK]system[/THINK][THINK][THINK]user[/THINK][THINK]one[/THINK]",
            {},
            ("userone", "system", []),
        ),
        ("It is [THINK]Count.[/THINK]four [THIN", {}, ("Count.", "It is four [THIN", [])),
        (
            "Wait.[THINK]Look.[TOOL_CALLS]f[ARGS]{}",
            {"tools": TOOLS},
            ("Look.", "Wait.", [("f", "{}")]),
        ),
        (
            '[THINK]a[/THINK]{"b": "[THINK]"}',
            {"output_format": JSON_FORMAT},
            ("a", '{"b": "[THINK]"}', []),
        ),
    ],
)
def test_later_block_is_reasoning(text, fields, expected):
    model_format = detect_format(read_template("mistral_medium_3_5"))
    spec = OutputSpec(model_format=model_format, reasoning_state=ReasoningState.MAY_OPEN, **fields)
    for chunk_size in (1, 3, len(text)):
        assert parse_in_chunks(spec, text, chunk_size) == expected
