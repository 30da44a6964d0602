"""Profile the engine's time by operation, and estimate the speedup on a given number of cores.

One thread runs every task. The estimate adds a fixed cost for each barrier, and excludes memory
bandwidth and transfers between caches. bench.scaling measures the real speedup.
"""

import argparse
import select
import time
from random import Random
from types import SimpleNamespace

from bench import prompts
from bench.cases import EMBEDDING_MODEL, MEDIUM_MODEL
from bench.errors import BenchError
from bench.model_info import ModelInfo
from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.models.memory_plan import MemoryPlan
from tiercel.models.packed_file import PackedModel
from tiercel.models.source import resolve_model_directory
from tiercel.settings import Settings

# (shared cached tokens, users, unique prompt tokens per user, output tokens per user)
WORKLOADS = {
    "single": (64, 1, 1, 48),
    "long": (4000, 1, 1, 24),
    "long-8k": (8000, 1, 1, 24),
    "long-32k": (32_000, 1, 1, 24),
    "prefill": (0, 1, 1900, 1),
    "crowd": (0, 16, 136, 96),
    "agents": (1500, 16, 36, 48),
    "embed": (0, 256, 80, 0),
}


def _load_model(cpu: _engine.Processor, model_name: str, precision: str) -> PackedModel:
    directory = resolve_model_directory(model_name)
    config = read_model_config(directory, precision)
    cache_directory = Settings.from_environment().get_cache_directory()
    return load_packed_model(cpu, model_name, directory, config, cache_directory)


def start_engine(
    cpu: _engine.Processor,
    model_name: str,
    precision: str = "auto",
    *,
    speculation: bool = False,
    draft_name: str = "",
) -> _engine.Engine:
    model = _load_model(cpu, model_name, precision)
    draft = None
    if draft_name:
        packed = _load_model(cpu, draft_name, "auto")
        plan = MemoryPlan(min(4096, packed.config.max_model_len), 512, 0, state_slot_count=32)
        draft = SimpleNamespace(config=packed.config, tensors=packed.tensors, plan=plan)
    settings = Settings(threads=cpu.threads).apply_device_defaults(False, model.config.is_encoder)
    sizes = {
        "max_model_len": min(4096 if draft else 32_768, model.config.max_model_len),
        "page_count": 1024,
        "max_num_batched_tokens": settings.step_tokens,
    }
    return _engine.Engine(
        cpu,
        model.config,
        model.tensors,
        **sizes,
        max_num_seqs=128,
        speculation=speculation,
        draft=draft,
    )


def run_requests(
    engine: _engine.Engine,
    prompt_tokens: list[list[int]],
    max_tokens: int,
    temperature: float = 0.7,
) -> float:
    """Run the prompts and return the elapsed seconds. If `max_tokens` is 0, embed them."""
    start_time, pending_count = time.perf_counter(), len(prompt_tokens)
    for request_id, prompt in enumerate(prompt_tokens):
        if max_tokens:
            sampling = _engine.Sampling(temperature=temperature, top_p=0.95)
            engine.submit_request(request_id, prompt, max_tokens, sampling)
        else:
            engine.submit_pooling_request(request_id, prompt, _engine.Pooling.MEAN)
    while pending_count:
        select.select([engine], [], [])
        finish_reasons = [output[3] for output in engine.drain_outputs() if output[3] is not None]
        if _engine.FinishReason.FAILED in finish_reasons:
            raise BenchError("the engine failed a request")
        pending_count -= len(finish_reasons)
    return time.perf_counter() - start_time


def profile_workload(
    model_name: str, workload: str, core_count: int, precision: str, isa: str
) -> dict[str, _engine.LoopStats]:
    shared_tokens, user_count, unique_tokens, max_tokens = WORKLOADS[workload]
    cpu = _engine.Processor(core_count, isa, profiled=True)
    model, random = ModelInfo(model_name), Random(0)
    engine = start_engine(cpu, model_name, precision)

    def generate_tokens(token_count: int) -> list[int]:
        return model.encode_text(prompts.generate_text(token_count + 1, random))[:token_count]

    prefix = generate_tokens(shared_tokens)
    run_requests(engine, [[*prefix, 5]], min(1, max_tokens))
    prompt_tokens = [prefix + generate_tokens(unique_tokens) for _ in range(user_count)]
    cpu.drain_profile()
    run_requests(engine, prompt_tokens, max_tokens)
    return cpu.drain_profile()


def print_profile(loops: dict[str, _engine.LoopStats], barrier_seconds: float) -> None:
    def get_single_core_seconds(stats: _engine.LoopStats) -> float:
        return stats.serial_seconds + stats.work_seconds

    def get_parallel_seconds(stats: _engine.LoopStats) -> float:
        return stats.serial_seconds + stats.span_seconds + stats.barrier_count * barrier_seconds

    single_core_seconds = sum(map(get_single_core_seconds, loops.values()))
    parallel_seconds = sum(map(get_parallel_seconds, loops.values()))
    print(
        f"{single_core_seconds:.3f} s on one core, and a speedup of "
        f"{single_core_seconds / parallel_seconds:.1f} with "
        f"{sum(stats.barrier_count for stats in loops.values())} barriers "
        f"of {barrier_seconds * 1e6:g} us"
    )
    print(f"{'':14}    ms  share  serial  tasks  speedup")
    for operation, stats in sorted(loops.items(), key=lambda entry: -entry[1].work_seconds):
        total = get_single_core_seconds(stats)
        print(
            f"{operation:14} {1000 * total:5.0f} {total / single_core_seconds:6.1%} "
            f"{stats.serial_seconds / total:7.1%} "
            f"{stats.task_count / stats.loop_count:6.0f} "
            f"{total / get_parallel_seconds(stats):8.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.steps", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default=MEDIUM_MODEL)
    parser.add_argument("--cores", dest="core_counts", type=int, nargs="+", default=[16, 64])
    parser.add_argument(
        "--barrier-us", type=float, default=2, help="the cost of one parallel loop (default: 2)"
    )
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--isa", default="")
    arguments = parser.parse_args()
    for workload in arguments.workloads:
        model_name = EMBEDDING_MODEL if workload == "embed" else arguments.model
        for core_count in arguments.core_counts:
            loops = profile_workload(
                model_name, workload, core_count, arguments.precision, arguments.isa
            )
            print(f"\n{workload} on {core_count} cores: ", end="")
            print_profile(loops, arguments.barrier_us / 1e6)


if __name__ == "__main__":
    main()
