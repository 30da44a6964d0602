"""LocalRunner and LLM against a real server."""

import base64
import json

import msgspec
import pytest

from tests.support.models import EMBEDDING_MODEL, RERANKER_MODEL, load_reference_tokenizer
from tests.support.scripted_model import CITY_SCHEMA, FUNCTIONS, WEATHER_CALLS
from tiercel import LLM, RequestError
from tiercel.offline.runner import LocalRunner
from tiercel.settings import Settings

PROMPTS = [f"Text number {index}: " + "word " * (index * 17) for index in range(5)]
MESSAGES = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def create_runner(model):
    return LocalRunner(
        msgspec.structs.replace(Settings.from_environment(), models=model, threads=1)
    )


def remove_varying_fields(value):
    if isinstance(value, list):
        return list(map(remove_varying_fields, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "created_at", "cached_tokens")
    return {key: remove_varying_fields(item) for key, item in value.items() if key not in varying}


def assert_same_responses(server, model, requests):
    name = model.partition("=")[0]
    bodies = [(path, {"model": name} | body) for path, body in requests]
    with create_runner(model) as runner:
        lines = ((i, path, json.dumps(body).encode()) for i, (path, body) in enumerate(bodies))
        results = dict(runner.run_requests(lines))
    for index, (path, body) in enumerate(bodies):
        expected = server.http.post(path, json=body).raise_for_status().json()
        actual = json.loads(msgspec.json.encode(results[index]))
        assert remove_varying_fields(actual) == remove_varying_fields(expected)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, threads=1) as llm:
        yield llm


def test_generation_responses_equal_server_responses(server, tiny_model):
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
    document = {"filename": "a.txt", "file_data": base64.b64encode(b"Some notes").decode()}
    file_message = {"role": "user", "content": [{"type": "file", "file": document}]}
    chat = {"messages": MESSAGES, "seed": 2, "max_tokens": 12}
    requests = [
        ("/v1/completions", {"prompt": PROMPTS[:2], "n": 2, "seed": 1, "logprobs": 2}),
        ("/v1/chat/completions", chat | {"logprobs": True, "response_format": schema}),
        ("/v1/chat/completions", chat | {"messages": [file_message]}),
        ("/v1/responses", {"input": "Hi", "seed": 3, "max_output_tokens": 5, "store": False}),
    ]
    assert_same_responses(server, f"tiny:1b={tiny_model}", requests)


def test_pooling_responses_equal_server_responses(server):
    embedding = {"input": PROMPTS[:3], "encoding_format": "base64"}
    assert_same_responses(server, EMBEDDING_MODEL, [("/v1/embeddings", embedding)])
    rerank = {"query": "number 1", "documents": PROMPTS[:3]}
    assert_same_responses(server, RERANKER_MODEL, [("/v1/rerank", rerank)])


def test_invalid_request_fails_alone(tiny_model):
    file_message = {"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}
    cases = [
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "is not loaded"),
        ("/v1/completions", {"prompt": "a", "version": "v2"}, 404, "no version"),
        ("/v1/completions", {"prompt": "a", "stream": True}, 400, "'stream'"),
        ("/v1/completions", {"prompt": "a " * 2000}, 400, "maximum context length"),
        ("/v1/chat/completions", {"messages": [file_message]}, 400, "needs a server"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, 400, "no stored"),
        ("/v1/audio", {}, 404, "endpoint"),
    ]
    lines = [(case[3], case[0], json.dumps({"model": "m"} | case[1]).encode()) for case in cases]
    lines.append(("valid", "/v1/completions", b'{"model": "m", "prompt": "a", "seed": 1}'))
    with create_runner(f"m={tiny_model}") as runner:
        results = dict(runner.run_requests(lines))
    assert results["valid"]["usage"]["completion_tokens"] == 16
    for _, _, status, message_part in cases:
        assert results[message_part].status == status
        assert message_part in results[message_part].message


def test_requests_are_read_as_capacity_frees_up(tiny_model):
    body = b'{"model": "m", "prompt": "a", "max_tokens": 1}'
    lines = iter([(index, "/v1/completions", body) for index in range(1000)])
    with create_runner(f"m={tiny_model}") as runner:
        next(runner.run_requests(lines))
    assert len(list(lines)) >= 1000 - 2 * 128


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 7, "top_p": 0.9, "n": 2}])
def test_generate_gives_server_tokens(server, llm, options):
    options = options | {"max_tokens": 10, "logprobs": 0}
    results = llm.generate(PROMPTS, **options)
    expected = server.client.completions.create(model="tiny:1b", prompt=PROMPTS, **options)
    choices = [choice for result in results for choice in result.choices]
    for choice, expected_choice in zip(choices, expected.choices, strict=True):
        assert choice.text == expected_choice.text
        assert choice.finish_reason == expected_choice.finish_reason
        logprobs = [entry["logprob"] for entry in choice.logprobs]
        assert logprobs == expected_choice.logprobs.token_logprobs
        assert load_reference_tokenizer().decode(choice.token_ids) == choice.text
    assert [result.prompt_token_ids for result in results] == load_reference_tokenizer()(
        PROMPTS
    ).input_ids
    assert sum(result.usage.completion_tokens for result in results) == (
        expected.usage.completion_tokens
    )


def test_chat_gives_server_reply(server, llm):
    options = {"seed": 1, "max_tokens": 10}
    expected = server.client.chat.completions.create(model="tiny:1b", messages=MESSAGES, **options)
    [result] = llm.chat(MESSAGES, **options)
    assert result.text == expected.choices[0].message.content
    assert result.usage.prompt_tokens == expected.usage.prompt_tokens
    results = llm.chat([MESSAGES, "Hello", {"messages": MESSAGES, "max_tokens": 3}], **options)
    assert [item.token_ids for item in results] == [result.token_ids] * 2 + [result.token_ids[:3]]


def test_chat_returns_reasoning_and_tool_calls(scripted_model):
    with LLM(scripted_model, threads=1) as llm:
        thought, called = llm.chat(["think", "weather"], tools=TOOLS, temperature=0)
        assert (thought.reasoning, thought.text) == ("Let me ponder.", "It is four!!")
        functions = [call["function"] for call in called.tool_calls]
        assert [(call["name"], call["arguments"]) for call in functions] == WEATHER_CALLS
        assert called.finish_reason == "tool_calls"
        tool_message = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "5"}
        [answer] = llm.chat([*MESSAGES, called.message, tool_message], tools=TOOLS, temperature=0)
        assert answer.text == "The result came back."
        [limited] = llm.chat("long_reasoning", thinking_token_budget=3, temperature=0)
        assert limited.prompt_token_ids[-1] + 1 == limited.token_ids[0]  # the script's first token


def test_embed_gives_server_vectors(server):
    texts = [f"Sentence {index}" for index in range(70)]
    expected = server.client.embeddings.create(
        model=EMBEDDING_MODEL, input=texts, encoding_format="float"
    ).data
    with LLM(EMBEDDING_MODEL, threads=1) as llm:
        vectors = [result.embedding.tolist() for result in llm.embed(texts)]
        assert vectors == [item.embedding for item in expected]
        assert llm.embed("Sentence 0", dimensions=8)[0].embedding.shape == (8,)
        with pytest.raises(RequestError, match=r"^inputs\[68\]: .* and the input has"):
            llm.embed([*texts[:68], "word " * 600, texts[69]])
        results = llm.embed([texts[0], None, texts[2]], return_exceptions=True)
        assert results[1].index == 1
        assert results[2].embedding.tolist() == vectors[2]
