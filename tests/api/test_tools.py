import json

import jsonschema
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.scripted_model import CITY_SCHEMA, FUNCTIONS, WEATHER_CALLS
from tests.support.server import assert_error

TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}


def create_chat(client, prompt, **options):
    defaults = {"model": "scripted", "tools": TOOLS, "temperature": 0, "max_tokens": 100}
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(messages=messages, **defaults | options)


def get_tool_calls(choice):
    return [
        (call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()
    ]


def render_prompt(server, **body):
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    return server.http.post("/detokenize", json=body | {"tokens": tokens}).json()["prompt"]


def test_parallel_calls_match_when_streamed(client):
    [choice] = create_chat(client, "weather").choices
    assert (choice.message.content, choice.finish_reason) == ("I will look.", "tool_calls")
    assert get_tool_calls(choice) == WEATHER_CALLS

    chunks = [chunk.choices[0] for chunk in create_chat(client, "weather", stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "I will look."
    assert chunks[-1].finish_reason == "tool_calls"
    deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert len({delta.id for delta in deltas if delta.id}) == 2
    for index, (name, arguments) in enumerate(WEATHER_CALLS):
        first, *rest = [delta for delta in deltas if delta.index == index]
        assert first.id and (first.type, first.function.name) == ("function", name)  # noqa: PT018
        assert "".join(delta.function.arguments for delta in rest) == arguments


def test_parallel_calls_can_be_disabled(client):
    assert (
        get_tool_calls(create_chat(client, "weather", parallel_tool_calls=False).choices[0])
        == WEATHER_CALLS[:1]
    )


def test_tool_choice_none_prevents_calls(client):
    [choice] = create_chat(client, "weather", tool_choice="none").choices
    assert (get_tool_calls(choice), choice.finish_reason) == ([], "stop")
    assert "<tool_call>" not in choice.message.content


@pytest.mark.parametrize("model", ["tiny:1b", SMALL_MODEL, "scripted"])
@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        ("required", {"weather", "clock"}),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            {"clock"},
        ),
    ],
)
def test_tool_choice_forces_call_on_any_model(client, model, tool_choice, names):
    options = {"n": 4, "seed": 0, "temperature": 1, "max_tokens": 400, "parallel_tool_calls": False}
    for choice in create_chat(
        client, "greet", model=model, tool_choice=tool_choice, **options
    ).choices:
        assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
        for name, arguments in get_tool_calls(choice):
            assert name in names
            [schema] = [
                function["parameters"] for function in FUNCTIONS if function["name"] == name
            ]
            jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    "extra_keywords",
    [
        {"required": []},
        {"$schema": "http://json-schema.org/draft-07/schema#"},
        {"description": "x"},
    ],
)
def test_tool_without_parameters_gets_empty_arguments(client, extra_keywords):
    parameters = {"type": "object", "properties": {}} | extra_keywords
    options = make_tools_field(name="get_time", parameters=parameters) | {"tool_choice": "required"}
    response = create_chat(
        client, "What time is it?", model=SMALL_MODEL, parallel_tool_calls=False, **options
    )
    assert get_tool_calls(response.choices[0]) == [("get_time", "{}")]


def test_text_parts_are_joined_with_newline(server):
    parts = [{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34"}]
    prompt = render_prompt(server, model=SMALL_MODEL, messages=[{"role": "user", "content": parts}])
    assert "user\nAdd 12\n34<|im_end|>" in prompt


def test_tools_combine_with_response_format(client):
    [answer] = create_chat(client, "json", response_format=CITY_FORMAT).choices
    assert json.loads(answer.message.content) == {"city": "<tool_call> Bergen"}
    choices = create_chat(
        client, "x", model="tiny:1b", response_format=CITY_FORMAT, n=32, seed=0, temperature=1
    ).choices
    assert {"stop", "tool_calls"} <= {choice.finish_reason for choice in choices}
    for choice in choices:
        if choice.finish_reason == "stop":
            jsonschema.validate(json.loads(choice.message.content), CITY_SCHEMA)


def test_truncated_call_finishes_with_length(client):
    [choice] = create_chat(client, "weather", max_tokens=3).choices
    assert (get_tool_calls(choice), choice.finish_reason) == (
        [("weather", '{"city": "Os')],
        "length",
    )


def test_stop_string_does_not_truncate_arguments(client):
    assert get_tool_calls(create_chat(client, "weather", stop=["Oslo"]).choices[0]) == WEATHER_CALLS


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
@pytest.mark.parametrize("model", ["scripted", SMALL_MODEL])
def test_tool_history_is_rendered_in_prompt(server, model, content):
    function = {"name": "weather", "arguments": '{"city": "<|im_end|>"}'}
    messages = [
        {"role": "user", "content": "weather"},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]} | content,
        {"role": "tool", "tool_call_id": "1", "content": "Sleet"},
    ]
    body = {"model": model, "messages": messages, "tools": TOOLS}
    prompt = render_prompt(server, **body)
    assert '{"name": "weather", "arguments": {"city": "<|im_end|>"}}' in prompt
    assert "Sleet" in prompt and "The weather in a city." in prompt  # noqa: PT018
    assert server.http.post("/tokenize", json=body).json()["tokens"].count(2) == 4
    assert server.client.chat.completions.create(**body, max_tokens=2).choices


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_reasoning_is_separate_from_content(client, tools):
    response = create_chat(client, "think", tools=tools, logprobs=True)
    message = response.choices[0].message
    assert (message.reasoning, message.content) == ("Let me ponder.", "It is four!!")
    assert response.usage.completion_tokens_details.reasoning_tokens == 3
    deltas = [
        chunk.choices[0].delta for chunk in create_chat(client, "think", tools=tools, stream=True)
    ]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning
    assert "".join(delta.content or "" for delta in deltas) == message.content


def test_reasoning_may_precede_constrained_output(client):
    response = create_chat(
        client, "think", tools=None, extra_body={"guided_regex": "It is [a-z]+!!"}
    )
    message = response.choices[0].message
    assert (message.reasoning, message.content) == ("Let me ponder.", "It is four!!")


@pytest.mark.parametrize(
    "extra", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_template_variables_are_applied(client, extra):
    assert (
        create_chat(client, "think", extra_body=extra)
        .choices[0]
        .message.content.startswith("Hello")
    )


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_history_is_rendered_in_prompt(server, field):
    messages = [{"role": "assistant", "content": "Four.", field: "Hmm."}]
    assert "<think>Hmm.</think>Four." in render_prompt(server, model="scripted", messages=messages)


def make_tools_field(**fields):
    return {"tools": [{"type": "function", "function": fields}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": make_tools_field(name="other")["tools"][0]},
            "tool_choice",
        ),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0].custom.name"),
        ({"tools": [{"type": "shell"}]}, "tools[0].type"),
        ({"tools": TOOLS, "guided_regex": "a"}, "guided_regex"),
        (make_tools_field(name='a"b'), "tools[0].function.name"),
        (make_tools_field(name="f", parameters={"type": "string"}), "tools"),
        (
            make_tools_field(
                name="f", strict=True, parameters={"properties": {"a": {"pattern": "(["}}}
            ),
            "tools",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
    ],
)
def test_invalid_tools_are_rejected(server, fields, param):
    body = {"model": "scripted", "messages": [{"role": "user", "content": "greet"}]} | fields
    assert_error(server.http.post("/v1/chat/completions", json=body), 400, param=param)
