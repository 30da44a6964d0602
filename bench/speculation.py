"""Measure the speedup from speculative decoding in the engine: `python -m bench.speculation`.

Two engines alternate on the same requests, which cancels most of a drift in the machine's speed.
"""

import argparse
import math
from random import Random
from statistics import mean, stdev

from bench import prompts
from bench.cases import LARGE_MODEL, MEDIUM_MODEL, SMALL_MODEL
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo
from bench.steps import run_requests, start_engine
from tiercel.ops import Processor

_WORKLOADS = {"one user": (1, 0.7), "8 users": (8, 0.7)}
_DEFAULT_CASES = [(MEDIUM_MODEL, ""), (LARGE_MODEL, SMALL_MODEL)]  # a model and its draft model
_OUTPUT_TOKENS = 96


def measure_speedup(model_name: str, draft_name: str, round_count: int) -> None:
    print(f"{model_name}, with drafts from {draft_name or 'n-grams'}")
    model, cpu, random = ModelInfo(model_name), Processor(CORE_COUNT), Random(0)
    for label, (user_count, temperature) in _WORKLOADS.items():
        engines = {
            True: start_engine(cpu, model_name, speculation=True, draft_name=draft_name),
            False: start_engine(cpu, model_name),
        }
        log_speedups = []
        for index in range(round_count):
            prompt_tokens = [
                model.encode_chat(prompts.generate_chat(model, 64, random))
                for _ in range(user_count)
            ]
            order = (True, False) if index % 2 else (False, True)
            seconds = {
                enabled: run_requests(engines[enabled], prompt_tokens, _OUTPUT_TOKENS, temperature)
                for enabled in order
            }
            log_speedups.append(math.log(seconds[False] / seconds[True]))
        stats = engines[True].get_stats()
        print(
            f"{label}: {math.exp(mean(log_speedups)):.3f} times as fast, "
            f"with a standard error of {stdev(log_speedups) / round_count**0.5:.3f}; "
            f"{stats.num_accepted_tokens} of {stats.num_draft_tokens} draft tokens were accepted, "
            f"in {round_count * user_count * _OUTPUT_TOKENS} tokens"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speculation", description=__doc__)
    parser.add_argument("model", nargs="?", help="Default: SmolLM2-360M, then 1.7B with a draft.")
    parser.add_argument("--draft", default="", help="A draft model for the given model.")
    parser.add_argument("--rounds", type=int, default=50)
    arguments = parser.parse_args()
    if arguments.draft and not arguments.model:
        parser.error("--draft needs a model")
    cases = [(arguments.model, arguments.draft)] if arguments.model else _DEFAULT_CASES
    for model_name, draft_name in cases:
        measure_speedup(model_name, draft_name, arguments.rounds)


if __name__ == "__main__":
    main()
