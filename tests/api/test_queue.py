"""Queueing, disconnects and overload, on a server that runs one sequence at a time."""

import json
import socket
import time
from contextlib import contextmanager

import pytest

from tests.support.models import SMALL_MODEL
from tests.support.server import assert_error, start_server, wait_until

PATH = "/v1/completions"
SHORT_REQUEST = {"model": "m", "prompt": "Hi", "max_tokens": 2}
# This takes minutes, so a test that waited for it to finish would time out.
LONG_REQUEST = SHORT_REQUEST | {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def serial_server():
    flags = ["--max-running", "1", "--max-queue", "15", "--keepalive-seconds", "0.05"]
    with start_server(f"m={SMALL_MODEL}", *flags) as server:
        yield server


@contextmanager
def queue_request(server, body, free_slots):
    """Queue a request, after which `free_slots` remain. Read nothing, and disconnect on exit."""
    data = json.dumps(body).encode()
    headers = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    # has_queue_capacity briefly occupies slots, which can cause the request to be rejected.
    for delay in (0.1, 1, 10):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(headers.encode() + data)
            time.sleep(delay)
            connection.sendall(b"\r\n")  # Like TLS's close_notify, data precedes the disconnect.
            if not has_queue_capacity(server, free_slots + 1):
                yield
                return
    pytest.fail("the request was never queued")


def has_queue_capacity(server, sequence_count):
    """Probe with an empty prompt, which gets a 400 only after it has acquired its queue slots."""
    body = SHORT_REQUEST | {"prompt": "", "n": sequence_count}
    return server.http.post(PATH, json=body).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_queued_and_running_requests(serial_server, stream):
    half_queue_request = LONG_REQUEST | {"n": 8, "stream": stream}
    with queue_request(serial_server, half_queue_request, free_slots=8):
        with queue_request(serial_server, half_queue_request | {"n": 7}, free_slots=1):
            response = serial_server.http.post(PATH, json=SHORT_REQUEST | {"n": 2})
            assert_error(response, 503, code="queue_full")
            assert response.headers["retry-after"]
        wait_until(lambda: has_queue_capacity(serial_server, 8))
    assert serial_server.http.post(PATH, json=SHORT_REQUEST, timeout=20).status_code == 200


def test_queued_stream_receives_keep_alive_comments(serial_server):
    with (
        serial_server.http.stream("POST", PATH, json=LONG_REQUEST | {"stream": True}) as blocker,
        serial_server.http.stream("POST", PATH, json=SHORT_REQUEST | {"stream": True}) as waiting,
    ):
        lines = filter(None, waiting.iter_lines())
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        blocker.close()
        assert list(lines)[-1] == "data: [DONE]"
