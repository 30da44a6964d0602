"""Schema keywords that are checked after generation, through a server."""

import json

import openai
import pytest

from tests.support.scripted_model import FUNCTIONS, WEATHER_CALLS
from tests.support.server import assert_error

PATH = "/v1/chat/completions"


def make_schema(excluded_prefix):
    """Return a schema with a lookahead, which no grammar can enforce."""
    city = {"type": "string", "pattern": f"^(?!{excluded_prefix})"}
    return {"type": "object", "properties": {"city": city}, "required": ["city"]}


def make_request(script, **fields):
    messages = [{"role": "user", "content": script}]
    return {"model": "scripted", "messages": messages, "temperature": 0} | fields


def make_tool_request(excluded_prefix, strict):
    weather = {"name": "weather", "parameters": make_schema(excluded_prefix), "strict": strict}
    tools = [{"type": "function", "function": item} for item in (weather, FUNCTIONS[1])]
    return make_request("weather", tools=tools)


def make_format_request(excluded_prefix, **fields):
    json_schema = {"name": "answer", "schema": make_schema(excluded_prefix)}
    response_format = {"type": "json_schema", "json_schema": json_schema}
    return make_request("json", response_format=response_format, **fields)


@pytest.mark.parametrize(("excluded_prefix", "strict"), [("Rome", True), ("Oslo", False)])
def test_calls_are_returned_if_valid_or_not_strict(client, excluded_prefix, strict):
    response = client.chat.completions.create(**make_tool_request(excluded_prefix, strict), n=2)
    for choice in response.choices:
        calls = [
            (item.function.name, item.function.arguments) for item in choice.message.tool_calls
        ]
        assert (calls, choice.finish_reason) == (WEATHER_CALLS, "tool_calls")


def test_invalid_strict_call_is_not_followed_by_any_event_but_the_error(client):
    chunks = []
    with pytest.raises(openai.APIError, match="violates 'pattern' at #/properties/city"):
        chunks.extend(
            client.chat.completions.create(**make_tool_request("Oslo", True), stream=True)
        )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert {call.index for choice in choices for call in choice.delta.tool_calls or ()} == {0}
    assert not any(choice.finish_reason for choice in choices)


def test_answer_is_validated_unless_truncated(server):
    [choice] = server.client.chat.completions.create(**make_format_request("Rome")).choices
    assert json.loads(choice.message.content) == {"city": "<tool_call> Bergen"}
    assert_error(
        server.http.post(PATH, json=make_format_request("<tool")),
        400,
        code="output_validation_failed",
        param="response_format",
        message_part="the value at #/city violates 'pattern' at #/properties/city",
    )
    truncated = server.client.chat.completions.create(**make_format_request("<tool", max_tokens=1))
    assert truncated.choices[0].finish_reason == "length"


def test_invalid_pattern_is_rejected_before_generation(server):
    response = server.http.post(PATH, json=make_format_request("[z-a]", stream=True))
    assert_error(
        response, 400, code="invalid_schema", message_part="'pattern' at #/properties/city"
    )
