import json

import pydantic
import pytest
from openai.types.beta.realtime import RealtimeServerEvent as BetaEvent
from openai.types.realtime import RealtimeServerEvent
from websockets import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.models import SMALL_MODEL
from tests.support.scripted_model import FUNCTIONS, WEATHER_CALLS
from tests.support.server import assert_error

TOOLS = [{"type": "function"} | function for function in FUNCTIONS]
EVENT_ADAPTER = pydantic.TypeAdapter(RealtimeServerEvent)


def receive_until(connection, event_type, adapter=EVENT_ADAPTER):
    """Return the events up to one of `event_type`, each validated against the SDK's types."""
    events = [adapter.validate_json(connection.recv_bytes())]
    while events[-1].type != event_type:
        assert events[-1].type != "error", events[-1]
        events.append(adapter.validate_json(connection.recv_bytes()))
    return events


def make_message(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def request_response(connection, text, **response):
    connection.conversation.item.create(item=make_message(text))
    connection.response.create(response=response)


@pytest.fixture
def connection(client):
    with client.realtime.connect(model="scripted") as opened:
        receive_until(opened, "session.created")
        yield opened


def test_responses_are_added_to_conversation(client):
    with client.realtime.connect(model=SMALL_MODEL) as connection:
        session = {"type": "realtime", "instructions": "Be brief.", "max_output_tokens": 12}
        connection.session.update(session=session)
        connection.session.update(session={"type": "realtime", "temperature": 0})
        receive_until(connection, "session.updated")
        assert receive_until(connection, "session.updated")[-1].session.instructions == "Be brief."
        messages = [{"role": "system", "content": "Be brief."}]
        for question in ("What is the capital of France?", "And of Italy?"):
            request_response(connection, question)
            events = receive_until(connection, "response.done")
            text = "".join(
                event.delta for event in events if event.type == "response.output_text.delta"
            )
            messages.append({"role": "user", "content": question})
            chat = client.chat.completions.create(
                model=SMALL_MODEL, messages=messages, temperature=0, max_tokens=12
            )
            done = events[-1].response
            assert text == done.output[0].content[0].text == chat.choices[0].message.content
            assert done.usage.total_tokens == chat.usage.total_tokens
            messages.append({"role": "assistant", "content": text})


def test_tool_results_continue_conversation(connection):
    request_response(connection, "weather", tools=TOOLS)
    events = receive_until(connection, "response.done")
    calls = [event for event in events if event.type == "response.function_call_arguments.done"]
    assert [(call.name, call.arguments) for call in calls] == WEATHER_CALLS
    assert [call.output_index for call in calls] == [1, 2]
    for call in calls:
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        connection.conversation.item.create(item=result)
    connection.response.create()
    [item] = receive_until(connection, "response.done")[-1].response.output
    assert item.content[0].text == "The result came back."


def test_cancel_ends_response_and_keeps_partial_item(connection):
    request_response(connection, "forever")
    receive_until(connection, "response.output_text.delta")
    connection.response.create()
    assert (
        receive_until(connection, "error")[-1].error.code
        == "conversation_already_has_active_response"
    )
    connection.response.cancel()
    done = receive_until(connection, "response.done")[-1].response
    assert (done.status, done.output[0].status) == ("cancelled", "incomplete")
    connection.conversation.item.retrieve(item_id=done.output[0].id)
    assert receive_until(connection, "conversation.item.retrieved")[-1].item == done.output[0]
    connection.conversation.item.delete(item_id=done.output[0].id)
    request_response(connection, "think")
    [item] = receive_until(connection, "response.done")[-1].response.output
    assert item.content[0].text == "It is four!!"


def test_item_insertion_and_out_of_band_response(connection):
    connection.conversation.item.create(item=make_message("greet") | {"id": "a"})
    connection.conversation.item.create(item=make_message("think"), previous_item_id="root")
    out_of_band = {
        "conversation": "none",
        "input": [make_message("result")],
        "metadata": {"k": "v"},
    }
    connection.response.create(response=out_of_band)
    done = receive_until(connection, "response.done")[-1].response
    assert (done.output[0].content[0].text, done.metadata) == ("The result came back.", {"k": "v"})
    connection.response.create()
    events = receive_until(connection, "response.done")
    assert events[-1].response.output[0].content[0].text.startswith("Hello")
    assert [
        event.previous_item_id for event in events if event.type == "conversation.item.added"
    ] == ["a"]


@pytest.mark.parametrize(
    ("event", "message_part"),
    [
        ({"type": "nonsense"}, "Unknown event type"),
        ({"type": "input_audio_buffer.append", "audio": ""}, "audio is not supported"),
        ({"type": "session.update", "session": {"output_modalities": ["audio"]}}, "text only"),
        ({"type": "session.update", "session": {"tool_choice": "required"}}, "no tool"),
        ({"type": "session.update", "session": {"instructions": 3}}, "session.instructions"),
        ({"type": "conversation.item.create"}, "'item' is required"),
        ({"type": "conversation.item.delete", "item_id": "absent"}, "no item"),
        ({"type": "response.cancel"}, "in progress"),
        ({"type": "response.create", "response": {"instructions": "a " * 40_000}}, "context"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_event_leaves_socket_open(connection, event, message_part):
    connection.send(event | {"event_id": "mine"})
    [error_event] = receive_until(connection, "error")
    assert message_part in error_event.error.message
    assert error_event.error.event_id == "mine"
    request_response(connection, "greet")
    assert receive_until(connection, "response.done")[-1].response.status == "completed"


def test_beta_protocol_uses_beta_event_names(server):
    # The beta client uses TLS by default.
    client = server.client.with_options(websocket_base_url=f"ws://127.0.0.1:{server.port}/v1")
    with client.beta.realtime.connect(model="scripted") as connection:
        assert connection.recv().session.modalities == ["text"]
        request_response(connection, "greet", max_response_output_tokens=2)
        events = receive_until(connection, "response.done", pydantic.TypeAdapter(BetaEvent))
    assert events[0].type == "conversation.item.created"
    assert [event.text for event in events if event.type == "response.text.done"] == [
        "Hello there, fri"
    ]
    assert events[-1].response.status == "incomplete"


def test_websocket_handshake_ping_and_size_limit(server):
    url = f"ws://127.0.0.1:{server.port}/v1/realtime"
    assert_error(server.http.get("/v1/realtime?model=scripted"), 426)
    for query, origin, status in [("x", None, 404), ("scripted", "https://page.example", 403)]:
        with pytest.raises(InvalidStatus, match=str(status)):
            connect(f"{url}?model={query}", origin=origin, proxy=None)
    with connect(f"{url}?model=scripted", proxy=None) as socket:
        socket.recv()
        assert socket.ping().wait(10)
        socket.send(["{not ", "JSON"])
        assert "not valid JSON" in json.loads(socket.recv())["error"]["message"]
        socket.send("x" * (8 * 2**20 + 1))
        with pytest.raises(ConnectionClosed, match="1009"):
            socket.recv()
