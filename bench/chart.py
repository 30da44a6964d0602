"""A bar chart of each server's score as a multiple of the best baseline's."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.cases import START_WORKLOAD
from bench.report import ReportRow
from bench.servers import TIERCEL_NAME

_COLORS = {TIERCEL_NAME: "#c2410c", "llama-server": "#475569", "openvino": "#94a3b8"}


def save_chart(rows: list[ReportRow], path: Path) -> None:
    rows = [row for row in rows if row.times_best_peer and not row.case.startswith(START_WORKLOAD)]
    row_cases = [row.case for row in rows]
    cases = list(dict.fromkeys(row_cases))
    positions = [index + cases.index(row.case) * 0.8 for index, row in enumerate(rows)]
    figure = Figure(figsize=(8, 0.8 + 0.19 * positions[-1]), layout="constrained")
    axes = figure.subplots()
    ratios = [row.times_best_peer or 0 for row in rows]
    bars = axes.barh(positions, ratios, color=[_COLORS.get(row.server, "#cbd5e1") for row in rows])
    labels = [f"{row.server}, {row.median:,.0f} {row.unit}" for row in rows]
    axes.bar_label(bars, labels, padding=4, size=8)
    axes.set_yticks([positions[row_cases.index(case)] for case in cases], cases)
    axes.set(
        xlabel="times the best baseline", xlim=(0, 1.35 * max(ratios)), ylim=(positions[-1] + 1, -1)
    )
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tiercel"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
