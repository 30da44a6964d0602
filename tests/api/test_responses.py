import json

import pydantic
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.scripted_model import FUNCTIONS, WEATHER_CALLS
from tests.support.server import assert_error

TOOLS = [{"type": "function"} | function for function in FUNCTIONS]


def dump_output_without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize(
    ("prompt", "item_types"),
    [
        ("greet", ["message"]),
        ("think", ["reasoning", "message"]),
        ("weather", ["message", "function_call", "function_call"]),
    ],
)
def test_stream_matches_non_streamed_response(client, prompt, item_types):
    options = {"model": "scripted", "input": prompt, "tools": TOOLS, "top_logprobs": 2}
    non_streamed = client.responses.create(**options)
    assert ([item.type for item in non_streamed.output], non_streamed.status) == (
        item_types,
        "completed",
    )

    events = list(client.responses.create(**options, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    final = events[-1].response
    assert dump_output_without_ids(final) == dump_output_without_ids(non_streamed)
    assert [
        event.item for event in events if event.type == "response.output_item.done"
    ] == final.output
    for item in final.output:
        deltas = [
            event.delta
            for event in events
            if event.type.endswith(".delta") and event.item_id == item.id
        ]
        assert "".join(deltas) == (getattr(item, "arguments", None) or item.content[0].text)
    with client.responses.stream(**options) as stream:
        assert stream.get_final_response().output_text == non_streamed.output_text


def test_tool_results_continue_conversation(client):
    history = [{"role": "user", "content": [{"type": "input_text", "text": "weather"}]}]
    first = client.responses.create(model="scripted", input=history, tools=TOOLS, store=False)
    calls = first.output[1:]
    assert [(call.name, call.arguments) for call in calls] == WEATHER_CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls
    ]
    history += [*first.output, *results]
    second = client.responses.create(model="scripted", input=history, tools=TOOLS)
    assert second.output_text == "The result came back."
    counted = client.responses.input_tokens.count(model="scripted", input=history, tools=TOOLS)
    assert counted.input_tokens == second.usage.input_tokens


def test_output_matches_chat_completion(client):
    options = {"model": SMALL_MODEL, "seed": 3, "temperature": 1}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    chat = client.chat.completions.create(messages=messages, max_tokens=5, **options)
    response = client.responses.create(
        instructions="Be brief.", input="Why?", max_output_tokens=5, extra_body=options
    )
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.total_tokens == chat.usage.total_tokens


def test_structured_output_and_named_tool_choice_are_applied(client):
    class Location(pydantic.BaseModel):
        city: str

    parsed = client.responses.parse(model="scripted", input="json", text_format=Location)
    assert parsed.output_parsed == Location(city="<tool_call> Bergen")
    choice = {"type": "function", "name": "clock"}
    options = {"tools": TOOLS, "tool_choice": choice}
    forced = client.responses.create(model=SMALL_MODEL, input="Hi", temperature=0, **options)
    assert [(item.name, json.loads(item.arguments)) for item in forced.output] == [("clock", {})]


@pytest.mark.parametrize(
    ("fields", "param", "message_part"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not found"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0].type", "a function or a custom tool"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, None, "required"),
        ({"input": "word " * 2000}, "input", "maximum context length"),
        ({"input": []}, "input", "required"),
    ],
)
def test_unsupported_or_invalid_field_is_rejected(server, fields, param, message_part):
    response = server.http.post("/v1/responses", json={"model": "tiny:1b", "input": "a"} | fields)
    assert_error(response, 400, param=param, message_part=message_part)
