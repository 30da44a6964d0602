"""Memory pressure on the KV cache, on request bodies, and on the buffers of slow readers."""

import json
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from bench.abuse import server_under_test
from tests.support.server import assert_error, wait_until
from tests.support.traffic import generate_traffic
from tiercel.settings import MIB

COMPLETIONS_PATH = "/v1/completions"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["--kv-mib", "1", "--max-body-mib", "1", "--max-file-mib", "1"]
    with (
        server_under_test.start_server(f"m={tiny_model}", *flags) as server,
        server.create_client() as server.http,
    ):
        yield server


def begin_post(server, length):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.request(
        "POST", COMPLETIONS_PATH, headers={"x-api-key": server.key, "Content-Length": length}
    )
    return closing(connection)


def test_preempted_requests_produce_identical_tokens(server):
    def run_completion(seed):
        prompt = [100 + seed] * 500 + [7] * seed
        body = {"model": "m", "prompt": prompt, "seed": seed, "max_tokens": 300, "logprobs": 0}
        body |= {"ignore_eos": True, "n": 2, "presence_penalty": 1}
        return server.http.post(COMPLETIONS_PATH, json=body).raise_for_status().json()["choices"]

    expected = list(map(run_completion, range(12)))
    descriptors = server.count_descriptors()
    before = server.get_metrics()["tiercel_preemptions_total"]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(run_completion, range(12))) == expected
    assert server.get_metrics()["tiercel_preemptions_total"] > before
    assert all(name.endswith("descriptors") for name in server.find_leaks(descriptors, 0))


def test_large_bodies_share_memory_limit_without_blocking_small_ones(server):
    def post_padded(padding_bytes):
        return server.http.post(
            COMPLETIONS_PATH, json={"model": "m", "prompt": "a", "pad": "x" * padding_bytes}
        )

    large_size = MIB - 100
    form = {"files": {"file": ("a.txt", "a" * large_size)}, "data": {"purpose": "user_data"}}
    part = {"type": "file", "file_id": server.http.post("/v1/files", **form).json()["id"]}
    body_with_file = {"model": "m", "messages": [{"role": "user", "content": [part]}]}
    with ExitStack() as stalled_uploads:

        def probe_for_rejection():
            """Add a stalled upload, since a probe may have caused the previous one to fail."""
            stalled_uploads.enter_context(begin_post(server, MIB)).send(b" " * (MIB - 1))
            return (response := post_padded(large_size)).is_error and response

        assert_error(wait_until(probe_for_rejection), 503, code="too_many_large_requests")
        assert_error(server.http.post("/v1/chat/completions", json=body_with_file), 503)
        assert post_padded(60_000).status_code == 200
        url = f"ws://127.0.0.1:{server.port}/v1/realtime?model=m"
        with connect(url, additional_headers={"x-api-key": server.key}, proxy=None) as session:
            session.recv()
            session.send(" " * large_size)
            with pytest.raises(ConnectionClosed, match="1013"):
                session.recv()
    wait_until(lambda: post_padded(large_size).status_code == 200)


def test_prompt_is_freed_when_request_ends(tiny_model):
    body = {"model": "m", "prompt": "word " * 2 * MIB}
    with (
        server_under_test.start_server(f"m={tiny_model}") as server,
        server.create_client() as client,
    ):
        before = server.get_memory_usage()
        for _ in range(10):
            assert_error(
                client.post(COMPLETIONS_PATH, json=body), 400, code="context_length_exceeded"
            )
            assert (server.get_memory_usage() - before)["api"] < 45 * MIB


def test_truncated_body_is_rejected(server):
    body = b'{"model": "m", "prompt": "a"}'
    with begin_post(server, len(body) + 1) as connection:
        connection.send(body)
        connection.sock.shutdown(socket.SHUT_WR)
        assert b"shorter than its Content-Length" in connection.getresponse().read()


def test_slow_reader_is_disconnected_with_error_event(server):
    def count_completed_requests():
        return server.get_metrics().get("tiercel_time_to_first_token_seconds_count", 0)

    body = {"model": "m", "prompt": [5] * 1000, "echo": True, "logprobs": 20, "n": 64}
    body = json.dumps(body | {"stream": True, "max_tokens": 1}).encode()
    before = count_completed_requests()
    with begin_post(server, len(body)) as connection:
        connection.send(body)
        response = connection.getresponse()
        wait_until(lambda: count_completed_requests() > before, 80)
        last_line = response.read().splitlines()[-2]
    assert json.loads(last_line.removeprefix(b"data: "))["error"]["code"] == "slow_reader"


UPGRADE_HEADERS = b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
UPGRADE_HEADERS += b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
FLOODS = {
    "rejected body": (b"POST /nowhere", b"Transfer-Encoding: chunked\r\n", b"1\r\na\r\n"),
    "pongs": (b"GET /v1/realtime?model=m", UPGRADE_HEADERS, b"\x8a\x80" + bytes(4)),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_continuous_sender_does_not_starve_other_connections(server, flood):
    request_line, headers, unit = FLOODS[flood]
    head = b"%b HTTP/1.1\r\nHost: a\r\nx-api-key: %b\r\n%b\r\n"
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(head % (request_line, server.key.encode(), headers))
        connection.recv(4096)
        with generate_traffic(
            lambda: connection.sendall(unit * 10_000), concurrency=1
        ) as send_results:
            wait_until(lambda: len(send_results) > 10)
            assert server.http.get("/healthz").status_code == 200
        assert not any(send_results)  # No send failed, so /healthz was answered during the flood.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
