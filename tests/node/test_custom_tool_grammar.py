"""A custom tool's grammar in each argument syntax, with Python's `re` as the regex reference."""

import json
import re
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.complexity import count_executed_lines
from tests.support.structured import create_matcher, is_accepted, parse_in_chunks
from tests.support.templates import read_template
from tiercel.api.openai.tools import InputFormat, ToolParam, convert_tools
from tiercel.errors import ApiError
from tiercel.node.structured.custom_tool_grammar import build_custom_tool_grammar
from tiercel.node.structured.model_formats import HERMES, detect_format
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.tool_call_converter import convert_tool_calls
from tiercel.rpc.generation import (
    Conversation,
    Generation,
    OutputFormat,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
)

EDIT_GRAMMAR = r"""
start: "BEGIN" LF edit+ "END" LF?  // like a coding agent's patch format
?edit: "file " /(.+)/ LF line* -> file_edit
    | "drop"i " " "0".."9"~1..2 LF
line.2: ("+" | "-") /(.*)/ LF
%import common.LF
"""
LIST_GRAMMAR = r"""
start: value
value: "[" [value ("," value)*] "]" | TEXT | INT
%import common.ESCAPED_STRING -> TEXT
%import common.INT
%import common.WS
%ignore WS
"""
BLOCK_GRAMMAR = r"""
start: "{" NEWLINE (start | " " /(.*)/ NEWLINE | SH_COMMENT NEWLINE)* "}" NEWLINE
%import common.NEWLINE
%import common.SH_COMMENT
"""
# Each case is a syntax, a definition, its valid inputs and its invalid inputs.
CASES = [
    (
        "lark",
        EDIT_GRAMMAR,
        ['BEGIN\nfile a.py\n+print("é\\n")\t# <b>\n-\nDROP 12\nEND', "BEGIN\ndrop 1\nEND\n"],
        ["BEGIN\nEND", "BEGIN\nfile a\nb\nEND", "BEGIN\ndrop 123\nEND", "BEGIN\\ndrop 1\\nEND"],
    ),
    ("lark", LIST_GRAMMAR, ['[1,\n [ "a\\"b", []]] ', "7"], ["[1", '["a"b"]', "[1 2]"]),
    ("lark", 'start: "a" ["b"] "c"\n%ignore " "', ["a  b c", "ac"], ["ab"]),
    ("regex", r'[a-z]+/"\d{2}"\s.*', ['ab/"12"\nc\\'], ["ab/12 c", 'a/"12" b\nc']),
    ("lark", BLOCK_GRAMMAR, ['{\n a "b" <c>\n# "d"\n{\n}\n}\n'], ["{\na\n}\n", "{\n"]),
    ("regex", r"(?s).{2}", ["\n\x01"], ["\n"]),
]


def create_spec(model_format, syntax, definition):
    tool_format = InputFormat(type="grammar", syntax=syntax, definition=definition)
    tools = convert_tools(
        [ToolParam(type="custom", name="f", format=tool_format)], "required", False
    )
    return OutputSpec(None, tools, model_format)


def format_call(spec, text):
    return spec.model_format.format_calls([ToolCall.from_custom_input("", "f", text)])


def decode_input(spec, arguments):
    events = []
    emit = convert_tool_calls(Generation(source=Conversation([], spec.tools)), events.append)
    emit(ToolCallStart(0, 0, "id", "f"))
    for character in arguments:
        emit(ToolCallDelta(0, 0, character))
    return "".join(event.text for event in events[1:])


@pytest.mark.parametrize("template_name", [None, "qwen3_coder", "glm4_7", "gemma4", "lfm2_v2"])
@pytest.mark.parametrize(("syntax", "definition", "valid", "invalid"), CASES, ids=range(len(CASES)))
def test_grammar_applies_to_decoded_input(template_name, syntax, definition, valid, invalid):
    model_format = detect_format(read_template(template_name)) if template_name else HERMES
    spec = create_spec(model_format, syntax, definition)
    for text in valid:
        assert is_accepted(spec, format_call(spec, text)), text
        [(_, arguments)] = parse_in_chunks(spec, format_call(spec, text), 1)[2]
        assert decode_input(spec, arguments) == text
    for text in invalid:
        assert not is_accepted(spec, format_call(spec, text)), text


@pytest.mark.parametrize(
    ("imports", "space"),
    [
        ("%import common (INT, WS)", "\n"),
        ("%import common(WS ,INT, LETTER)  // comment\r\n%import common (WS) # comment", "\n"),
        ("%import common . INT\n%import common.WS_INLINE->WS", "\t"),
        ("%import common.DIGIT -> INT\n%import unicode (WS)", "\xa0\n"),
        ("%import common.INT\n%import unicode.WS_INLINE -> WS", "\xa0\t"),
    ],
)
def test_import_forms_define_their_terminals(imports, space):
    spec = create_spec(HERMES, "lark", f"{imports}\nstart: INT WS INT")
    assert is_accepted(spec, format_call(spec, f"1{space}2"))
    assert not is_accepted(spec, format_call(spec, f"1{space}a"))


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(
            [".", "(?s:.)", "[^a]", r'["\\]', r"[]\n]", r"\W", r"\s*", '"', r"\\", "(?i:N)", "a?"]
        ),
        min_size=1,
        max_size=3,
    ).map("".join),
    st.data(),
)
def test_escaped_regex_matches_same_texts_as_python(pattern, data):
    spec, alphabet = create_spec(HERMES, "regex", pattern), 'anN"\\\n\t ]'
    matching = data.draw(st.from_regex(pattern, fullmatch=True, alphabet=alphabet))
    for text in [matching, *data.draw(st.lists(st.text(alphabet, max_size=3), max_size=4))]:
        assert is_accepted(spec, format_call(spec, text)) == bool(re.fullmatch(pattern, text))


@pytest.mark.parametrize("recursion", ["", "| start"])
def test_input_cannot_contain_closing_delimiter(recursion):
    definition = f'start: "BEGIN" (/[^\\t\\n]+/ | LF {recursion})* "\\t"\n%import common.LF'
    spec = create_spec(detect_format(read_template("qwen3_coder")), "lark", definition)
    assert is_accepted(spec, format_call(spec, "BEGIN\n</other>\t"))
    assert not is_accepted(spec, format_call(spec, "BEGIN\n</parameter>\t"))


@pytest.mark.parametrize(("template", "unit"), [("{}", '"a"'), ("/{}.*/", "#")])
def test_rewriting_is_linear_in_references_to_long_terminal(template, unit):
    def measure_rewriting(count):
        source = f"start: start | {'T ' * count}\nT: {template.format(unit * count)}"
        rewrite = partial(build_custom_tool_grammar, OutputFormat("lark", source, "tools"), None)
        return len(rewrite()), count_executed_lines(rewrite)

    for small, large in zip(measure_rewriting(20), measure_rewriting(200), strict=True):
        assert large < 11 * small


def test_surrogate_pair_is_decoded_across_deltas():
    spec = create_spec(HERMES, "regex", ".*")
    assert decode_input(spec, json.dumps({"input": 'a🦊"é'})) == 'a🦊"é'


@pytest.mark.parametrize(
    ("definition", "message_part"),
    [
        ("start: missing", "does not define 'missing'"),
        ('first: "a"', "does not define 'start'"),
        ("start: %json {}", "'%json' is not supported"),
        ("start: /[a/", "unclosed character class"),
        ("start: /a b/x", "flag 'x'"),
        ("?", "is not supported"),
        ("start: WS\n%import .local.WS", "cannot import '.local.WS'"),
        ("start: NAME\n%import python (NAME)", "cannot import 'python.NAME'"),
        ("start: A\n%import common (INT -> A)", "'%import common (INT -> A)' is not supported"),
        ("start: A\n%import common (" + "A," * 200, "...' is not supported"),
        ("start: A\n%import common (A)", "Unknown common regex: common.A"),
        ('start: WS\nWS: "a"\n%import common.WS', "defines 'WS' twice"),
        ("start: A\n%import common.INT -> A\n%import common.WORD -> A", "defines 'A' twice"),
        ("start: <|end|>", "is not supported"),
    ],
)
def test_invalid_grammar_is_rejected_with_cause(definition, message_part):
    with pytest.raises(ApiError, match=re.escape(message_part)):
        create_matcher(create_spec(HERMES, "lark", definition))
