"""Checks that apply to both local and Ray replicas of the model `m`."""

import os
import signal

from tests.support.server import wait_until
from tests.support.traffic import generate_traffic

_STREAM_BODY = {"model": "m", "prompt": "Hi", "ignore_eos": True, "stream": True}
_DONE_LINE = "data: [DONE]"


def get_served_version(response):
    assert response.status_code == 200, response.text
    return response.headers["x-tiercel-version"]


def _read_stream(server):
    """Return the name of the node that accepted the request, and the stream's last line."""
    body = _STREAM_BODY | {"max_tokens": 40}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        return response.headers.get("x-tiercel-node"), response.read().decode().split("\n")[-3]


def assert_killed_replica_fails_only_its_streams(server):
    def has_restarted():
        rows = [row for row in server.run_cli_json("nodes") if row["node"] == killed_node]
        return len(rows) == 1 and rows[0]["pid"] != pids[killed_node] and rows[0]["state"] == "up"

    pids = {row["node"]: row["pid"] for row in server.run_cli_json("nodes")}
    body = _STREAM_BODY | {"max_tokens": 8000}
    with generate_traffic(lambda: _read_stream(server), concurrency=6) as results:
        wait_until(lambda: len({node for node, _ in results}) == 2)
        # The other streams may have no output yet and be retried. This one has output, so it fails.
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            killed_node = response.headers["x-tiercel-node"]
            lines = filter(None, response.iter_lines())
            next(line for line in lines if line.startswith("data:"))
            os.kill(pids[killed_node], signal.SIGKILL)
            results.append((killed_node, list(lines)[-1]))
        wait_until(lambda: "stopped unexpectedly" in server.run_cli("nodes", "--wide"))
        wait_until(has_restarted, 90)
        result_count = len(results)
        wait_until(lambda: (killed_node, _DONE_LINE) in results[result_count:], 90)
    failures = [(node, last_line) for node, last_line in results if last_line != _DONE_LINE]
    assert 1 <= len(failures) <= 7
    for node, last_line in failures:
        assert node == killed_node
        assert f"Node {node}: stopped unexpectedly" in last_line
    assert len(server.run_cli_json("audit", "--outcome", "failed")) == len(failures)
