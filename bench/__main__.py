"""Measure Tiercel and the baseline servers through HTTP, against this machine's hardware limits."""

import argparse
import compileall
import json
import secrets
import signal
import sys
import time
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache, reduce
from http.client import HTTPException
from pathlib import Path
from random import Random

import tiercel
from bench.cases import (
    DEFAULT_WORKLOADS,
    FAMILY_CASES,
    ISA_VARIANTS,
    LONG_CONTEXT_CASES,
    MEDIUM_MODEL,
    RANDOM_HYBRID_MODEL,
    START_WORKLOAD,
    TRUNCATED_MODEL,
    VARIANTS,
    WIDE_CASES,
    Case,
)
from bench.errors import BenchError
from bench.machine import (
    CORE_COUNT,
    HardwareLimits,
    get_external_cpu_seconds,
    measure_hardware_limits,
)
from bench.model_info import ModelInfo
from bench.process import launch_server
from bench.report import ALL_WORKLOADS, format_table, summarize_trials
from bench.servers import (
    DEFAULT_SERVERS,
    FAMILY_SERVERS,
    SERVER_FACTORIES,
    TIERCEL_NAME,
    ServerConfig,
)
from bench.trial import Endpoint, TrialResult


@cache
def load_model_info(name: str) -> ModelInfo:
    if name == RANDOM_HYBRID_MODEL:
        from bench.random_hybrid import create_random_hybrid_model

        return ModelInfo(name, create_random_hybrid_model())
    if name == TRUNCATED_MODEL:
        from bench.truncated_model import create_truncated_model

        return ModelInfo(name, create_truncated_model())
    return ModelInfo(name)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--model",
        default=MEDIUM_MODEL,
        help=f"a Hub id, a model directory, {RANDOM_HYBRID_MODEL} or {TRUNCATED_MODEL}",
    )
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*ALL_WORKLOADS, START_WORKLOAD],
        help=f"default: {' '.join(DEFAULT_WORKLOADS)}",
    )
    parser.add_argument("--variant", choices=sorted({*VARIANTS, *ISA_VARIANTS}), default="")
    case_sets = parser.add_mutually_exclusive_group()
    case_sets.add_argument(
        "--families",
        action="store_true",
        help="run single, prefill, crowd and agents on a MoE and a hybrid model instead",
    )
    case_sets.add_argument(
        "--long-context",
        action="store_true",
        help="run prefill and single at 8,000 and 32,000 tokens instead",
    )
    case_sets.add_argument(
        "--wide",
        action="store_true",
        help="run a fixed set of other sizes, features and variants instead of --workloads",
    )
    parser.add_argument(
        "--servers",
        nargs="+",
        choices=SERVER_FACTORIES,
        help="the servers to launch; default: Tiercel and the baselines",
    )
    parser.add_argument(
        "--url", nargs="+", default=[], metavar="NAME=URL", help="servers that are already running"
    )
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--seed", type=int, help="the prompt seed; default: 0, or random with --url"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also save an SVG or PNG chart")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not all("=http" in entry for entry in arguments.url):
        parser.error("--url takes NAME=URL, such as tiercel=http://127.0.0.1:8000")
    default_servers = FAMILY_SERVERS if arguments.families else DEFAULT_SERVERS
    arguments.servers = arguments.servers or ([] if arguments.url else default_servers)
    if not arguments.servers and arguments.workloads == [START_WORKLOAD]:
        parser.error("the start workload requires --servers, because it times their launch")
    selected_cases = [
        Case.from_workload(workload, arguments.model, arguments.variant)
        for workload in arguments.workloads or DEFAULT_WORKLOADS
    ]
    if arguments.families:
        selected_cases = FAMILY_CASES
    elif arguments.long_context:
        selected_cases = LONG_CONTEXT_CASES
    arguments.cases = WIDE_CASES if arguments.wide else selected_cases
    if arguments.seed is None:  # A running server may have cached an earlier run's prompts.
        arguments.seed = secrets.randbits(32) if arguments.url else 0
    return arguments


def run_trial(case: Case, server: ServerConfig | Endpoint, seed: str) -> TrialResult:
    """Run `case` once. A ServerConfig gets a new process, so that no trial affects another."""

    def run_workload(endpoint: Endpoint) -> TrialResult:
        random = Random(f"{seed} {case.workload}")
        return ALL_WORKLOADS[case.workload].run_trial(endpoint, load_model_info(case.model), random)

    if isinstance(server, Endpoint):
        return run_workload(server)
    start_time, start_external_seconds = time.perf_counter(), get_external_cpu_seconds()
    with launch_server(server.command, server.ready_path, server.endpoint.credentials) as running:
        if case.workload == START_WORKLOAD:
            result = TrialResult(running.start_seconds)
        else:
            result = run_workload(replace(server.endpoint, url=running.url))
    result.peak_bytes = running.peak_bytes
    external_seconds = get_external_cpu_seconds() - start_external_seconds
    result.external_cores = external_seconds / (time.perf_counter() - start_time)
    return result


def prepare_servers(
    case: Case, arguments: argparse.Namespace
) -> dict[str, ServerConfig | Endpoint]:
    """Build the servers, convert the model and fill the caches before anything is timed."""
    servers: dict[str, ServerConfig | Endpoint] = {
        name: config
        for name in arguments.servers
        if (config := SERVER_FACTORIES[name](case, load_model_info(case.model)))
    }
    if case.workload != START_WORKLOAD:
        named_urls = (entry.split("=", 1) for entry in arguments.url)
        return servers | {name: Endpoint(url) for name, url in named_urls}
    for server in servers.values():
        run_trial(case, server, "")
    return servers


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwinding stops the server.
    # Compile the bytecode, as every installation except an editable one does.
    compileall.compile_dir(tiercel.__path__[0], quiet=1)
    servers_by_case = {case: prepare_servers(case, arguments) for case in arguments.cases}
    probes = [measure_hardware_limits()]
    trials: dict[Case, dict[str, list[TrialResult]]] = defaultdict(lambda: defaultdict(list))
    for index in range(arguments.rounds):
        for case, servers in servers_by_case.items():
            # The order alternates, so that a drift in the machine's speed favors no server.
            for name in reversed(servers) if index % 2 else servers:
                label = f"round {index + 1}: {case} on {name}"
                try:
                    result = run_trial(case, servers[name], f"{arguments.seed} round {index + 1}")
                except (BenchError, OSError, HTTPException) as error:
                    if name == TIERCEL_NAME or not arguments.wide:
                        sys.exit(f"{label} failed: {error}")
                    print(f"{label} is skipped: {str(error).splitlines()[0]}", file=sys.stderr)
                    continue
                trials[case][name].append(result)
                note = f" (other processes used {result.external_cores:.1f} cores)"
                print(f"{label}: {result.score:.2f}{note * result.is_disturbed}", file=sys.stderr)
        probes.append(measure_hardware_limits())

    # Bandwidth drifts on a shared host. The limit is the highest probe; the lowest is also printed.
    limits = reduce(HardwareLimits.merge_maxima, probes)
    min_bandwidth = min(probe.bytes_per_second for probe in probes)
    rows = [
        row
        for case, results in trials.items()
        for row in summarize_trials(case, results, load_model_info(case.model), limits)
    ]
    print(
        f"{CORE_COUNT} cores: {limits.ops_per_second / 1e9:.0f} G int8 op/s "
        f"({limits.isa}), {limits.bytes_per_second / 1e9:.1f} GB/s "
        f"(lowest probe {min_bandwidth / 1e9:.1f})\n\n{format_table(rows)}"
    )
    if arguments.json:
        header = {"seed": arguments.seed, "cores": CORE_COUNT, **asdict(limits)}
        report = header | {"probes": [*map(asdict, probes)], "rows": [*map(asdict, rows)]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if arguments.chart:
        from bench.chart import save_chart

        save_chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
