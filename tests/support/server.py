"""Real Tiercel servers on loopback, and helpers to call them."""

import json
import os
import re
import secrets
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import openai
import psutil

BIN_DIRECTORY = Path(sys.executable).parent


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout} s"
        time.sleep(0.02)
    return result


def run_cli(env, *arguments, expect_failure=False):
    command = [BIN_DIRECTORY / "tiercel", *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert bool(result.returncode) == expect_failure, result.stderr[-600:]
    assert "Traceback" not in result.stderr, result.stderr[-600:]
    return result.stderr if expect_failure else result.stdout


class Server:
    def __init__(self, process, log_path, env):
        self.process, self._log_path, self.env = process, log_path, env

    def run_cli(self, *arguments, expect_failure=False):
        """Run a `tiercel` command on this server's home. Return stdout, or stderr on failure."""
        return run_cli(self.env, *arguments, expect_failure=expect_failure)

    def run_cli_json(self, *arguments):
        return list(map(json.loads, self.run_cli(*arguments, "--json").splitlines()))

    def create_key(self, *flags):
        return self.run_cli("keys", "create", secrets.token_hex(4), *flags).strip()

    def post_request(self, key=None, path="/v1/completions", **fields):
        body = {"model": "m", "prompt": "Hi", "max_tokens": 2} | fields
        return self.http.post(path, json=body, headers={"x-api-key": key} if key else {})

    def wait_for_audit_record(self, response):
        """Return the audit record of `response`, after the request has ended."""
        query = ("audit", "--id", response.headers["x-request-id"])
        return wait_until(lambda: [row for row in self.run_cli_json(*query) if row["ended"]])[0]

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self):
        def find_banner():
            assert self.process.poll() is None, self.log
            return re.search(r"Ready at (\S+)/v1", self.log)

        self.connect(wait_until(find_banner, 120)[1].replace("0.0.0.0", "127.0.0.1"))
        wait_until(self.is_ready)

    def connect(self, url):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.ssl_context = True
        if url.startswith("https"):
            self.ssl_context = ssl.create_default_context(
                cadata=self.env.get("TEST_CA") or self.run_cli("ca")
            )
            self.ssl_context.verify_flags |= ssl.VERIFY_X509_STRICT
        self.http = httpx.Client(
            base_url=url, timeout=120, trust_env=False, verify=self.ssl_context
        )
        # Strict validation checks every response against the SDK's types.
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        self.client = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def is_ready(self):
        return self.http.get("/readyz").status_code == 200

    def list_processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def find_role_processes(self, name):
        matches = []
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):  # The process may have exited.
                if f"tiercel.{name}" in " ".join(process.cmdline()).split():
                    matches.append(process)
        return matches

    def get_role_process(self, name):
        [process] = self.find_role_processes(name)
        return process

    def list_workers(self):
        return list(
            set(self.list_processes()[0].children()) - set(self.find_role_processes("supervisor"))
        )

    def read_sse_lines(self, path, body):
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            assert response.headers["content-type"].startswith("text/event-stream")
            return [line for line in response.iter_lines() if line]

    def read_sse_events(self, path, body):
        """Return the JSON events of a stream, which must end with [DONE]."""
        *events, last_line = [
            line[6:] for line in self.read_sse_lines(path, body) if line[:6] == "data: "
        ]
        assert last_line == "[DONE]"
        return list(map(json.loads, events))


@contextmanager
def launch_command(command, env=None):
    """Run `command` with a temporary TIERCEL_HOME. Kill its process tree on exit."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        env = os.environ | {"TIERCEL_HOME": f"{directory}/home"} | (env or {})
        with log_path.open("w") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        server = Server(process, log_path, env)
        try:
            yield server
        finally:
            processes = server.list_processes() if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            for child in processes:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()
            print(server.log)


@contextmanager
def start_server(*arguments, env=None):
    with launch_command(
        [BIN_DIRECTORY / "tiercel", "serve", "--port", "0", *arguments], env
    ) as server:
        server.wait_until_ready()
        yield server


def get_startup_error(*arguments):
    """Run `tiercel serve`, which must exit with status 1, and return its one line of output."""
    with launch_command([BIN_DIRECTORY / "tiercel", "serve", "--port", "0", *arguments]) as server:
        assert server.process.wait(60) == 1
        [line] = server.log.splitlines()
    return line


def assert_error(response, status, *, param=None, code=None, message_part=""):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["type"] == "server_error") == (status >= 500)
    assert message_part in error["message"]
    assert param is None or error["param"] == param
    assert code is None or error["code"] == code
