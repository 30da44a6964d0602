"""Open many concurrent streams from misbehaving clients: `python -m bench.abuse.storm`."""

import argparse
import json
import resource
import socket
import ssl
import statistics
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from random import Random

from bench.abuse.server_under_test import ServerUnderTest, start_server
from bench.cases import SMALL_MODEL
from tiercel.settings import MIB

PROBE_PATHS = ("/healthz", "/livez", "/readyz")
_TIMEOUT_SECONDS = 600
_CLIENT_HELLO_PREFIX = b"\x16\x03\x01\x02\x00\x01"


@dataclass
class StormResult:
    outcomes: Counter[tuple[str, str]]  # Keyed by (client behavior, outcome).
    probe_seconds: dict[str, list[float]]
    failed_probes: int
    memory_before: Counter[str]
    memory_peak: Counter[str]
    leaks: dict[str, float]

    @property
    def failures(self) -> list[str]:
        failures = [
            f"{count} {behavior}: {outcome}"
            for (behavior, outcome), count in self.outcomes.items()
            if outcome != "ok"
        ]
        failures += [f"{self.failed_probes} probes failed"] * bool(self.failed_probes)
        return failures + [f"leaked {name}: {amount}" for name, amount in self.leaks.items()]


class _ClientBehaviors:
    """Each public method runs one client. No stream is read until all streams are open."""

    def __init__(self, server: ServerUnderTest, stream_count: int, max_tokens: int) -> None:
        self._server, self._max_tokens = server, max_tokens
        self.open_barrier = threading.Barrier(stream_count, timeout=_TIMEOUT_SECONDS)

    def read_stream(self, random: Random) -> str:
        with self._open_stream(random, self._max_tokens) as (_, response):
            return _get_outcome(response.read())

    def read_slowly(self, random: Random) -> str:
        fields = {"logprobs": True, "top_logprobs": 20}
        with self._open_stream(random, self._max_tokens, **fields) as (_, response):
            head = b""
            for _ in range(20):
                head += response.read(16)
                time.sleep(random.uniform(0, 0.4))
            return _get_outcome(head + response.read())

    def disconnect_stream(self, random: Random) -> str:
        with self._open_stream(random, None) as (connection, _):
            time.sleep(random.uniform(0, 3))
            if random.random() < 0.5:  # Half of the clients close with a TCP reset.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return "ok"

    def send_slowly(self, random: Random) -> str:
        body = _make_body(random, self._max_tokens)
        with self._begin_post(len(body)) as connection:
            for offset in range(0, len(body), 16):
                connection.send(body[offset : offset + 16])
                time.sleep(random.uniform(0, 0.6))
                if random.random() < 0.05:
                    return "ok"
            return _get_outcome(connection.getresponse().read())

    def stall_handshake(self, random: Random) -> str:
        """Send part of a TLS ClientHello, and wait until the server closes the connection."""
        address = "127.0.0.1", self._server.port
        with socket.create_connection(address, 60) as connection, suppress(ConnectionError):
            connection.sendall(_CLIENT_HELLO_PREFIX[: random.randrange(7)])
            while connection.recv(100):
                pass
        return "ok"

    @contextmanager
    def _open_stream(
        self, random: Random, max_tokens: int | None, **fields: object
    ) -> Iterator[tuple[socket.socket, HTTPResponse]]:
        body = _make_body(random, max_tokens, **fields)
        with self._begin_post(len(body)) as connection:
            try:
                connection.send(body)
                response = connection.getresponse()
                if response.status != 200:
                    raise HTTPException(response.read()[:200])
            finally:
                self.open_barrier.wait()
            yield connection.sock, response

    @contextmanager
    def _begin_post(self, length: int) -> Iterator[HTTPSConnection]:
        server = self._server
        with closing(_create_connection(server.port, server.ssl_context)) as connection:
            connection.putrequest("POST", "/v1/chat/completions")
            connection.putheader("x-api-key", server.key)
            connection.putheader("Content-Length", str(length))
            connection.endheaders()
            yield connection


def _create_connection(port: int, ssl_context: ssl.SSLContext) -> HTTPSConnection:
    return HTTPSConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS, context=ssl_context)


def _make_body(random: Random, max_tokens: int | None, **fields: object) -> bytes:
    messages = [{"role": "user", "content": f"Count on from {random.randrange(10**6)}."}]
    fields |= {"max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    return json.dumps({"model": "m", "messages": messages, **fields}).encode()


def _get_outcome(stream: bytes) -> str:
    is_complete = b'"finish_reason":"length"' in stream and stream.endswith(b"data: [DONE]\n\n")
    return "ok" if is_complete else f"ended with {stream[-200:]!r}"


def run_probes(port: int, ca_certificate: str) -> None:
    """Print the latency of each health probe, sent on a new connection as an orchestrator does."""
    ssl_context = ssl.create_default_context(cadata=ca_certificate)
    while True:
        for path in PROBE_PATHS:
            start_time = time.perf_counter()
            with closing(_create_connection(port, ssl_context)) as connection:
                connection.request("GET", path)
                status = connection.getresponse().status
            print(path, status, time.perf_counter() - start_time, flush=True)
            time.sleep(0.05)


def run_storm(
    server: ServerUnderTest, stream_count: int, max_tokens: int, ramp_seconds: float
) -> StormResult:
    """Run the clients against the model `m` over TLS.

    Slow senders and stalled handshakes are in addition to `stream_count`.
    """
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    clients, random = _ClientBehaviors(server, stream_count, max_tokens), Random(0)
    behaviors = random.choices(
        [clients.read_stream, clients.disconnect_stream, clients.read_slowly],
        [4, 4, 2],
        k=stream_count,
    )
    behaviors += [clients.send_slowly, clients.stall_handshake] * (stream_count // 10)
    random.shuffle(behaviors)

    def run_client(index: int, behavior: Callable[[Random], str]) -> tuple[str, str]:
        time.sleep(max(0, start_time + ramp_seconds * index / len(behaviors) - time.monotonic()))
        try:
            return behavior.__name__, behavior(Random(index))
        except (OSError, HTTPException, threading.BrokenBarrierError) as error:
            return behavior.__name__, repr(error)

    with server.create_client() as client:  # Warm up: RPC connections open on first use.
        client.post("/v1/chat/completions", content=_make_body(random, 1)).raise_for_status()
    descriptors, before = server.count_descriptors(), server.get_memory_usage()
    # The probes run in a separate process, so that they do not wait for the clients' threads.
    call = f"run_probes({server.port}, {server.ca_certificate!r})"
    code = f"from bench.abuse.storm import run_probes; {call}"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as probe_process:
        assert probe_process.stdout
        probe_process.stdout.readline()
        with ThreadPoolExecutor(len(behaviors) + 1) as pool:
            lines = pool.submit(probe_process.stdout.readlines)
            try:
                start_time, peak = time.monotonic(), before.copy()
                outcomes = [pool.submit(run_client, *item) for item in enumerate(behaviors)]
                while not all(future.done() for future in outcomes):
                    peak |= server.get_memory_usage()
                    time.sleep(0.5)
                has_probe_exited = probe_process.poll() is not None
            finally:
                probe_process.kill()
    probes = [line.split() for line in lines.result()]
    return StormResult(
        Counter(future.result() for future in outcomes),
        {
            path: [float(seconds) for name, _, seconds in probes if name == path]
            for path in PROBE_PATHS
        },
        has_probe_exited + sum(status != "200" for _, status, _ in probes),
        before,
        peak,
        server.find_leaks(descriptors),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=32, help="output tokens per completed stream")
    parser.add_argument("--ramp", type=float, default=10, help="seconds over which clients arrive")
    arguments, flags = parser.parse_known_args()  # Unknown flags go to `tiercel serve`.
    with start_server(f"m={arguments.model}", "--tls", *flags) as server:
        result = run_storm(server, arguments.streams, arguments.tokens, arguments.ramp)
    for (behavior, outcome), count in sorted(result.outcomes.items()):
        print(f"{count:5} {behavior}: {outcome}")
    for path, seconds in result.probe_seconds.items():
        percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
        print(
            f"{path:9} {len(seconds)} probes: median {1000 * percentiles[49]:.0f} ms, "
            f"p99 {1000 * percentiles[98]:.0f} ms, max {1000 * max(seconds):.0f} ms"
        )
    for role, peak in result.memory_peak.items():
        print(f"{role:12} {result.memory_before[role] / MIB:.0f} MiB, peak {peak / MIB:.0f} MiB")
    print("\n".join(result.failures) or "No leaked KV pages, leases or descriptors.")
    return bool(result.failures)


if __name__ == "__main__":
    sys.exit(main())
