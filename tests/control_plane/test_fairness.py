"""One key's slow requests do not delay other keys, and stop when their client disconnects."""

import base64
import json
import select
import socket
from contextlib import ExitStack, contextmanager

from tests.support.models import SAMPLE_TEXT, SMALL_MODEL
from tests.support.server import wait_until


@contextmanager
def send_requests(server, key, path, body, count):
    """Send `count` requests, yield a function that counts their responses, then disconnect."""
    data = json.dumps(body).encode()
    headers = f"Host: localhost\r\nx-api-key: {key}\r\nContent-Length: {len(data)}"
    with ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
        for connection in connections:
            connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
        yield lambda: len(select.select(connections, [], [], 0)[0])


def make_file_chat(markup):
    file = {"filename": "a.html", "file_data": base64.b64encode(markup.encode()).decode()}
    messages = [{"role": "user", "content": [{"type": "file", "file": file}]}]
    return {"model": "m", "messages": messages, "max_tokens": 1}


def test_short_prompt_overtakes_long_prefill(server):
    long_body = {"model": SMALL_MODEL, "prompt": list(range(100, 7600)), "max_tokens": 1}
    with send_requests(server, "", "/v1/completions", long_body, 1) as count_responses:
        node = server.get_role_process("node")
        start_seconds = node.cpu_times().user
        wait_until(lambda: node.cpu_times().user > start_seconds + 0.3)  # The prefill has begun.
        assert server.post_request(model=SMALL_MODEL, max_tokens=1).status_code == 200
        assert count_responses() == 0


def test_file_extraction_is_shared_and_cancelled(keyed_server):
    path, slow_body = "/v1/chat/completions", make_file_chat("<p>a</p>" * 500_000)
    slow_key = keyed_server.run_cli("keys", "create", "slow-files").strip()
    with send_requests(keyed_server, slow_key, path, slow_body, 6) as count_responses:
        wait_until(lambda: len(keyed_server.find_role_processes("documents")) >= 2)
        headers = {"x-api-key": keyed_server.key}
        assert (
            keyed_server.http.post(path, json=make_file_chat("<p>a"), headers=headers).status_code
            == 200
        )
        assert count_responses() == 0
    wait_until(lambda: not keyed_server.find_role_processes("documents"))
    # A completed extraction would have returned 400, because the text exceeds max_model_len.
    query = ("audit", "--key", "slow-files")
    wait_until(lambda: [row["status"] for row in keyed_server.run_cli_json(*query)] == [499] * 6)


def test_tokenizing_is_shared(keyed_server):
    slow_body = {"model": "m", "prompt": SAMPLE_TEXT * (2**22 // len(SAMPLE_TEXT))}
    with send_requests(
        keyed_server, keyed_server.create_key(), "/tokenize", slow_body, 4
    ) as count_responses:
        wait_until(count_responses)  # The others have reached the node's queue by now.
        response = keyed_server.post_request(
            keyed_server.key, "/tokenize", prompt=SAMPLE_TEXT * (2**19 // len(SAMPLE_TEXT))
        )
        assert response.status_code == 200
        assert count_responses() < 3
