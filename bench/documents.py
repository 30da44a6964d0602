"""Measure how text extraction scales with a document's size: `python -m bench.documents`.

Each format is read at a usual size and at ten times that size, each time in a new process. The
growth excludes the cost of a one-section document, which is mostly that of imports. The exit status
is 1 if the CPU time or the peak memory grows more than twice as fast as the document.
"""

import argparse
import subprocess
import sys
from typing import NamedTuple

from bench.document_samples import REPORT_GENERATORS

_SIZE_FACTOR = 10
_MIN_COUNTED_MIB = 4  # Less memory than this is within an allocator's granularity.
# getrusage would report at least the peak memory of the parent process.
_EXTRACTION_SCRIPT = """
import pathlib, sys, time
from tiercel.documents.readers import read_document
read_document(sys.stdin.buffer.read(), sys.argv[1]).encode()
peak_kib = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(time.process_time(), int(peak_kib) / 1024)
"""


class _Cost(NamedTuple):
    cpu_seconds: float
    peak_mib: float


def _measure_cost(suffix: str, section_count: int, round_count: int) -> _Cost:
    data, command = (
        REPORT_GENERATORS[suffix](section_count),
        [sys.executable, "-c", _EXTRACTION_SCRIPT, suffix],
    )
    outputs = (subprocess.check_output(command, input=data) for _ in range(round_count))
    return min(_Cost(*map(float, output.split())) for output in outputs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--formats", nargs="+", choices=REPORT_GENERATORS, default=REPORT_GENERATORS
    )
    parser.add_argument(
        "--sections", type=int, default=100, help="of the usual size; about a page each"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = parser.parse_args()
    is_linear = True
    for suffix in arguments.formats:
        counts = (1, arguments.sections, _SIZE_FACTOR * arguments.sections)
        base, usual, large = (_measure_cost(suffix, count, arguments.rounds) for count in counts)
        time_growth = (large.cpu_seconds - base.cpu_seconds) / (
            usual.cpu_seconds - base.cpu_seconds
        )
        usual_mib = max(usual.peak_mib - base.peak_mib, _MIN_COUNTED_MIB)
        memory_growth = (large.peak_mib - base.peak_mib) / usual_mib
        costs = (
            f"{cost.cpu_seconds:6.2f} s {cost.peak_mib:4.0f} MiB" for cost in (base, usual, large)
        )
        growth = f"time x{time_growth:.1f}, memory x{memory_growth:.1f}"
        print(f"{suffix:5}{' | '.join(costs)} | {growth}", flush=True)
        is_linear &= max(time_growth, memory_growth) < 2 * _SIZE_FACTOR
    return not is_linear


if __name__ == "__main__":
    sys.exit(main())
