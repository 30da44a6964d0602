"""The report: one row for each case and server, formatted as a table."""

from dataclasses import dataclass
from statistics import median

from bench.cases import START_WORKLOAD, Case
from bench.machine import HardwareLimits
from bench.model_info import ModelInfo
from bench.non_streaming import NON_STREAMING_WORKLOADS, NonStreamingWorkload
from bench.servers import TIERCEL_NAME
from bench.trial import TrialResult
from bench.workloads import STREAMING_WORKLOADS, StreamingWorkload

ALL_WORKLOADS: dict[str, StreamingWorkload | NonStreamingWorkload] = {
    **STREAMING_WORKLOADS,
    **NON_STREAMING_WORKLOADS,
}


@dataclass(frozen=True)
class ReportRow:
    """One server's results on one case. The field names are the keys that `--json` writes."""

    case: str
    server: str
    unit: str
    median: float
    rounds: list[float]
    disturbed_rounds: int  # Rounds in which other processes used the same cores.
    times_best_peer: float | None  # Ratio to the best baseline. Lower is better for a duration.
    of_unconstrained: float | None
    limit: float | None
    weight_bytes_per_second: float | None
    first_token_ms: dict[str, float]
    gap_ms: dict[str, float]
    peak_bytes: int | None


def summarize_trials(
    case: Case,
    trials_by_server: dict[str, list[TrialResult]],
    model: ModelInfo,
    limits: HardwareLimits,
) -> list[ReportRow]:
    workload = ALL_WORKLOADS.get(case.workload)
    # The limits assume one byte per weight and the widest instruction set, with no adapter.
    limit = (
        workload.compute_limit(model, limits) if workload and case.variant in ("", "tls") else None
    )
    medians = {
        name: median(trial.score for trial in trials) for name, trials in trials_by_server.items()
    }
    baseline_scores = [
        score for name, score in medians.items() if not name.startswith(TIERCEL_NAME)
    ]
    select_best = min if case.workload in (START_WORKLOAD, "latency") else max
    best_baseline = select_best(baseline_scores, default=None)
    is_bandwidth_bound = limit and case.workload == "single"
    return [
        ReportRow(
            str(case),
            name,
            workload.unit if workload else "s",
            medians[name],
            [trial.score for trial in trials],
            sum(trial.is_disturbed for trial in trials),
            medians[name] / best_baseline if best_baseline else None,
            _compute_unconstrained_ratio(trials),
            limit,
            medians[name] * model.weight_count if is_bandwidth_bound and "q4" not in name else None,
            _compute_percentiles_ms(
                [seconds for trial in trials for seconds in trial.first_token_seconds]
            ),
            _compute_percentiles_ms([seconds for trial in trials for seconds in trial.gap_seconds]),
            max((trial.peak_bytes for trial in trials if trial.peak_bytes), default=None),
        )
        for name, trials in trials_by_server.items()
    ]


def format_table(rows: list[ReportRow]) -> str:
    """Return the rows as a Markdown table, with padded columns so that a terminal aligns them."""
    cells = [_format_cells(row) for row in rows]
    widths = {title: max(len(title), *(len(row[title]) for row in cells)) for title in cells[0]}
    header = {title: title for title in widths}
    separator = {title: "-" * width for title, width in widths.items()}
    return "\n".join(
        f"| {' | '.join(line[title].ljust(width) for title, width in widths.items())} |"
        for line in [header, separator, *cells]
    )


def _compute_unconstrained_ratio(trials: list[TrialResult]) -> float | None:
    ratios = [
        trial.score / trial.unconstrained_score for trial in trials if trial.unconstrained_score
    ]
    return median(ratios) if ratios else None


def _compute_percentiles_ms(seconds: list[float]) -> dict[str, float]:
    ordered = sorted(seconds)
    return {f"p{p}": 1000 * ordered[len(ordered) * p // 100] for p in (50, 90, 99) if ordered}


def _format_cells(row: ReportRow) -> dict[str, str]:
    digits = 2 if row.case.startswith(START_WORKLOAD) else 1
    return {
        "case": row.case,
        "server": row.server,
        "median": f"{row.median:.{digits}f} {row.unit}",
        "range": f"{min(row.rounds):.{digits}f}-{max(row.rounds):.{digits}f}",
        "x baseline": f"{row.times_best_peer:.2f}" if row.times_best_peer else "",
        "of unconstrained": f"{row.of_unconstrained:.0%}" if row.of_unconstrained else "",
        "of limit": f"{row.median / row.limit:.0%} of {row.limit:.0f}" if row.limit else "",
        "GB/s": f"{row.weight_bytes_per_second / 1e9:.1f}" if row.weight_bytes_per_second else "",
        "TTFT ms p50/90/99": "/".join(f"{ms:.0f}" for ms in row.first_token_ms.values()),
        "gap ms p50/90/99": "/".join(f"{ms:.0f}" for ms in row.gap_ms.values()),
        "peak MB": f"{row.peak_bytes / 1e6:.0f}" if row.peak_bytes else "",
        "disturbed": f"{row.disturbed_rounds} of {len(row.rounds)}" if row.disturbed_rounds else "",
    }
