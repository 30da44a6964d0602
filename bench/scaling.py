"""Measure the engine's speedup over thread counts, on a model with random weights.

This needs no network. The workloads are those of bench.steps, with random token ids.
"""

import argparse
import os
import tempfile
from pathlib import Path
from random import Random

from bench.random_models import SHAPES, save_random_model
from bench.steps import WORKLOADS, run_requests, start_engine
from tiercel import _engine
from tiercel.models.devices import create_processor
from tiercel.process import resources

# This makes a random model's distribution about as peaked as a trained one's, for top_p.
_TEMPERATURE = 0.15


def measure_rate(engine: _engine.Engine, workload_name: str, repeat_count: int) -> float:
    """Return the best rate in output tokens per second, or in prompt tokens for a prefill."""
    shared_tokens, user_count, unique_tokens, max_tokens = WORKLOADS[workload_name]
    random = Random(workload_name)

    def generate_tokens(token_count: int) -> list[int]:
        return random.choices(range(256), k=token_count)

    prefix = generate_tokens(shared_tokens)
    run_requests(engine, [[*prefix, 5]], 2)
    seconds = min(
        run_requests(
            engine,
            [prefix + generate_tokens(unique_tokens) for _ in range(user_count)],
            max_tokens,
            _TEMPERATURE,
        )
        for _ in range(repeat_count)
    )
    return user_count * (max_tokens if max_tokens > 1 else unique_tokens) / seconds


def main() -> None:
    core_count = resources.count_usable_cores()
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[n for n in WORKLOADS if n != "embed"])
    parser.add_argument("--shape", choices=SHAPES, default="SmolLM2-360M")
    parser.add_argument(
        "--threads",
        dest="thread_counts",
        type=int,
        nargs="+",
        default=[*(count for count in (1, 4, 16, 64) if count < core_count), core_count],
    )
    parser.add_argument("--repeats", dest="repeat_count", type=int, default=2)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--isa", default="")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TIERCEL_CACHE"] = str(Path(directory, "cache"))
        model_directory = Path(directory, "model")
        save_random_model(arguments.shape, model_directory, "cpu")
        first_rates: dict[str, float] = {}
        for thread_count in arguments.thread_counts:
            cpu = create_processor(thread_count, arguments.isa)
            engine = start_engine(cpu, str(model_directory), arguments.precision)
            for name in arguments.workloads:
                rate = measure_rate(engine, name, arguments.repeat_count)
                speedup = rate / first_rates.setdefault(name, rate)
                print(
                    f"{thread_count:3} threads, {cpu.isa}: {name:12} {rate:8.1f} tok/s "
                    f"{speedup:5.1f}x",
                    flush=True,
                )
            del engine


if __name__ == "__main__":
    main()
