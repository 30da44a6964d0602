"""Measure how a request's cost grows with its size: `python -m bench.abuse.growth`.

Each request type is sent at a typical size, and at 10 and 100 times that size. The results are the
CPU time of all server processes and the increase in their peak resident memory.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import psutil

from bench.abuse.server_under_test import ServerUnderTest, start_server
from bench.cases import SMALL_MODEL
from tiercel.settings import MIB

_FACTORS = (1, 10, 100)
_MIN_CPU_SECONDS = 0.5  # CPU time is counted in ticks of 10 ms.
_COMPLETIONS_PATH = "/v1/completions"
_LINE = "The miller sold a heavy lantern to the pilot. "

Request = tuple[str, dict[str, Any]]


def _make_messages(count: int, role: str = "user") -> list[dict[str, str]]:
    return [{"role": role, "content": _LINE * 8}] * count


def _make_schema(count: int) -> dict[str, Any]:
    names = [f"p{time.monotonic_ns()}_{i}" for i in range(count)]  # Unique, to defeat caching.
    properties = dict.fromkeys(names, {"type": "integer"})  # noqa: RUF024
    return {"type": "object", "properties": properties, "required": names}


def _make_tools(count: int) -> list[dict[str, Any]]:
    return [{"name": f"f{i}", "parameters": _make_schema(2)} for i in range(count)]


# Each value is (base size, function from a size to a request). Long prompts are only tokenized,
# because the cost of attention is inherently quadratic.
REQUEST_TYPES: dict[str, tuple[int, Callable[[int], Request]]] = {
    "chat messages": (50, lambda n: ("/tokenize", {"messages": _make_messages(n)})),
    "assistant items": (
        100,
        lambda n: ("/v1/responses/input_tokens", {"input": _make_messages(n, "assistant")}),
    ),
    "Anthropic turns": (
        100,
        lambda n: ("/v1/messages/count_tokens", {"messages": _make_messages(n)}),
    ),
    "lines of text": (500, lambda n: ("/tokenize", {"prompt": _LINE * n})),
    "ids to decode": (5000, lambda n: ("/detokenize", {"tokens": [1000] * n})),
    "tools": (5, lambda n: ("/tokenize", {"messages": _make_messages(1), "tools": _make_tools(n)})),
    "schema properties": (
        10,
        lambda n: (_COMPLETIONS_PATH, {"prompt": "a", "guided_json": _make_schema(n)}),
    ),
    "guided choices": (
        20,
        lambda n: (
            _COMPLETIONS_PATH,
            {"prompt": "a", "guided_choice": [*_make_schema(n)["required"]]},
        ),
    ),
    "stop characters": (
        40,
        lambda n: (_COMPLETIONS_PATH, {"prompt": "a", "stop": ["ab" * (n // 2)] * 64}),
    ),
    "logit_bias": (
        100,
        lambda n: (_COMPLETIONS_PATH, {"prompt": "a", "logit_bias": dict.fromkeys(range(n), 1)}),
    ),
    "n": (1, lambda n: (_COMPLETIONS_PATH, {"prompt": _LINE, "n": n})),
    "prompts": (4, lambda n: (_COMPLETIONS_PATH, {"prompt": [f"{i} a" for i in range(n)]})),
    "texts to embed": (4, lambda n: ("/v1/embeddings", {"input": [f"{i} a" for i in range(n)]})),
    "KiB of file": (100, lambda n: ("/v1/files", {"text": _LINE * (1024 * n // len(_LINE))})),
}


def _send_request(client: httpx.Client, path: str, fields: dict[str, Any]) -> None:
    if path == "/v1/files":
        files = {"file": ("a.txt", fields["text"])}
        response = client.post(path, files=files, data={"purpose": "user_data"})
    else:
        response = client.post(path, content=json.dumps({"model": "m", "max_tokens": 4} | fields))
    if response.is_error:
        raise SystemExit(f"{path}: {response.text[:300]}")


def measure_request(
    server: ServerUnderTest, client: httpx.Client, make_request: Callable[[], Request]
) -> tuple[float, int]:
    """Return the CPU seconds per request, and the increase in peak resident bytes."""
    processes = [process for _, process in server.list_roles()]
    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
    start_bytes, count = _get_peak_bytes(processes), 0
    start_seconds = sum(server.get_cpu_seconds().values())
    cpu_seconds = 0.0
    while cpu_seconds < _MIN_CPU_SECONDS:
        _send_request(client, *make_request())
        cpu_seconds = sum(server.get_cpu_seconds().values()) - start_seconds
        count += 1
    return cpu_seconds / count, _get_peak_bytes(processes) - start_bytes


def _get_peak_bytes(processes: list[psutil.Process]) -> int:
    statuses = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--only", default="", help="run only types whose name contains this")
    arguments, flags = parser.parse_known_args()  # Unknown flags go to `tiercel serve`.
    with start_server(f"m={arguments.model}", *flags) as server, server.create_client() as client:
        print(f"{'':24}" + "".join(f"{f'x{factor}':>22}" for factor in _FACTORS) + "  time ratio")
        for name, (base_size, make_request) in REQUEST_TYPES.items():
            if arguments.only not in name:
                continue
            _send_request(client, *make_request(base_size))
            costs = [
                measure_request(server, client, partial(make_request, base_size * f))
                for f in _FACTORS
            ]
            cells = "".join(f"{1000 * s:10.1f} ms {size / MIB:4.0f} MiB" for s, size in costs)
            ratios = ", ".join(f"x{b[0] / a[0]:.1f}" for a, b in pairwise(costs))
            print(f"{base_size:5} {name:18}{cells}  {ratios}", flush=True)


if __name__ == "__main__":
    main()
