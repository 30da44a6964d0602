"""Measure how memory changes during a large batch: `python -m bench.batches MODEL`.

It runs one file through the Batches API and through `tiercel batch`. Each row has the largest
anonymous memory of the process tree within a fifth of the lines. Use a tiny model.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import openai
import psutil

from bench.errors import BenchError
from bench.process import launch_server
from tiercel.settings import MIB

_TIERCEL = str(Path(sys.executable).with_name("tiercel"))
_FLAGS = ["--threads", "1", "--kv-mib", "4", "--context", "256"]
_POLL_SECONDS = 0.25
_SEGMENT_COUNT = 5


def _write_input(path: Path, line_count: int, line_bytes: int) -> None:
    with path.open("w") as file:
        for index in range(line_count):
            body = {"model": "m", "prompt": f"Line {index}", "max_tokens": 1}
            line = {"custom_id": str(index), "url": "/v1/completions", "body": body}
            padding = "x" * (line_bytes - len(json.dumps(line)))
            file.write(json.dumps(line | {"body": body | {"padding": padding}}) + "\n")


def _read_anonymous_mib(pid: int) -> float:
    root = psutil.Process(pid)
    usages = [process.memory_info() for process in [root, *root.children(recursive=True)]]
    return sum(usage.rss - usage.shared for usage in usages) / MIB


def _sample_server(model: str, input_path: Path) -> Iterator[tuple[int, float]]:
    """Yield the number of answered lines and the memory, until the batch ends."""
    with launch_server([_TIERCEL, "serve", f"m={model}", *_FLAGS], "/readyz") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        batch = client.batches.create(
            input_file_id=client.files.create(file=input_path, purpose="batch").id,
            endpoint="/v1/completions",
            completion_window="24h",
        )
        while batch.status != "completed":
            time.sleep(_POLL_SECONDS)
            if (batch := client.batches.retrieve(batch.id)).errors:
                raise BenchError(f"the batch has errors: {batch.errors}")
            assert batch.request_counts
            yield batch.request_counts.completed, _read_anonymous_mib(server.pid)


def _sample_command(model: str, input_path: Path) -> Iterator[tuple[int, float]]:
    output_path, answered_count = input_path.with_name("out.jsonl"), 0
    output_path.touch()
    command = [_TIERCEL, "batch", str(input_path), str(output_path), f"--model=m={model}", *_FLAGS]
    with output_path.open("rb") as output, subprocess.Popen(command) as process:
        while process.poll() is None:
            answered_count += output.read().count(b"\n")
            yield answered_count, _read_anonymous_mib(process.pid)
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise BenchError(f"tiercel batch exited with status {process.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    samplers = {"server": _sample_server, "command": _sample_command}
    parser.add_argument("model")
    parser.add_argument("--lines", type=int, default=50_000)
    parser.add_argument("--line-bytes", type=int, default=4000)
    parser.add_argument("--runners", nargs="+", choices=samplers, default=samplers)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TIERCEL_HOME"], input_path = directory, Path(directory, "in.jsonl")
        _write_input(input_path, arguments.lines, arguments.line_bytes)
        for name in arguments.runners:
            peaks = [0.0] * _SEGMENT_COUNT
            for answered_count, mib in samplers[name](arguments.model, input_path):
                index = answered_count * _SEGMENT_COUNT // (arguments.lines + 1)
                peaks[index] = max(peaks[index], mib)
            print(f"{name}: {', '.join(f'{mib:.0f}' for mib in peaks)} MiB", flush=True)


if __name__ == "__main__":
    main()
