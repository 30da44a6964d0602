"""Times the GPU engine in process on random weights, and attributes the time to kernels.

Kernels overlap, so each kernel's time is measured from the end of the previous one to its own end.
"""

import argparse
import re
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from bench.gpu_models import DEFAULT_SHAPES, DEVICE
from bench.random_models import FAMILY_SHAPES, SHAPES, make_config
from bench.steps import run_requests
from tiercel import _engine
from tiercel._engine import TensorKind
from tiercel.models import devices
from tiercel.models.architectures import read_model_config
from tiercel.models.config import ModelConfig, MoeConfig
from tiercel.models.precision import measure_weights
from tiercel.models.tensor_table import list_tensors
from tiercel.ops import Matrix
from tiercel.process import resources
from tiercel.settings import Settings


class Workload(NamedTuple):
    shared_tokens: int  # a cached prefix of every prompt
    request_count: int
    prompt_tokens: int
    output_tokens: int
    repeat_count: int = 3  # timed runs, after one that warms up

    def format_rate(self, seconds: float) -> str:
        if self.output_tokens == 1:
            return f"{1e3 * seconds:.1f} ms, {self.prompt_tokens / seconds:.0f} prompt tok/s"
        return f"{self.request_count * self.output_tokens / seconds:.0f} output tok/s"


WORKLOADS = {
    "single": Workload(128, 1, 1, 256),
    "long": Workload(32_000, 1, 1, 64),
    "users-16": Workload(0, 16, 1, 256),
    "users-64": Workload(0, 64, 1, 128),
    "saturated": Workload(0, 1024, 128, 128, repeat_count=1),
    "agents": Workload(6000, 64, 32, 64),
    "prefill": Workload(0, 1, 4096, 1),
}


def count_token_bytes(config: ModelConfig) -> int:
    """Return the size of the matrices that one token is multiplied with."""
    sizes = measure_weights(config)
    routers = [layer.mlp.router for layer in config.layers if isinstance(layer.mlp, MoeConfig)]
    return sizes.matrix_bytes - sum(
        size - size * router.experts_per_token // router.expert_count
        for size, router in zip(sizes.expert_bytes, routers, strict=True)
    )


def start_random_engine(
    gpu: _engine.Gpu, name: str, precision: str, settings: Settings, pages: int = 2048
) -> tuple[_engine.Engine, int]:
    """Return an engine whose layers are identical, and the weight bytes that one token reads."""
    with tempfile.TemporaryDirectory() as directory:
        make_config(name).save_pretrained(directory)
        config = read_model_config(Path(directory), precision)

    def make_random_weights(rows: int, columns: int) -> Any:
        return torch.randn(rows, columns, device=DEVICE).mul_(0.02)

    def create_vector(size: int, value: float) -> Any:
        return np.full(size + -size % _engine.TILE, value, np.float32).view(np.uint8)

    @cache
    def create_tensor(kind: TensorKind, rows: int, columns: int, format_name: str) -> Any:
        if kind is TensorKind.NORM:
            return create_vector(columns, 1)
        if kind is TensorKind.VECTOR:
            return create_vector(rows * columns, 0.25)
        weights = make_random_weights(rows, columns)
        if kind is TensorKind.EMBEDDING:
            return weights.bfloat16().view(torch.uint8).cpu().numpy().ravel()
        if format_name == "fp4":  # Its weights must be E2M1 values times a power of two.
            weights = weights.mul_(64).round_().clamp_(-4, 4).div_(64)
        return Matrix(gpu, weights.cpu().numpy(), format=format_name).packed

    specs = list_tensors(config)
    originals = [
        create_tensor(spec.kind, spec.rows, spec.columns, config.formats.get(spec.name, ""))
        for spec in specs
    ]
    with ThreadPoolExecutor() as pool:
        tensors = dict(
            zip((spec.name for spec in specs), pool.map(np.copy, originals), strict=True)
        )
    for spec in specs:
        if spec.has_bias:
            # A constant bias would make all tokens select the same experts.
            tensors[f"{spec.name}.bias"] = create_vector(spec.rows, 0)
    engine = _engine.Engine(
        gpu,
        replace(config, formats=config.formats | {"embed_tokens": "BF16"}),
        tensors,
        max_model_len=config.max_model_len,
        page_count=pages,
        max_num_batched_tokens=settings.step_tokens,
        max_num_seqs=settings.max_running,
        speculation=False,
        state_slot_count=settings.max_running + 64,
    )
    return engine, count_token_bytes(config)


def make_prompts(workload: Workload, random: Random) -> list[list[int]]:
    prefix = Random(0).choices(range(256), k=workload.shared_tokens)
    return [
        prefix + random.choices(range(256), k=workload.prompt_tokens)
        for _ in range(workload.request_count)
    ]


def time_workload(engine: _engine.Engine, workload: Workload, random: Random) -> float:
    return run_requests(engine, make_prompts(workload, random), workload.output_tokens)


def print_kernel_times(engine: _engine.Engine, workload: Workload, random: Random) -> None:
    shortened = workload._replace(
        request_count=min(workload.request_count, 256),
        output_tokens=min(workload.output_tokens, 24),
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        time_workload(engine, shortened, random)
    results: Any = profile.profiler
    events = sorted(
        (event.end_ns(), event.start_ns(), event.name())
        for event in results.kineto_results.events()
        if event.device_type().name == "CUDA"
    )
    nanoseconds, counts = Counter[str](), Counter[str]()
    previous_end = events[0][1]
    for end, start, symbol in events:
        name = re.sub(r"^void |tiercel::cuda::|\(anonymous namespace\)::|\(.*", "", symbol)[:40]
        nanoseconds["idle"] += max(0, start - previous_end)
        nanoseconds[name] += end - max(start, previous_end)
        counts[name] += 1
        previous_end = end
    for name, time in nanoseconds.most_common(12):
        launches = f"{counts[name]:6} x {time / counts[name] / 1e3:7.1f} us" if counts[name] else ""
        print(f"    {name:40} {time / nanoseconds.total():6.1%} {launches}")


def report_workload(engine: _engine.Engine, name: str, step_bytes: int, random: Random) -> None:
    workload = WORKLOADS[name]
    durations = [time_workload(engine, workload, random) for _ in range(1 + workload.repeat_count)]
    seconds = statistics.median(durations[1:])
    summary = workload.format_rate(seconds)
    if workload.request_count == 1 and workload.output_tokens > 1:
        summary += f", {workload.output_tokens * step_bytes / seconds / 1e9:.0f} GB/s of weights"
    print(f"  {name}: {summary}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_profile", description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=[*SHAPES, *FAMILY_SHAPES], default=DEFAULT_SHAPES
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precision", default="auto")
    arguments, random = parser.parse_args(), Random(1)
    gpu_info = devices.list_usable_gpus()[0]
    settings = Settings.from_environment().apply_device_defaults(True)
    cpu = _engine.Processor(resources.count_usable_cores())
    gpu = devices.open_gpu(cpu, gpu_info.index, settings.gpu_kv_bits)
    for shape in arguments.shapes:
        print(f"{shape} at {arguments.precision} on {gpu_info}")
        engine, step_bytes = start_random_engine(gpu, shape, arguments.precision, settings)
        for name in arguments.workloads:
            report_workload(engine, name, step_bytes, random)
            if DEVICE == "cuda":  # PyTorch's profiler records no kernel on the emulator.
                print_kernel_times(engine, WORKLOADS[name], random)
        del engine


if __name__ == "__main__":
    main()
