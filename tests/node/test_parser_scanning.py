"""Text that the output parser must hold back is not scanned again for every token."""

import json
from types import SimpleNamespace

import pytest

from tests.support.structured import create_matcher, parse_in_chunks
from tests.support.templates import read_template
from tiercel.node.structured import arguments_parser
from tiercel.node.structured.model_formats import detect_format
from tiercel.node.structured.output_parser import OutputParser
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.rpc.generation import Tool, ToolCall, ToolOptions

TOOLS = ToolOptions([Tool("f", None, '{"additionalProperties": true}')], ["f"], False, False)
WHITESPACE = " \n" * 2000


def assert_arguments_round_trip(template_name, arguments):
    spec = OutputSpec(None, TOOLS, detect_format(read_template(template_name)))
    create_matcher(spec)
    text = spec.model_format.format_calls([ToolCall("", "f", json.dumps(arguments))])
    [(_, parsed)] = parse_in_chunks(spec, text, 1)[2]
    assert json.loads(parsed) == arguments


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a{WHITESPACE}b{WHITESPACE}</think>c", (f"a{WHITESPACE}b", "c", [])),
        (f"a</think>b{WHITESPACE}", ("a", f"b{WHITESPACE}", [])),
    ],
    ids=["reasoning", "answer"],
)
def test_scanned_length_is_linear_in_whitespace_length(monkeypatch, text, expected):
    lengths, consume_until = [], OutputParser._consume_until

    def record_length(parser, markers):
        lengths.append(len(parser._buffer))
        return consume_until(parser, markers)

    monkeypatch.setattr(OutputParser, "_consume_until", record_length)
    spec = OutputSpec(tools=TOOLS, reasoning_state=ReasoningState.OPEN)
    assert parse_in_chunks(spec, text, 3) == expected
    assert sum(lengths) < 4 * len(text)


def test_scanned_length_is_linear_in_bare_word_length(monkeypatch):
    lengths, pattern = [], arguments_parser._LITERAL_PUNCTUATION

    def record_length(buffer, offset):
        lengths.append(len(buffer) - offset)
        return pattern.search(buffer, offset)

    spy = SimpleNamespace(search=record_length)
    monkeypatch.setattr(arguments_parser, "_LITERAL_PUNCTUATION", spy)
    assert_arguments_round_trip("gemma4", {"k" * 1000: 10**1000, "a": "b", "c": True})
    assert sum(lengths) < 4000


def test_type_of_long_tagged_value_depends_on_all_of_it():
    assert_arguments_round_trip("qwen3_coder", {"a": 10**200, "b": f"{10**200} m", "c": "-" * 200})
