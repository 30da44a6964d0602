"""Send mixed traffic and track each role's memory: `python -m bench.abuse.soak`."""

import argparse
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

import httpx
from websockets import WebSocketException

from bench.abuse.request_mix import SimulatedUser, UnexpectedResponseError
from bench.abuse.server_under_test import ServerUnderTest, start_server
from bench.cases import SMALL_MODEL
from tiercel.settings import MIB

_SAMPLE_COUNT = 20
_CLIENT_ERRORS = (UnexpectedResponseError, httpx.HTTPError, WebSocketException, OSError)


@dataclass
class SoakResult:
    memory: list[Counter[str]] = field(default_factory=list)  # Sampled at equal intervals.
    failures: list[str] = field(default_factory=list)
    request_count: int = 0


def run_soak(
    server: ServerUnderTest, seconds: float, user_count: int, pause_seconds: float
) -> SoakResult:
    result, stop_event = SoakResult(), threading.Event()
    keys = [server.key]

    def run_session(random: Random) -> None:
        """Perform every action once, on one connection."""
        with server.create_client(random.choice(keys)) as client:
            actions = SimulatedUser(server, client, random).list_actions()
            for action in random.sample(actions, len(actions)):
                try:
                    action()
                except _CLIENT_ERRORS as error:
                    result.failures.append(f"{action.__name__}: {error!r}")
                stop_event.wait(pause_seconds)

    def run_sessions(random: Random) -> None:
        while not stop_event.is_set():
            run_session(random)

    run_session(Random(-1))  # Warm up: RPC connections and some imports are lazy.
    descriptors, start_time = server.count_descriptors(), time.monotonic()
    with ThreadPoolExecutor(user_count) as pool:
        futures = [pool.submit(run_sessions, Random(seed + 2)) for seed in range(user_count)]
        try:
            for number in range(1, _SAMPLE_COUNT + 1):
                time.sleep(max(0, start_time + seconds * number / _SAMPLE_COUNT - time.monotonic()))
                result.memory.append(server.get_memory_usage())
                elapsed_seconds = time.monotonic() - start_time
                print(f"{elapsed_seconds:5.0f} s  {_format_memory(result.memory[-1])}", flush=True)
                if number % 5 == 1:
                    limits = ("--rpm", "1000000", "--tpm", "1000000000", "--concurrency", "1000")
                    keys.append(server.run_cli("keys", "create", f"user{number}", *limits))
                result.request_count = int(server.get_metrics()["tiercel_requests_total"])
        finally:
            stop_event.set()
    for future in futures:
        future.result()
    result.failures += [
        f"leaked {name}: {amount}" for name, amount in server.find_leaks(descriptors).items()
    ]
    return result


def _format_memory(memory: Counter[str]) -> str:
    return "  ".join(f"{role} {size / MIB:.1f} MiB" for role, size in sorted(memory.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0, help="seconds between a user's requests")
    arguments, flags = parser.parse_known_args()  # Unknown flags go to `tiercel serve`.
    # The prefix cache grows until it fills the KV cache, so a small one reaches steady state early.
    flags = ["--context", "2048", "--kv-mib", "32", *flags]
    with start_server(f"m={arguments.model}", *flags) as server:
        result = run_soak(server, 60 * arguments.minutes, arguments.users, arguments.pause)
    print(f"{result.request_count} requests. Memory growth from the third quarter to the last:")
    third_quarter = result.memory[_SAMPLE_COUNT // 2 : -_SAMPLE_COUNT // 4]
    last_quarter = result.memory[-_SAMPLE_COUNT // 4 :]
    for role in sorted(last_quarter[0]):
        before, after = (
            statistics.median(sample[role] for sample in samples)
            for samples in (third_quarter, last_quarter)
        )
        print(f"{role:12} {(after - before) / MIB:+.1f} MiB")
    print("\n".join(result.failures[:20]) or "No errors and no leaked resources.")
    return bool(result.failures)


if __name__ == "__main__":
    sys.exit(main())
