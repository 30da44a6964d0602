import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import SMALL_MODEL
from tests.support.server import assert_error, wait_until

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"
CHAT_BODY = {"model": "tiny:1b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("fields", "param", "message_part"),
    [
        ({"messages": []}, "messages", ""),
        ({"messages": [{"content": "x"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "messages[0].role", "wizard"),
        (
            {"messages": [{"role": "user", "content": [IMAGE_PART]}]},
            "messages[0].content[0]",
            "text only",
        ),
        ({"model": None}, "model", ""),
        ({"temperature": "hot"}, "temperature", ""),
        ({"temperature": 2.5}, "temperature", "2.0"),
        ({"max_tokens": 0}, "max_tokens", ""),
        ({"max_tokens": 10**30}, "max_tokens", ""),
        ({"n": 129}, "n", "128"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"9999999": 1}}, "logit_bias", "49152"),
        ({"logit_bias": {"x": 1}}, "logit_bias", ""),
        ({"logit_bias": {"1": 101}}, "logit_bias", ""),
        ({"store": True}, "store", "not supported"),
        ({"modalities": ["audio"]}, "modalities", "text only"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_chat_field_is_named_in_error(server, fields, param, message_part):
    assert_error(
        server.http.post(CHAT_PATH, json=CHAT_BODY | fields),
        400,
        param=param,
        message_part=message_part,
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [-1]}, "prompt[0]"),
        ({"prompt": ["a"] * 100, "n": 100}, "n"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_completion_field_is_named_in_error(server, fields, param):
    assert_error(
        server.http.post(COMPLETIONS_PATH, json={"model": SMALL_MODEL} | fields), 400, param=param
    )


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"model": "\xff"}', b'{"x":' + b"[" * 10**5],
    ids=lambda value: str(value[:20]),
)
def test_malformed_json_is_rejected(server, body):
    assert_error(server.http.post(CHAT_PATH, content=body), 400)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("word_count", "count_message"), [(2000, "has 2001 tokens"), (10**6, "has over")]
)
def test_prompt_over_max_model_len_is_rejected(server, stream, word_count, count_message):
    body = {"model": "tiny:1b", "prompt": "word " * word_count, "stream": stream}
    response = server.http.post(COMPLETIONS_PATH, json=body)
    assert_error(response, 400, code="context_length_exceeded", message_part="1024 tokens")
    assert count_message in response.text


def test_invalid_request_does_not_affect_running_request(server, client):
    options = {"model": SMALL_MODEL, "prompt": "Once", "max_tokens": 60, "seed": 1}
    with ThreadPoolExecutor() as pool:
        future = pool.submit(client.completions.create, **options)
        while not future.done():
            invalid_body = options | {"logit_bias": {"9999999": 1}}
            assert_error(server.http.post(COMPLETIONS_PATH, json=invalid_body), 400)
    assert future.result().choices == client.completions.create(**options).choices


def test_model_lookup_requires_exact_name(client):
    assert {SMALL_MODEL, "tiny:1b"} <= {model.id for model in client.models.list()}
    for name in (SMALL_MODEL, "tiny:1b"):
        assert client.models.retrieve(name).id == name
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("tiny")


def test_unknown_model_error_lists_served_models(server):
    response = server.http.post(CHAT_PATH, json=CHAT_BODY | {"model": "gpt-4"})
    assert_error(response, 404, param="model", code="model_not_found", message_part=SMALL_MODEL)


def test_unknown_route_and_method_return_json_errors(server):
    assert_error(server.http.get("/v1/nothing"), 404, message_part="/v1/nothing")
    assert_error(server.http.get(CHAT_PATH), 405)


@pytest.mark.parametrize("chunked", [False, True])
def test_body_size_limit_is_enforced(server, chunked):
    def post_padded(padding):
        body = json.dumps(CHAT_BODY | {"padding": "x" * padding}).encode()
        return server.http.post(CHAT_PATH, content=iter([body]) if chunked else body)

    assert_error(post_padded(9 * 2**20), 413, message_part="8 MiB")
    assert post_padded(7 * 2**20).status_code == 200


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"NONSENSE\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
)
def test_malformed_http_returns_json_error(server, request_bytes):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(request_bytes)
        headers, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 400")
    assert json.loads(body)["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example:80"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
    ],
    ids=str,
)
def test_keyless_server_rejects_nonlocal_host_and_origin(server, headers, status):
    assert server.http.post(CHAT_PATH, json=CHAT_BODY, headers=headers).status_code == status


def test_probes_respond_during_tokenization(server):
    body = {"model": SMALL_MODEL, "prompt": ["word " * 8000] * 200 + [""]}
    node = server.get_role_process("node")
    start_cpu_seconds = node.cpu_times().user
    with ThreadPoolExecutor() as pool:
        future = pool.submit(server.http.post, COMPLETIONS_PATH, json=body)
        wait_until(lambda: node.cpu_times().user > start_cpu_seconds + 0.05)
        for path in ("/health", "/healthz", "/readyz", "/livez"):
            assert server.http.get(path).status_code == 200
        assert not future.done()
    assert_error(future.result(), 400, message_part="empty")
