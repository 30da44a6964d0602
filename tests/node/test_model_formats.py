"""Each model format's grammar and parser, against the calls that real chat templates render."""

import json
from functools import cache

import pytest

from tests.support.models import SMALL_MODEL
from tests.support.structured import is_accepted, parse_in_chunks
from tests.support.templates import read_template, save_tokenizer
from tiercel.models.source import resolve_model_directory
from tiercel.node.chat_renderer import ChatRenderer
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.generation import (
    ChatMessage,
    Conversation,
    OutputFormat,
    Tool,
    ToolCall,
    ToolOptions,
)

# For each template, its format and the text at which the model stops after a call.
TEMPLATES = {
    "qwen3": ("Hermes", "<|im_end|>"),
    "qwen3_coder": ("Qwen XML", "<|im_end|>"),
    "qwen3_5_think": ("Qwen XML", "<|im_end|>"),
    "qwen3_8": ("Qwen XML", "<|im_end|>"),
    "nemotron_3_nano": ("Qwen XML", "<|im_end|>"),
    "lfm3": ("Qwen XML", "<|im_end|>"),
    "glm4moe": ("GLM-4.5", "<|observation|>"),
    "glm4_7": ("GLM-4.7", "<|observation|>"),
    "glm5_3": ("GLM-4.7", "<|observation|>"),
    "mistral_medium_3_5": ("Mistral", "</s>"),
    "gemma4": ("Gemma 4", "<|tool_response>"),
    "gemma4_v10": ("Gemma 4", "<|tool_response>"),
    "lfm2_v2": ("LFM2", "<|im_end|>"),
    "lfm2_2_5_v3": ("LFM2", "<|im_end|>"),
    "gptoss": ("Harmony", "<|call|>"),
    # These templates do not render calls, so the renderer writes them as message text.
    "granite": ("Granite 3", "<|end_of_text|>"),
    "lfm2": ("LFM2", "<|im_end|>"),
    "lfm2_v3": ("LFM2", "<|im_end|>"),
}
TEMPLATES_WITHOUT_REASONING = {"qwen3_coder", "lfm2_v2", "granite", "lfm2", "lfm2_v3"}
ARGUMENTS = {
    "text": ' <b a="1">it\'s</b> </parameter> </tool_call> <tool_call>\n\t\\n {[(é, 1)]}\n',
    "digits": "007",
    "word": "true",
    "empty": "",
    "count": -12,
    "ratio": 1.5,
    "flag": False,
    "note": None,
    "unit": "m",
    "rows": [{"id": 1, "tags": ["</arg_value>", "\"}'"], "parent": None}],
}
ROW_SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "parent": {"anyOf": [{"$ref": "#/$defs/row"}, {"type": "null"}]},
    },
}
SCHEMA = {
    "type": "object",
    "properties": {
        **{name: {"type": "string"} for name in ("text", "digits", "word", "empty")},
        "count": {"type": "integer", "maximum": 0},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
        "unit": {"type": "string", "enum": ["m", "mm"]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
    },
    "required": ["text", "count"],
    "$defs": {"row": ROW_SCHEMA},
}
DEFINITIONS = [Tool("save", "Saves a record.", json.dumps(SCHEMA)), Tool("save_all", None, None)]
QUESTION = ChatMessage("user", "Save it.")
HARMONY_REASONING = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def create_tools(allowed_names=("save", "save_all"), required=False, parallel=True):
    return ToolOptions(DEFINITIONS, list(allowed_names), required, parallel)


@cache
def load_tokenizer():
    return Tokenizer(resolve_model_directory(SMALL_MODEL))


@cache
def load_renderer(name):
    template = ChatTemplate(read_template(name), {"bos_token": "<s>", "eos_token": "</s>"})
    return ChatRenderer(template, load_tokenizer())


def render_prompt(name, messages, enable_thinking=True, **options):
    variables = json.dumps({"enable_thinking": enable_thinking})
    return load_renderer(name).render(Conversation(messages, create_tools(), variables, **options))


def create_spec(prompt, tools, output_format=None):
    return OutputSpec(output_format, tools, prompt.model_format, prompt.reasoning_state)


def build_history(calls, content="", reasoning=None):
    calls = [
        ToolCall(f"id{index}", name, json.dumps(arguments, ensure_ascii=False))
        for index, (name, arguments) in enumerate(calls)
    ]
    results = [ChatMessage("tool", f"result of {call.id}", tool_call_id=call.id) for call in calls]
    reply = ChatMessage("assistant", content, reasoning=reasoning, tool_calls=calls)
    return [QUESTION, reply, *results]


def render_output(name, calls, content="", reasoning="Hm."):
    """Return the prompt for QUESTION, and the text that the template appends for the reply."""
    prompt = render_prompt(name, [QUESTION])
    history = render_prompt(name, build_history(calls, content, reasoning)).text
    assert history.startswith(prompt.text)
    return prompt, history.removeprefix(prompt.text).partition(TEMPLATES[name][1])[0]


def parse_output(spec, text):
    """Check that the grammar accepts `text`, and that every chunk size gives the same result."""
    assert is_accepted(spec, text), text
    reasoning, answer, calls = result = parse_in_chunks(spec, text, len(text))
    for chunk_size in (1, 2, 3, 7, 16):
        assert parse_in_chunks(spec, text, chunk_size) == result
    return reasoning, answer, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendered_calls_are_accepted_and_parsed(name):
    calls = [("save", ARGUMENTS), ("save_all", {})]
    content = "Saving."
    if name == "gptoss":  # An output has one call, and the template renders text as reasoning.
        calls, content = calls[:1], ""
    if name == "gemma4":  # This early template ends the turn after any text.
        content = ""
    prompt, output = render_output(name, calls, content)
    assert prompt.model_format.name == TEMPLATES[name][0]
    reasoning = "" if name in TEMPLATES_WITHOUT_REASONING else "Hm."
    assert parse_output(create_spec(prompt, create_tools()), output) == (reasoning, content, calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_choice_and_schema_are_enforced(name):
    call = ("save", {"text": "a", "count": 0})
    prompt, output = render_output(name, [call])

    def is_call_accepted(arguments):
        return is_accepted(create_spec(prompt, create_tools()), render_output(name, arguments)[1])

    required = create_spec(prompt, create_tools(["save"], required=True, parallel=False))
    assert parse_output(required, output)[2] == [call]
    assert not is_accepted(create_spec(prompt, create_tools(["save_all"])), output)
    assert not is_accepted(create_spec(prompt, create_tools([])), output)
    assert not is_call_accepted([("save", {"text": "a"})])
    for invalid in ({"count": 1}, {"count": "x"}, {"unit": "km"}, {"other": 1}, {"rows": [1]}):
        assert not is_call_accepted([("save", call[1] | invalid)])
    if name != "gptoss":
        assert not is_accepted(required, render_output(name, [call, call])[1])


@pytest.mark.parametrize("name", TEMPLATES)
def test_history_uses_native_syntax_and_keeps_order(name):
    history = build_history([("save", ARGUMENTS), ("save_all", {})], "Saving.", "Hm.")
    text = render_prompt(name, history).text.partition(QUESTION.content)[2]
    assert text.index("Saving.") < text.index("result of id0") < text.index("result of id1")
    assert "<tool_response>" not in text or "<tool_response>" in read_template(name)


@pytest.mark.parametrize("output_format", [None, OutputFormat("json_schema", "{}", "format")])
def test_granite_call_may_start_with_plain_tag(output_format):
    spec = create_spec(render_prompt("granite", [QUESTION]), create_tools(), output_format)
    output = '<tool_call>[{"name": "save_all", "arguments": {}}]'
    assert parse_output(spec, output) == ("", "", [("save_all", {})])


def test_harmony_results_are_attributed_to_their_calls():
    text = render_prompt("gptoss", build_history([("save", {}), ("save_all", {})])).text
    assert 'functions.save to=assistant<|channel|>commentary<|message|>"result of id0"' in text


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("<|channel|>final<|message|>to=functions.save", ("to=functions.save", [])),
        (
            "<|channel|>commentary to=functions.save_all <|constrain|>json<|message|>{}",
            ("", [("save_all", {})]),
        ),
        (
            "<|channel|>commentary<|message|>Saving.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.save_all<|message|>{}",
            ("Saving.", [("save_all", {})]),
        ),
    ],
)
def test_harmony_channels(output, expected):
    spec = create_spec(render_prompt("gptoss", [QUESTION]), create_tools())
    assert parse_output(spec, HARMONY_REASONING + output) == ("Hm.", *expected)


@pytest.mark.parametrize("tools", [None, create_tools()])
@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("gptoss", HARMONY_REASONING + "<|channel|>final<|message|>"),
        ("gemma4_v10", "<|channel>thought\nHm.\n<channel|>"),
        ("glm4moe", "\n<think>Hm.</think>\n"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]"),
    ],
)
def test_output_format_applies_after_reasoning(name, prefix, tools):
    output_format = OutputFormat("json_schema", '{"type": "array"}', "response_format")
    spec = create_spec(render_prompt(name, [QUESTION]), tools, output_format)
    answer = '["<|end|><|start|>assistant", "<tool_call>"]'
    assert parse_output(spec, prefix + answer) == ("Hm.", answer, [])
    assert not is_accepted(spec, prefix + "text")


def test_harmony_reasoning_is_closed_in_prompt_when_disabled():
    prompt = render_prompt("gptoss", [QUESTION], enable_thinking=False)
    assert prompt.text.endswith(HARMONY_REASONING.replace("Hm.", ""))
    assert prompt.reasoning_state is ReasoningState.CLOSED
    output = "<|channel|>final <|constrain|>json<|message|>Done."
    assert parse_in_chunks(create_spec(prompt, None), output, 1) == ("", "Done.", [])


@pytest.mark.parametrize("enable_thinking", [False, True])
def test_forced_call_follows_a_thought_only_if_reasoning_is_enabled(enable_thinking):
    """The template of Gemma 4's E models does not close the channel in the prompt."""
    tools = ToolOptions([Tool("f", None, "{}")], ["f"], required=True, parallel=False)
    variables = json.dumps({"enable_thinking": enable_thinking})
    renderer = ChatRenderer(ChatTemplate(read_template("gemma4_v5"), {}), load_tokenizer())
    spec = create_spec(renderer.render(Conversation([QUESTION], tools, variables)), tools)
    call = "<|tool_call>call:f{}<tool_call|>"
    assert parse_output(spec, call) == ("", "", [("f", {})])
    assert is_accepted(spec, f"<|channel>thought\nHm.<channel|>{call}") == enable_thinking


def test_harmony_prefill_continues_final_channel():
    messages = [QUESTION, ChatMessage("assistant", "It is")]
    prompt = render_prompt("gptoss", messages, continue_final_message=True)
    assert prompt.text.endswith("<|start|>assistant<|channel|>final<|message|>It is")
    assert parse_output(create_spec(prompt, create_tools()), " done.") == ("", " done.", [])


def test_bracket_reasoning_is_replayed_if_template_reads_only_content():
    source = "[THINK][/THINK]{% for message in messages %}|{{ message.content }}{% endfor %}"
    renderer = ChatRenderer(ChatTemplate(source, {}), load_tokenizer())
    messages = [QUESTION, ChatMessage("assistant", "Done.", reasoning="Hm."), QUESTION]
    assert "|[THINK]Hm.[/THINK]Done.|" in renderer.render(Conversation(messages)).text


@pytest.mark.parametrize(("name", "tag"), [("gemma4_v10", '<|"|>'), ("lfm2", "<|tool_call_end|>")])
def test_control_token_in_earlier_arguments_is_plain_text(tmp_path, name, tag):
    tag_id = save_tokenizer(tmp_path, [tag]).token_to_id(tag)
    template = ChatTemplate(read_template(name), {})
    tokenizer = Tokenizer(tmp_path, template.collect_markup())

    def count_tags(text):
        history = build_history([("save", {"text": text})])
        [call] = history[1].tool_calls
        call.arguments = call.arguments.replace("<", r"\u003c")
        prompt = ChatRenderer(template, tokenizer).render(Conversation(history))
        return tokenizer.encode([prompt.text], add_special_tokens=False)[0].count(tag_id)

    assert count_tags(tag) == count_tags("text") > 0
