"""Measure the serving overhead outside the engine: `python -m bench.serving`.

It reports the overhead's share of CPU time on SmolLM2-135M, the CPU use of an idle server, and the
rate at which one api worker streams tokens from a model with negligible compute cost.
"""

import json
import selectors
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

import psutil

from bench.cases import SMALL_MODEL, Case
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo
from bench.process import launch_server
from bench.random_models import save_random_model
from bench.servers import TIERCEL_EXECUTABLE, configure_tiercel
from bench.trial import Endpoint
from bench.workloads import STREAMING_WORKLOADS

_CONNECTION_COUNT, _OUTPUT_TOKENS = 500, 1000
_IDLE_SECONDS = 5


def get_cpu_seconds_by_role(pid: int) -> Counter[str]:
    """Return the CPU time of each role's main thread, which runs its Python and socket I/O."""
    seconds: Counter[str] = Counter()
    for process in psutil.Process(pid).children(recursive=True):
        module = next(
            (argument for argument in process.cmdline() if argument.startswith("tiercel.")), ".api"
        )
        nanoseconds = Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]
        seconds[module.split()[0].rpartition(".")[2]] += int(nanoseconds) / 1e9  # type: ignore[assignment]
    return seconds


def measure_idle_cores(pid: int) -> float:
    """Return the mean number of cores that all threads of an idle server use."""
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]

    def get_cpu_seconds() -> float:
        return float(sum(sum(process.cpu_times()[:2]) for process in processes))

    time.sleep(0.2)  # The engine's threads spin briefly after their last step.
    start_cpu_seconds = get_cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    return (get_cpu_seconds() - start_cpu_seconds) / _IDLE_SECONDS


def measure_overhead() -> None:
    model = ModelInfo(SMALL_MODEL)
    config = configure_tiercel(Case("single", SMALL_MODEL), model)
    with launch_server(config.command, config.ready_path) as server:
        for name, batch_count in (("single", 8), ("crowd", 2)):
            workload, endpoint = STREAMING_WORKLOADS[name], Endpoint(server.url)
            warmup_bodies, *batches = (
                workload.make_bodies(model, Random(f"{name} {index}"))
                for index in range(1 + batch_count)
            )
            endpoint.send_chats(warmup_bodies, workload.user_count)
            start_cpu_seconds, start_time = get_cpu_seconds_by_role(server.pid), time.perf_counter()
            for bodies in batches:
                endpoint.send_chats(bodies, workload.user_count)
            available_seconds = CORE_COUNT * (time.perf_counter() - start_time)
            cpu_seconds = get_cpu_seconds_by_role(server.pid) - start_cpu_seconds
            shares = ", ".join(
                f"{role} {seconds / available_seconds:.1%}"
                for role, seconds in cpu_seconds.most_common(3)
            )
            total_share = cpu_seconds.total() / available_seconds
            print(f"{name}: {total_share:.1%} of CPU time is outside the engine ({shares})")
        print(f"idle: {measure_idle_cores(server.pid):.1%} of one core")


def count_stream_events(port: int) -> int:
    fields = {
        "model": "m",
        "prompt": "Hi",
        "max_tokens": _OUTPUT_TOKENS,
        "ignore_eos": True,
        "stream": True,
    }
    body = json.dumps(fields)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    request = f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    event_count, selector = 0, selectors.DefaultSelector()
    for _ in range(_CONNECTION_COUNT):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.sendall(request.encode())
        selector.register(connection, selectors.EVENT_READ, connection)
    while selector.get_map():
        for key, _ in selector.select():
            data = key.data.recv(2**20)
            event_count += data.count(b'"finish_reason":null')
            if not data:
                selector.unregister(key.data)
                key.data.close()
    return event_count


def measure_streaming() -> None:
    with tempfile.TemporaryDirectory() as directory:
        save_random_model("tiny", Path(directory), "cpu")
        command = [
            *(TIERCEL_EXECUTABLE, "serve", f"m={directory}", "--no-speculation"),
            *("--home", directory, "--cache", directory, "--device", "cpu", "--threads", "1"),
            *("--max-running", "500", "--step-tokens", "512"),
        ]
        with launch_server(command, "/readyz") as server:
            start_cpu_seconds, start_time = get_cpu_seconds_by_role(server.pid), time.perf_counter()
            event_count = count_stream_events(int(server.url.rpartition(":")[2]))
            seconds = time.perf_counter() - start_time
            cpu_seconds = get_cpu_seconds_by_role(server.pid) - start_cpu_seconds
    print(
        f"{_CONNECTION_COUNT} streams: {event_count / seconds:.0f} events/s, with the client "
        f"and the engine on the same {CORE_COUNT} cores. Events per CPU second: "
        f"api worker {event_count / cpu_seconds['api']:.0f}, "
        f"node {event_count / cpu_seconds['node']:.0f}"
    )


if __name__ == "__main__":
    measure_overhead()
    measure_streaming()
