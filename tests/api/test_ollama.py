"""Ollama's API, through its Python client."""

import json
import math
import time

import jsonschema
import msgspec
import numpy as np
import ollama
import pytest

from tests.support.models import EMBEDDING_MODEL, SMALL_MODEL, load_reference_tokenizer
from tests.support.pulled_models import create_environment
from tests.support.scripted_model import (
    CITY_SCHEMA,
    FUNCTIONS,
    WEATHER_CALLS,
    save_single_script_model,
)
from tests.support.server import run_cli, start_server, wait_until
from tiercel.api.files.images import ImageReader
from tiercel.api.ollama.request import OllamaChatRequest
from tiercel.offline.attachment_source import LocalAttachmentSource
from tiercel.settings import Settings

TINY_MODEL = "tiny:1b"
MESSAGES = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
GREEDY = {"temperature": 0}
SEEDED = {"seed": 3, "num_predict": 8}


@pytest.fixture(scope="module")
def ollama_client(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def run_script(client, script, **fields):
    messages = [{"role": "user", "content": script}]
    return client.chat("scripted", messages, **{"options": GREEDY} | fields)


def assert_error(response, status, message_part):
    assert response.status_code == status, response.text
    assert response.json().keys() == {"error"}
    assert message_part in response.json()["error"]


def test_chat_equals_chat_completion(client, ollama_client):
    sampling = {"seed": 3, "temperature": 0.7, "top_p": 0.9, "presence_penalty": 0.5}
    extensions = {"top_k": 40, "min_p": 0.01, "repeat_penalty": 1.1}
    expected = client.chat.completions.create(
        model=TINY_MODEL,
        messages=MESSAGES,
        max_tokens=8,
        logprobs=True,
        extra_body=extensions,
        **sampling,
    )
    load_options = {"num_ctx": 131072, "num_gpu": 1, "num_thread": 8, "use_mmap": True}
    neutral_options = {"mirostat": 0, "mirostat_tau": 5, "tfs_z": 1, "repeat_last_n": 64}
    options = sampling | extensions | load_options | neutral_options | {"num_predict": 8}
    fields = {"options": options, "logprobs": True, "keep_alive": "30m", "format": "", "tools": []}
    reply = ollama_client.chat(TINY_MODEL, MESSAGES, **fields)
    *parts, last = ollama_client.chat(TINY_MODEL, MESSAGES, stream=True, **fields)

    [choice] = expected.choices
    assert reply.message.content == choice.message.content
    assert "".join(part.message.content for part in parts) == choice.message.content
    expected_logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert [entry.logprob for entry in reply.logprobs] == expected_logprobs
    assert [entry.logprob for part in parts for entry in part.logprobs or ()] == expected_logprobs
    assert not any(part.done for part in parts)
    for summary in (reply, last):
        assert (summary.done, summary.done_reason, summary.eval_count) == (True, "length", 8)
        assert summary.prompt_eval_count == expected.usage.prompt_tokens
        durations = summary.load_duration, summary.prompt_eval_duration, summary.eval_duration
        assert min(durations) > 0
        assert sum(durations) == summary.total_duration


def test_curl_request_streams_ndjson_by_default(server):
    body = json.dumps({"model": "scripted:latest", "prompt": "greet", "options": GREEDY})
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = server.http.post("/api/generate", content=body, headers=headers)
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = list(map(json.loads, response.text.removesuffix("\n").split("\n")))
    assert "".join(line["response"] for line in lines) == "Hello there, friend. Bye."
    assert (lines[-1]["model"], lines[-1]["done_reason"]) == ("scripted:latest", "stop")

    for origin in ("https://example.com", "null"):  # as a form on another site would send it
        response = server.http.post(
            "/api/generate", content=body, headers=headers | {"Origin": origin}
        )
        assert_error(response, 403, "origin")


def test_stop_and_unlimited_num_predict(ollama_client):
    for num_predict in (-2, -1, 0):
        options = GREEDY | {"stop": ["friend"], "num_predict": num_predict}
        assert run_script(ollama_client, "greet", options=options).message.content == (
            "Hello there, "
        )


def test_thinking_is_separate_and_can_be_disabled(ollama_client):
    for think in (None, True, "high"):
        message = run_script(ollama_client, "think", think=think).message
        assert (message.thinking, message.content) == ("Let me ponder.", "It is four!!")
    assert run_script(ollama_client, "think", think=False).message.thinking is None
    parts = list(ollama_client.generate("scripted", "think", options=GREEDY, stream=True))
    assert "".join(part.thinking or "" for part in parts) == "Let me ponder."


def test_tool_calls_and_results(ollama_client):
    expected = [(name, json.loads(arguments)) for name, arguments in WEATHER_CALLS]
    reply = run_script(ollama_client, "weather", tools=TOOLS)
    parts = list(run_script(ollama_client, "weather", tools=TOOLS, stream=True))
    streamed_calls = [call for part in parts for call in part.message.tool_calls or ()]
    for calls in (reply.message.tool_calls, streamed_calls):
        assert [(call.function.name, call.function.arguments) for call in calls] == expected
    assert reply.done_reason == "stop"

    results = [{"role": "tool", "tool_name": "clock", "content": "noon"}]
    results.append({"role": "tool", "content": "rain"})
    messages = [*MESSAGES, reply.message, *results]
    answer = ollama_client.chat("scripted", messages, tools=TOOLS, options=GREEDY)
    assert answer.message.content == "The result came back."

    options = GREEDY | {"num_predict": 3}
    truncated = run_script(ollama_client, "weather", tools=TOOLS, options=options)
    assert (truncated.message.tool_calls, truncated.done_reason) == (None, "length")


def test_format_constrains_output(ollama_client):
    fields = {"options": {"seed": 1, "num_predict": 60}}
    reply = ollama_client.generate(
        TINY_MODEL, "Hi", format=CITY_SCHEMA | {"additionalProperties": False}, **fields
    )
    jsonschema.validate(json.loads(reply.response), CITY_SCHEMA)
    assert ollama_client.generate(TINY_MODEL, "Hi", format="json", **fields).response[0] == "{"


def test_final_assistant_message_is_continued(client, ollama_client):
    messages = [*MESSAGES, {"role": "assistant", "content": "Well,"}]
    expected = client.chat.completions.create(
        model=TINY_MODEL,
        messages=messages,
        seed=3,
        max_tokens=8,
        extra_body={"continue_final_message": True},
    )
    reply = ollama_client.chat(TINY_MODEL, messages, options=SEEDED)
    assert reply.message.content == expected.choices[0].message.content


def test_generate_applies_template_system_and_context(ollama_client):
    def tokenize_messages(*messages):
        tokenizer = load_reference_tokenizer()
        return tokenizer.apply_chat_template(list(messages), add_generation_prompt=True).input_ids

    first = ollama_client.generate(TINY_MODEL, "Hello", system="Be brief.", options=SEEDED)
    prompt = tokenize_messages({"role": "system", "content": "Be brief."}, *MESSAGES)
    assert first.context[:-8] == prompt
    second = ollama_client.generate(TINY_MODEL, "Hello", context=first.context, options=SEEDED)
    assert second.context[:-8] == first.context + tokenize_messages(*MESSAGES)


def test_raw_prompt_equals_completion(client, ollama_client):
    [expected] = client.completions.create(
        model=TINY_MODEL, prompt="Hello", seed=3, max_tokens=8
    ).choices
    for fields in ({"raw": True}, {"template": "{{ .Prompt }}"}):
        reply = ollama_client.generate(TINY_MODEL, "Hello", options=SEEDED, **fields)
        assert (reply.response, reply.context) == (expected.text, None)


def test_oldest_messages_are_dropped_unless_truncate_is_false(server):
    turns = [{"role": role, "content": "word " * 200} for role in ["user", "assistant"] * 4]
    body = {"model": TINY_MODEL, "messages": turns + MESSAGES, "options": SEEDED, "stream": False}
    assert server.http.post("/api/chat", json=body).json()["prompt_eval_count"] < 1024
    response = server.http.post("/api/chat", json=body | {"truncate": False})
    assert_error(response, 400, "maximum context length")


def test_num_ctx_limits_the_conversation_but_rejects_nothing(ollama_client):
    def count_prompt_tokens(messages, num_ctx):
        options = SEEDED | {"num_ctx": num_ctx}
        return ollama_client.chat(TINY_MODEL, messages, options=options).prompt_eval_count

    turns = [{"role": role, "content": "word " * 100} for role in ["user", "assistant"] * 3]
    full_count = count_prompt_tokens(turns + MESSAGES, None)
    assert count_prompt_tokens(turns + MESSAGES, 300) < 300 < full_count
    for num_ctx in (-1, 0, 2048, 131072):
        assert count_prompt_tokens(turns + MESSAGES, num_ctx) == full_count
    assert count_prompt_tokens(turns[:1], 16) > 100


@pytest.mark.parametrize(
    ("keep_alive", "seconds"),
    [
        *((value, None) for value in (None, "")),
        *((value, 0) for value in (0, "0", "0s", "-0m")),
        *((value, 5400) for value in (5400, "5400", "1h30m", "1.5h", "+90m0s", "5400000ms")),
        *((value, math.inf) for value in (-1, "-1", "-1m", 1e300)),
    ],
)
def test_keep_alive_formats(keep_alive, seconds):
    assert OllamaChatRequest(model="m", keep_alive=keep_alive).parse_idle_timeout() == seconds


def test_empty_request_loads_model(ollama_client):
    assert ollama_client.generate(TINY_MODEL).done_reason == "load"
    assert [part.done_reason for part in ollama_client.chat(TINY_MODEL, stream=True)] == ["load"]
    assert ollama_client.embed(EMBEDDING_MODEL, []).embeddings == []
    assert ollama_client.embeddings(EMBEDDING_MODEL).embedding == []


def test_embeddings_equal_openai_embeddings(client, ollama_client):
    texts = ["A short text", "Another one"]
    expected = client.embeddings.create(model=EMBEDDING_MODEL, input=texts, encoding_format="float")
    reply = ollama_client.embed(f"{EMBEDDING_MODEL}:latest", texts, options={"stop": None})
    assert reply.embeddings == [item.embedding for item in expected.data]
    assert reply.prompt_eval_count == expected.usage.prompt_tokens
    assert ollama_client.embeddings(EMBEDDING_MODEL, texts[0]).embedding == reply.embeddings[0]

    [vector] = ollama_client.embed(EMBEDDING_MODEL, "word " * 900, dimensions=16).embeddings
    assert (len(vector), np.linalg.norm(vector)) == (16, pytest.approx(1))
    with pytest.raises(ollama.ResponseError, match="maximum context length"):
        ollama_client.embed(EMBEDDING_MODEL, "word " * 900, truncate=False)


def test_models_are_listed_and_shown(server, client, ollama_client):
    names = {model.id for model in client.models.list()}
    listed = {model.model: model for model in ollama_client.list().models}
    loaded = {model.model: model for model in ollama_client.ps().models}
    assert listed.keys() == loaded.keys() == names
    assert listed[SMALL_MODEL].details.parameter_size == "135M"
    assert (loaded[TINY_MODEL].context_length, loaded[TINY_MODEL].size_vram) == (1024, 0)

    shown = ollama_client.show(TINY_MODEL)
    assert shown.modelinfo["llama.context_length"] == 1024
    assert shown.capabilities == ["completion", "tools"]
    assert "thinking" in ollama_client.show("scripted:latest").capabilities
    assert ollama_client.show(EMBEDDING_MODEL).capabilities == ["embedding"]
    assert server.http.post("/api/show", json={"name": TINY_MODEL}).status_code == 200
    assert server.http.get("/api/version").json()["version"].count(".") == 2
    for path in ("/", "/api/tags", "/api/version"):
        assert server.http.head(path).status_code == 200


@pytest.mark.parametrize(
    ("fields", "status", "message_part"),
    [
        ({"model": "absent:latest"}, 404, "'absent' is not served"),
        ({"model": EMBEDDING_MODEL}, 400, "does not generate text"),
        ({"options": {"top_p": 2}}, 400, "options.top_p"),
        ({"options": {"mirostat": 2}}, 400, "mirostat"),
        ({"format": "yaml"}, 400, "format"),
        ({"template": "{{ .System }}"}, 400, "template"),
        ({"raw": True, "system": "Be brief."}, 400, "system"),
        ({"suffix": "end"}, 400, "fill-in-the-middle"),
        ({"context": [10**6]}, 400, "in context is out of range"),
        ({"context": [1] * 1020}, 400, "maximum context length"),
        ({"images": ["%"]}, 400, "'images[0]' is not valid base64"),
        ({"prompt": "", "keep_alive": 0}, 400, "cannot unload"),
        ({"prompt": "", "keep_alive": "0s"}, 400, "cannot unload"),
        ({"keep_alive": "soon"}, 400, "'keep_alive' ('soon') must be"),
    ],
)
def test_invalid_request_fails_before_stream(server, fields, status, message_part):
    body = {"model": TINY_MODEL, "prompt": "Hi"} | fields
    assert_error(server.http.post("/api/generate", json=body), status, message_part)


def test_tool_results_get_ids_of_their_calls():
    calls = [{"function": {"name": name}} for name in ("weather", "clock", "weather")]
    results = [{"role": "tool"} | fields for fields in ({"tool_name": "clock"}, {}, {})]
    body = {"model": "m", "messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    images = ImageReader(LocalAttachmentSource(Settings(), accepts_images=False))
    generation = msgspec.convert(body, OllamaChatRequest).to_generation(images)
    reply, *answers = generation.source.messages
    ids = [call.id for call in reply.tool_calls]
    assert len(set(ids)) == 3
    assert [answer.tool_call_id for answer in answers] == [ids[1], ids[0], ids[2]]


def test_base_model_continues_prompt_and_fills_in_middle(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    script = ["unfilled", markers[2], "first, second", "<|file_sep|>", "next file"]
    save_single_script_model(tmp_path, script, "", [*markers, "<|file_sep|>"])
    (tmp_path / "chat_template.jinja").unlink()
    config_path = tmp_path / "tokenizer_config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"chat_template": None})
    )
    with start_server(f"m={tmp_path}", "--threads", "1") as server:
        client = ollama.Client(server.url, trust_env=False)
        assert client.show("m").capabilities == ["completion", "insert"]
        assert client.generate("m", "a", options=GREEDY).response.startswith("unfilled")
        assert client.generate("m", "a", suffix="b", options=GREEDY).response == "first, second"
        options = GREEDY | {"stop": ["<|file_sep|>"]}
        reply = client.generate("m", markers[2], raw=True, options=options)
        assert reply.response == "first, second"


def test_model_management_is_rejected(ollama_client):
    calls = {"pull": ["a"], "push": ["a"], "create": ["a"], "copy": ["a", "b"], "delete": ["a"]}
    for name, arguments in calls.items():
        with pytest.raises(ollama.ResponseError, match="tiercel pull"):
            getattr(ollama_client, name)(*arguments)


def test_empty_prompt_and_keep_alive_load_and_unload_pulled_model(scripted_model, tmp_path):
    env = create_environment(tmp_path)
    run_cli(env, "pull", f"scripted={scripted_model}")
    with start_server("--on-demand", "--threads", "1", env=env) as server:
        client = ollama.Client(server.url, trust_env=False)
        assert [model.model for model in client.list().models] == ["scripted"]
        assert client.show("scripted").modelinfo["llama.context_length"] == 32768
        assert not client.ps().models
        assert client.generate("scripted:latest").done_reason == "load"
        [model] = client.ps().models
        assert 0 < model.expires_at.timestamp() - time.time() < 24 * 3600
        assert "thinking" in client.show("scripted").capabilities

        def get_remaining_seconds():
            [model] = client.ps().models
            return model.expires_at.timestamp() - time.time()

        client.embed("scripted", "a", keep_alive="2h")
        run_script(client, "greet")  # A request without keep_alive keeps the timeout.
        assert 3600 < get_remaining_seconds() <= 7200
        client.generate("scripted", keep_alive=-1)
        assert get_remaining_seconds() > 10**9
        for _ in range(2):  # The second request must not load the model.
            assert client.generate("scripted", keep_alive=0).done_reason == "unload"
            assert not client.ps().models

        run_script(client, "greet")
        assert get_remaining_seconds() <= 300  # A load restores --idle-timeout.
        parts = run_script(client, "forever", stream=True, keep_alive=0)
        next(parts)
        assert client.chat("scripted", keep_alive="0s").done_reason == "unload"
        assert run_script(client, "greet").done_reason == "stop"  # The stream keeps it loaded.
        parts.close()
        wait_until(lambda: not client.ps().models)
        assert server.log.count("Loaded scripted") == 2


def test_keys_audit_and_failure_inside_stream(scripted_model, tiny_model):
    models = [f"scripted={scripted_model}", f"other={tiny_model}"]
    with start_server(*models, "--threads", "1") as server:
        headers = {"authorization": f"Bearer {server.create_key('--model', 'scripted')}"}
        wait_until(lambda: server.http.get("/api/tags").status_code == 401)
        client = ollama.Client(server.url, headers=headers, trust_env=False)
        assert [model.model for model in client.list().models] == ["scripted"]
        response = server.http.post("/api/chat", json={"model": "other:latest"}, headers=headers)
        assert_error(response, 403, "may not use")

        body = {"model": "scripted:latest", "prompt": "greet", "options": GREEDY}
        response = server.http.post("/api/generate", json=body, headers=headers)
        record = server.wait_for_audit_record(response)
        assert (record["model"], record["output_tokens"]) == ("scripted", 4)

        parts = run_script(client, "forever", stream=True)
        next(parts)
        server.get_role_process("node").kill()
        with pytest.raises(ollama.ResponseError, match="stopped unexpectedly"):
            list(parts)
