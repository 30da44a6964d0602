"""Measures random-weight models on a GPU through HTTP, and vLLM too if it is installed."""

import argparse
import json
import shutil
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import torch

from bench.gpu_models import DEFAULT_SHAPES, DEVICE, pack_checkpoint, save_checkpoint
from bench.gpu_profile import WORKLOADS, Workload, make_prompts
from bench.process import launch_server
from bench.random_models import SHAPES
from bench.servers import TIERCEL_EXECUTABLE
from tiercel.client.transport import post_json
from tiercel.process import resources

_MAX_CONNECTIONS = 512


def measure_seconds(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the median duration of `repeats` calls, after one warm-up call."""
    durations = []
    for _ in range(1 + repeats):
        start_time = time.perf_counter()
        function()
        getattr(torch, DEVICE).synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def print_device_limits() -> None:
    matrix_size, loop_count = (8192, 10) if DEVICE == "cuda" else (256, 1)
    source = torch.randn(8 * matrix_size, matrix_size, dtype=torch.bfloat16, device=DEVICE)
    target, square = torch.empty_like(source), source[:matrix_size]
    integers = square.mul(30).to(torch.int8)

    def measure_rate(units_per_call: int, function: Callable[[], object]) -> float:
        seconds = measure_seconds(lambda: [function() for _ in range(loop_count)])
        return units_per_call * loop_count / seconds

    bandwidth = measure_rate(2 * source.nbytes, lambda: target.copy_(source))
    bf16 = measure_rate(2 * matrix_size**3, lambda: square @ square.T)
    int8 = measure_rate(2 * matrix_size**3, lambda: torch._int_mm(integers, integers.T))
    print(
        f"{DEVICE}: copy bandwidth {bandwidth / 1e9:.0f} GB/s; "
        f"cuBLAS matmul {bf16 / 1e12:.0f} TFLOP/s at bf16, {int8 / 1e12:.0f} TOP/s at int8"
    )


def run_workload(url: str, workload: Workload, random: Random) -> None:
    def request_completion(prompt: list[int]) -> None:
        body = {"model": "m", "prompt": prompt, "max_tokens": workload.output_tokens}
        body |= {"temperature": 0.7, "top_p": 0.95, "ignore_eos": True}
        with post_json(url, "/v1/completions", body) as response:
            assert json.load(response)["usage"]["completion_tokens"] == workload.output_tokens

    with ThreadPoolExecutor(_MAX_CONNECTIONS) as pool:
        list(pool.map(request_completion, make_prompts(workload, random)))


def measure_server(
    command: list[str], ready_path: str, workload_names: list[str]
) -> Iterator[tuple[str, float]]:
    """Yield the startup time as "ready", and then the seconds that each workload takes."""
    with launch_server(command, ready_path) as server:
        yield "ready", server.start_seconds
        for name in workload_names:
            function = partial(run_workload, server.url, WORKLOADS[name], Random(name))
            yield name, measure_seconds(function, WORKLOADS[name].repeat_count)


def format_result(name: str, seconds: float) -> str:
    result = f"{seconds:.1f} s" if name == "ready" else WORKLOADS[name].format_rate(seconds)
    return f"  {name}: {result}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", default="auto")
    parser.add_argument(
        "--models",
        type=Path,
        default=Path("build/gpu-models"),
        help="the directory that keeps the checkpoints and packed weights (default: %(default)s)",
    )
    arguments, flags = parser.parse_known_args()  # `tiercel serve` gets unknown flags.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the server.
    print_device_limits()
    torch.cuda.empty_cache()

    tiercel_seconds = {}
    for shape in arguments.shapes:
        print(f"{shape} on Tiercel", flush=True)
        directory = save_checkpoint(shape, arguments.models.resolve())
        pack_checkpoint(directory, arguments.precision, resources.count_usable_cores())
        # Speculation is off so that a single user's rate can be compared with the memory bandwidth.
        command = [TIERCEL_EXECUTABLE, "serve", f"m={directory}", "--device", "cuda"]
        command += ["--precision", arguments.precision, "--no-speculation"]
        command += ["--cache", str(directory), "--home", str(directory), *flags]
        for name, seconds in measure_server(command, "/readyz", arguments.workloads):
            tiercel_seconds[shape, name] = seconds
            print(format_result(name, seconds), flush=True)

    # vLLM starts slowly, so it runs last, where a timeout loses none of Tiercel's results.
    if not (vllm := shutil.which("vllm")):
        print("vLLM is not installed, so there are no ratios.")
        return
    for shape in arguments.shapes:
        print(f"{shape} on vLLM", flush=True)
        command = [vllm, "serve", str(arguments.models / shape)]
        command += ["--served-model-name", "m", "--host", "127.0.0.1"]
        for name, seconds in measure_server(command, "/health", arguments.workloads):
            ratio = seconds / tiercel_seconds[shape, name]
            print(
                f"{format_result(name, seconds)}; Tiercel is {ratio:.2f} times as fast", flush=True
            )


if __name__ == "__main__":
    main()
