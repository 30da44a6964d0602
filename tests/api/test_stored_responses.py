import base64

import openai
import pytest

from tests.support.scripted_model import FUNCTIONS
from tests.support.server import assert_error, start_server, wait_until

TOOLS = [{"type": "function"} | function for function in FUNCTIONS]


def make_message(text, role="user"):
    return {"role": role, "content": text}


def count_tokens(client, items, model="scripted", **options):
    return client.responses.input_tokens.count(model=model, input=items, **options).input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_response_can_be_retrieved_until_deleted(client, stream):
    result = client.responses.create(model="scripted", input="think", top_logprobs=1, stream=stream)
    created = list(result)[-1].response if stream else result
    assert created.store is True
    assert client.responses.retrieve(created.id) == created
    client.responses.delete(created.id)
    for call in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            call(created.id)


def test_items_of_cancelled_stream_can_be_referenced(server, client):
    with client.responses.create(model="scripted", input="forever", stream=True) as events:
        response_id = next(events).response.id
        item_id = next(event.item_id for event in events if event.type.endswith(".delta"))
    wait_until(lambda: server.http.get(f"/v1/responses/{response_id}").is_success)
    stored = client.responses.retrieve(response_id)
    assert (stored.status, stored.output[0].status) == ("cancelled", "incomplete")
    assert count_tokens(client, [{"id": item_id}]) == count_tokens(client, stored.output)


def test_store_false_stores_nothing(client):
    created = client.responses.create(model="scripted", input="greet", store=False)
    assert created.store is False
    with pytest.raises(openai.BadRequestError, match="Previous response"):
        client.responses.create(model="scripted", input="a", previous_response_id=created.id)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        count_tokens(client, [{"type": "item_reference", "id": created.output[0].id}])


def test_previous_response_and_references_equal_resent_conversation(client):
    options = {"model": "scripted", "tools": TOOLS}
    first = client.responses.create(input="weather", instructions="Not inherited.", **options)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        for call in first.output[1:]
    ]
    second = client.responses.create(input=results, previous_response_id=first.id, **options)
    assert (second.output_text, second.previous_response_id) == ("The result came back.", first.id)
    history = [make_message("weather"), *first.output, *results]
    assert second.usage.input_tokens == count_tokens(client, history, tools=TOOLS)
    [question] = client.responses.input_items.list(first.id)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    referenced = [{"id": question.id}, *references, *results]
    assert second.usage.input_tokens == count_tokens(client, referenced, tools=TOOLS)

    client.responses.delete(first.id)  # The second response has its own copy of the conversation.
    third = client.responses.create(input="greet", previous_response_id=second.id, **options)
    history += [*second.output, make_message("greet")]
    assert third.usage.input_tokens == count_tokens(client, history, tools=TOOLS)


def test_input_items_are_paginated_in_both_orders(client):
    first = client.responses.create(model="scripted", input="think")
    items = [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", "id": "same"},
        {"type": "function_call_output", "call_id": "c", "output": "ok", "id": "same"},
        make_message("Done.", "assistant"),
        make_message("greet"),
    ]
    second = client.responses.create(model="scripted", input=items, previous_response_id=first.id)
    listed = list(client.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.type for item in listed] == [
        *("message", "reasoning", "message"),
        *("function_call", "function_call_output", "message", "message"),
    ]
    assert (listed[0].content[0].text, listed[2].id) == ("think", first.output[1].id)
    assert list(client.responses.input_items.list(second.id, limit=3)) == listed[::-1]


def test_conversation_keeps_text_of_deleted_and_inline_files(client):
    file = client.files.create(file=("a.txt", b"word " * 50), purpose="user_data")
    inline = {"filename": "b.txt", "file_data": base64.b64encode(b"text " * 50).decode()}
    parts = [{"type": "input_file", "file_id": file.id}, {"type": "input_file"} | inline]
    first = client.responses.create(
        model="tiny:1b", input=[make_message(parts)], max_output_tokens=1
    )
    history = [make_message(parts), *first.output, make_message("b")]
    expected = count_tokens(client, history, "tiny:1b")
    client.files.delete(file.id)
    assert count_tokens(client, "b", "tiny:1b", previous_response_id=first.id) == expected


def test_repeated_references_cannot_exceed_body_limit(server, client):
    items = [make_message("word " * 200_000), make_message("a", "assistant"), make_message("greet")]
    first = client.responses.create(model="scripted", input=items, truncation="auto")
    large_item = client.responses.input_items.list(first.id, order="asc", limit=1).data[0]
    assert large_item.content[0].text == items[0]["content"]  # It spans several chunks.
    body = {"model": "scripted", "input": [{"id": large_item.id}] * 9}
    assert_error(server.http.post("/v1/responses", json=body), 413, message_part="referenced")


def test_truncation_drops_oldest_messages_and_keeps_cached_prefix(client):
    def create_response(items):
        options = {"truncation": "auto", "max_output_tokens": 1, "instructions": "Be brief."}
        return client.responses.create(model="tiny:1b", input=items, **options).usage

    history = [
        make_message(f"{index} " + "word " * 20, ["user", "assistant"][index % 2])
        for index in range(121)
    ]
    assert create_response(history[:3]).input_tokens == count_tokens(
        client, history[:3], "tiny:1b", instructions="Be brief."
    )
    usages = [create_response(history[:end]) for end in range(111, 122, 2)]
    suffix_counts = [
        count_tokens(client, history[start:], "tiny:1b", instructions="Be brief.")
        for start in range(84, 100)
    ]
    assert usages[-1].input_tokens in suffix_counts
    assert sum(usage.input_tokens_details.cached_tokens > 600 for usage in usages) >= 3
    with pytest.raises(openai.BadRequestError, match="too long"):
        create_response([*history, make_message("word " * 1100)])


def test_truncation_keeps_question_and_whole_tool_turns(client):
    def make_turn(index):
        call = {"type": "function_call", "call_id": f"c{index}", "name": "f", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": f"c{index}", "output": "word " * 500}
        return [call, result]

    question = make_message("Read the files.")
    history = [question, *make_turn(0), *make_turn(1), *make_turn(2)]
    expected = count_tokens(client, [question, *make_turn(2)], "tiny:1b")
    assert count_tokens(client, history, "tiny:1b", truncation="auto") == expected


def test_responses_are_private_and_survive_restart_with_storage_off(scripted_model, tmp_path):
    arguments, env = (
        (f"m={scripted_model}", "--response-quota-mib", "1"),
        {"TIERCEL_HOME": str(tmp_path)},
    )
    with start_server(*arguments, env=env) as server:
        owner_key = server.create_key()
        owner = server.client.with_options(api_key=owner_key)
        other = server.client.with_options(api_key=server.create_key())
        created = owner.responses.create(model="m", input="greet")
        responses = other.responses
        for call in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                call(created.id)
        with pytest.raises(openai.NotFoundError):
            responses.create(model="m", input=[{"id": created.output[0].id}])
        with pytest.raises(openai.BadRequestError):
            responses.create(model="m", input="a", previous_response_id=created.id)
        oversized = owner.responses.create(model="m", input="greet", metadata={"a": "b" * 2**20})
        assert (oversized.status, oversized.store) == ("completed", False)

    with start_server(*arguments, "--no-store-responses", env=env) as server:
        owner = server.client.with_options(api_key=owner_key)
        assert owner.responses.retrieve(created.id) == created
        unstored = owner.responses.create(model="m", input="greet")
        assert unstored.store is False
        with pytest.raises(openai.BadRequestError, match="does not store responses"):
            owner.responses.create(model="m", input="a", previous_response_id=unstored.id)
        with pytest.raises(openai.BadRequestError, match="turned off"):
            owner.responses.create(model="m", input="a", store=True)
