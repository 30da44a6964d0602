import json

import anthropic
import pydantic
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.scripted_model import FUNCTIONS, WEATHER_CALLS

TOOLS = [
    {"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS
]
THINKING = {"type": "enabled", "budget_tokens": 50}
GENERATION_ONLY_FIELDS = {"max_tokens", "stop_sequences"}


@pytest.fixture
def messages(server):
    return server.anthropic.messages


def make_request(content, **options):
    history = [{"role": "user", "content": content}]
    return {"model": "scripted", "messages": history, "max_tokens": 100} | options


def dump_blocks(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


@pytest.mark.parametrize(
    ("options", "block_types", "reason"),
    [
        (make_request("greet"), ["text"], "end_turn"),
        (make_request("greet", max_tokens=1), ["text"], "max_tokens"),
        (make_request("greet", stop_sequences=["x", ", friend"]), ["text"], "stop_sequence"),
        (make_request("think", thinking=THINKING), ["thinking", "text"], "end_turn"),
        (make_request("think"), ["text"], "end_turn"),
        (make_request("weather", tools=TOOLS), ["text", "tool_use", "tool_use"], "tool_use"),
    ],
)
def test_stream_matches_non_streamed_message(messages, options, block_types, reason):
    non_streamed = messages.create(**options)
    assert ([block.type for block in non_streamed.content], non_streamed.stop_reason) == (
        block_types,
        reason,
    )
    assert non_streamed.stop_sequence == (", friend" if reason == "stop_sequence" else None)
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert (dump_blocks(streamed), streamed.stop_reason) == (dump_blocks(non_streamed), reason)
    assert streamed.usage.output_tokens == non_streamed.usage.output_tokens

    counted = messages.count_tokens(
        **{k: options[k] for k in options.keys() - GENERATION_ONLY_FIELDS}
    )
    assert (
        streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == counted.input_tokens
    )


def test_tool_results_continue_conversation(messages):
    options = make_request("weather", tools=TOOLS, system=[{"type": "text", "text": "Be brief."}])
    first = messages.create(**options)
    tool_uses = first.content[1:]
    assert [(use.name, use.input) for use in tool_uses] == [
        (name, json.loads(arguments)) for name, arguments in WEATHER_CALLS
    ]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "ok"} for use in tool_uses]
    options["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    assert messages.create(**options).content[0].text == "The result came back."


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "tool", "name": "clock"}, ["clock"]),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["weather"]),
        ({"type": "none"}, []),
    ],
)
def test_tool_choice_restricts_calls(messages, choice, names):
    response = messages.create(**make_request("weather", tools=TOOLS, tool_choice=choice))
    assert [block.name for block in response.content if block.type == "tool_use"] == names


def test_budget_tokens_limits_reasoning(messages):
    response = messages.create(**make_request("long_reasoning", thinking=THINKING))
    assert response.stop_reason == "end_turn"
    assert response.content[0].thinking.count("and round") in (24, 25)


def test_final_assistant_message_is_continued(messages):
    history = [
        {"role": "user", "content": "Count to ten."},
        {"role": "assistant", "content": "One, two, three,"},
    ]
    response = messages.create(
        model=SMALL_MODEL, messages=history, max_tokens=1, extra_body={"temperature": 0}
    )
    assert response.content[0].text == " four"


def test_sdk_parses_structured_output(messages):
    class Location(pydantic.BaseModel):
        city: str

    assert messages.parse(
        **make_request("json"), output_format=Location
    ).parsed_output.city.endswith("Bergen")


def test_errors_use_anthropic_format(messages):
    with pytest.raises(anthropic.NotFoundError) as caught:
        messages.create(**make_request("greet", model="absent"))
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "not_found_error"
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:1/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="--image-hosts"):
        messages.create(**make_request([image]))
    with pytest.raises(anthropic.BadRequestError, match="define the tool"):
        messages.create(**make_request("a", tools=[{"type": "bash_20250124", "name": "bash"}]))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("thread", {"type": "create"}),
        ("thread", {"type": "continue", "previous_message_id": "msg_1"}),
        ("compaction", {"type": "summarize"}),
        ("context_management", {"edits": [{"type": "compact_20260112"}]}),
    ],
)
def test_fields_that_replace_history_are_rejected(server, field, value):
    with pytest.raises(anthropic.BadRequestError, match=field):
        server.anthropic.beta.messages.create(**make_request("greet"), **{field: value})


def test_context_edit_that_keeps_history_is_accepted(server):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    response = server.http.post(
        "/v1/messages", json=make_request("greet", context_management=edits)
    )
    assert response.json()["content"][0]["text"].startswith("Hello")


def test_sdk_lists_models(server):
    assert SMALL_MODEL in [model.id for model in server.anthropic.models.list()]
