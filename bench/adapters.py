"""Compare unmerged LoRA adapters with their base model on `crowd`: `python -m bench.adapters`."""

import sys
from itertools import cycle
from random import Random
from statistics import median

from bench.cases import MEDIUM_MODEL, Case
from bench.lora import create_random_adapter
from bench.model_info import ModelInfo
from bench.process import launch_server
from bench.servers import configure_tiercel
from bench.workloads import STREAMING_WORKLOADS
from tiercel.client.timing import time_chat_requests

_ADAPTER_COUNT, _ROUND_COUNT = 16, 5


def main(model_name: str = MEDIUM_MODEL) -> None:
    model, workload, random = ModelInfo(model_name), STREAMING_WORKLOADS["crowd"], Random(0)
    adapter_names = [f"a{index}" for index in range(_ADAPTER_COUNT)]
    routing_keys_by_mix = {
        "base": [""],
        "1 adapter": adapter_names[:1],
        "base and 3": ["", *adapter_names[:3]],
        "base and 7": ["", *adapter_names[:7]],
        "16 adapters": adapter_names,
    }
    rates_by_mix: dict[str, list[float]] = {mix: [] for mix in routing_keys_by_mix}
    flags = [
        f"--adapter={name}={create_random_adapter(model, seed)}"
        for seed, name in enumerate(adapter_names)
    ]
    config = configure_tiercel(Case("crowd", model_name), model, *flags)
    with launch_server(config.command, config.ready_path) as server:
        for _ in range(_ROUND_COUNT):
            for mix, routing_keys in routing_keys_by_mix.items():
                pairs = zip(workload.make_bodies(model, random), cycle(routing_keys))
                bodies = [body | {"routing_key": key} for body, key in pairs]
                timings = time_chat_requests(server.url, bodies, workload.user_count)
                rates_by_mix[mix].append(workload.compute_score(timings))
    for mix, rates in rates_by_mix.items():
        ratio = median(map(float.__truediv__, rates, rates_by_mix["base"]))
        print(f"{mix}: {median(rates):.0f} {workload.unit}, {ratio:.0%} of the base model's rate")


if __name__ == "__main__":
    main(*sys.argv[1:])
