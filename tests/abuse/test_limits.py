"""Each row of the table of limits in docs/api.md, just above the limit and far above it.

A resource limit allows each role slightly more memory than it has used so far. A role that exceeded
it would fail the request or be killed. `python -m bench.abuse.limits` measures the CPU time.
"""

import re
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from bench.abuse.limits import LIMIT_CASES, MERGED_MESSAGE_REQUESTS, encode_body
from tests.support.server import assert_error, start_server
from tiercel.settings import MIB

EXTRA_MEMORY_BYTES = 384 * MIB


@pytest.fixture(scope="module")
def server(tiny_model):
    with start_server(f"m={tiny_model}", "--max-file-mib", "8") as server:
        server.file_id = upload_file(server, 10).json()["id"]
        assert server.post_request(guided_regex="a").status_code == 200  # starts the threads
        yield server


def upload_file(server, size):
    form = {"files": {"file": ("a.txt", b"a" * size)}, "data": {"purpose": "user_data"}}
    return server.http.post("/v1/files", **form)


@contextmanager
def limit_memory(server):
    roles = [
        *server.list_workers(),
        server.get_role_process("coordinator"),
        server.get_role_process("node"),
    ]
    for role in roles:
        role.rlimit(resource.RLIMIT_DATA, (role.memory_info().data + EXTRA_MEMORY_BYTES, -1))
        role.rlimit(resource.RLIMIT_CORE, (0, 0))
    yield
    assert server.post_request().status_code == 200
    assert all(role.is_running() for role in roles)


def post_body(server, path, body):
    return server.http.post(path, content=encode_body(body, server.file_id))


@pytest.mark.parametrize("case", LIMIT_CASES, ids=lambda case: case.row_name)
def test_request_above_limit_is_rejected_with_bounded_memory(server, case):
    api_docs = (Path(__file__).parents[2] / "docs/api.md").read_text()
    assert re.search(rf"^\| {case.row_name}", api_docs.partition("## Limits")[2], re.MULTILINE)
    for size in (case.limit + 1, case.large_size):
        with limit_memory(server):
            response = post_body(server, *case.build_request(size))
            status = 413 if response.status_code == 413 else 400
            assert_error(response, status, message_part=case.message_part)


def test_non_streamed_response_with_too_many_logprobs_is_rejected(tiny_model):
    """The count is known only after generation, so no memory limit is applied."""
    with start_server(f"m={tiny_model}") as server:
        response = server.post_request(
            prompt=[5] * 1000, echo=True, logprobs=20, n=99, max_tokens=20, ignore_eos=True
        )
        assert_error(response, 400, message_part="exceeds 2097152 logprobs")


@pytest.mark.parametrize("size", [8 * MIB + 1, 100 * MIB])
def test_file_above_limit_is_rejected(server, size):
    with limit_memory(server):
        assert_error(upload_file(server, size), 413, message_part="8 MiB")


def test_websocket_frame_above_limit_is_rejected_before_its_end(server):
    url = f"ws://127.0.0.1:{server.port}/v1/realtime?model=m"
    with limit_memory(server), connect(url, proxy=None, ping_interval=None) as socket:
        socket.recv()
        socket.socket.sendall(b"\x81\xff" + (2**40).to_bytes(8) + bytes(4) + b"a" * (32 * MIB + 1))
        with pytest.raises(ConnectionClosed, match="1009"):
            socket.recv()


@pytest.mark.parametrize(
    ("fields", "status"), [({"url": "/" + "a" * 5000}, 414), ({"headers": {"a": "a" * 9000}}, 431)]
)
def test_url_or_header_above_limit_is_rejected(server, fields, status):
    response = server.http.get(**{"url": "/v1/models"} | fields)
    assert_error(response, 400 if response.status_code == 400 and status == 414 else status)


@pytest.mark.parametrize(("path", "body"), MERGED_MESSAGE_REQUESTS)
def test_max_message_count_is_merged_with_bounded_memory(server, path, body):
    with limit_memory(server):
        assert "context_length_exceeded" in post_body(server, path, body).text


def test_nested_blocks_are_served_or_rejected_by_depth(server):
    for depth in (90, 150, 400, 2000):
        blocks = '[{"type": "search_result", "content": ' * depth + '"a"' + "}]" * depth
        body = f'{{"model": "m", "messages": [{{"role": "user", "content": {blocks}}}]}}'
        status = post_body(server, "/v1/messages/count_tokens", body.encode()).status_code
        assert status == (200 if depth < 100 else 400)
