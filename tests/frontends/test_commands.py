"""`tiercel chat` and `tiercel bench`."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.mock_http import start_mock_server
from tests.support.server import BIN_DIRECTORY, wait_until
from tiercel.client.load import Percentiles, summarize_timings
from tiercel.client.timing import RequestTiming

TEXT_WITH_ESCAPES = "a\x1b]0;title\x07\x9b2J\rb"


def run_tiercel(*arguments, stdin="greet", env=None):
    """Return stdout on success. On failure return stderr, which must be one line."""
    command, env = [BIN_DIRECTORY / "tiercel", *map(str, arguments)], os.environ | (env or {})
    result = subprocess.run(
        command, input=stdin.encode(), capture_output=True, env=env, timeout=120
    )
    assert not result.returncode or result.stderr.count(b"\n") == 1, result.stderr
    return (result.stderr if result.returncode else result.stdout).decode()


@contextmanager
def start_mock_openai_server(*events):
    """Mock a server that rejects `ignore_eos`. Yield its base URL and the accepted bodies."""
    request_bodies = []

    def handle_request(request, raw_body):
        if request.path == "/api/v1/models":
            return 200, {}, b'{"data": [{"id": "mock"}]}'
        if "ignore_eos" in (body := json.loads(raw_body)):
            return 400, {}, b'{"error": "unknown field"}'
        request_bodies.append(body)
        word_count = len(body["messages"][-1]["content"].split())
        usage = {"usage": {"prompt_tokens": 10 + 2 * word_count, "completion_tokens": 2}}
        return (
            200,
            {},
            "".join(f"data:{json.dumps(event)}\r\n\r\n" for event in [*events, usage]).encode(),
        )

    with start_mock_server(handle_request) as url:
        yield f"{url}/api/v1", request_bodies


def make_chunk(text, finish_reason=None):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._unread = process, descriptor, b""

    def send_input(self, text):
        os.write(self._descriptor, text.encode())

    def wait_for_output(self, text):
        def has_output():
            if select.select([self._descriptor], [], [], 0)[0]:
                self._unread += os.read(self._descriptor, 2**16)
            return text.encode() in self._unread

        wait_until(has_output)
        self._unread = self._unread.partition(text.encode())[2]


@contextmanager
def start_terminal_chat(*arguments):
    master_fd, slave_fd = pty.openpty()
    # A background job inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", BIN_DIRECTORY / "tiercel", "chat", *arguments]
    with subprocess.Popen(command, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        try:
            terminal = Terminal(process, master_fd)
            terminal.wait_for_output("> ")
            yield terminal
        finally:
            process.kill()
            os.close(master_fd)
            os.close(slave_fd)


def test_piped_input_prints_only_reply(keyless_server):
    assert run_tiercel("chat", keyless_server.url, stdin="think\n") == "It is four!!\n"
    assert "is not served" in run_tiercel("chat", keyless_server.url, "--model", "absent")
    assert "input is empty" in run_tiercel("chat", keyless_server.url, stdin="")


def test_ctrl_c_stops_reply_without_exiting(keyless_server):
    with start_terminal_chat(keyless_server.url, "--max-tokens", "30000") as terminal:
        terminal.send_input("forever\n")
        terminal.wait_for_output("on and on")
        terminal.process.send_signal(signal.SIGINT)
        terminal.wait_for_output("Stopped")
        terminal.wait_for_output("> ")
        terminal.send_input("greet\n")
        terminal.wait_for_output("Hello there, friend. Bye.")
        terminal.wait_for_output("> ")
        terminal.send_input("\x04")
        assert terminal.process.wait(30) == 0


def test_history_is_sent_until_cleared():
    with start_mock_openai_server(make_chunk("Yes", "stop")) as (url, request_bodies):  # noqa: SIM117
        with start_terminal_chat(url, "--system", "S") as terminal:
            for line in ("one", "two", "/clear", "three"):
                terminal.send_input(f"{line}\n")
                terminal.wait_for_output("cleared" if line == "/clear" else "tok/s")
    contents = [[message["content"] for message in body["messages"]] for body in request_bodies]
    assert contents == [["S", "one"], ["S", "one", "Yes", "two"], ["S", "three"]]


def test_control_characters_from_server_are_escaped():
    with start_mock_openai_server(make_chunk(TEXT_WITH_ESCAPES, "stop")) as (url, _):
        assert run_tiercel("chat", url) == "a\\x1b]0;title\\x07\\x9b2Jb\n"
    with start_mock_openai_server({"error": {"message": TEXT_WITH_ESCAPES}}) as (url, _):
        assert run_tiercel("chat", url).endswith("a\\x1b]0;title\\x07\\x9b2Jb\n")


def test_truncated_stream_is_error():
    with start_mock_openai_server(make_chunk("Half")) as (url, _):
        assert "without a finish_reason" in run_tiercel("chat", url)


def test_tls_server_requires_ca_and_key(keyed_server, tmp_path):
    (ca_path := tmp_path / "ca.pem").write_text(keyed_server.run_cli("ca"))
    chat_with_ca = ("chat", keyed_server.url, "--ca", ca_path)
    assert "pass --ca" in run_tiercel("chat", keyed_server.url)
    assert "not a PEM certificate" in run_tiercel(
        "chat", keyed_server.url, "--ca", tmp_path / "absent"
    )
    assert "http or https" in run_tiercel("chat", keyed_server.url.replace("https", "http"))
    assert "Pass --key" in run_tiercel(*chat_with_ca)
    assert run_tiercel(*chat_with_ca, env={"TIERCEL_API_KEY": keyed_server.key}).startswith(
        "Hello there"
    )
    assert "Output tok/s" in run_tiercel(
        "bench", *chat_with_ca[1:], "--key", keyed_server.key, "--requests", 1
    )


def test_invalid_url_or_key_prints_one_error_line():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        assert "is a server running" in run_tiercel("bench", f"http://{address}")
        assert "http://HOST:PORT" in run_tiercel("bench", address)
        assert "printable ASCII" in run_tiercel("chat", f"http://{address}", "--key", "a\nb")


def test_bench_sends_requested_token_counts(keyless_server):
    sizes = ("--users", 3, "--requests", 5, "--prompt-tokens", 300, "--output-tokens", 20)
    result = json.loads(
        run_tiercel("bench", f"{keyless_server.url}/v1", "--model", "tiny", *sizes, "--json")
    )
    assert (result["users"], result["requests"], result["output_tokens"]) == (3, 5, 100)
    assert result["prompt_tokens"] == pytest.approx(1500, rel=0.02)
    assert result["cached_tokens"] < 5 * 40  # Only the chat template's prefix is shared.


def test_bench_calibrates_to_other_tokenizer():
    with start_mock_openai_server(make_chunk("a"), make_chunk("b", "stop")) as (url, _):
        result = json.loads(run_tiercel("bench", url, "--prompt-tokens", 110, "--json"))
    assert (result["model"], result["prompt_tokens"]) == ("mock", 4 * 110)


def test_summary_computes_throughput_and_percentiles():
    result = summarize_timings(
        "m", 2, [RequestTiming(0, [1, 2, 5], 6, 9, 0, 3), RequestTiming(2, [4, 6], 10, 9, 0, 2)]
    )
    assert result.output_tokens_per_second == 0.5
    assert (result.first_token_seconds, result.gap_seconds) == (
        Percentiles(1, 2, 2),
        Percentiles(2, 3, 3),
    )
