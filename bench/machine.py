"""The machine's hardware limits, as `probe.cpp` measures them, and its background CPU load."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

CORE_COUNT = len(os.sched_getaffinity(0))

_AVX512_FLAGS = ["-mavx512f", "-mavx512bw", "-mavx512vnni"]
# The flags that compile the probe for each of the engine's instruction sets.
ISA_COMPILER_FLAGS = {
    "amx": [*_AVX512_FLAGS, "-mamx-tile", "-mamx-int8", "-DPROBE_AMX"],
    "avx512_vnni": _AVX512_FLAGS,
    "avx512_bf16": _AVX512_FLAGS,
    "avx2_vnni": ["-mavx2", "-mavxvnni"],
    "avx2": ["-mavx2"],
    "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    "neon": ["-march=armv8.2-a+dotprod"],
}


@dataclass(frozen=True)
class HardwareLimits:
    isa: str
    ops_per_second: float  # int8 operations; a multiply-add counts as two.
    bytes_per_second: float

    def merge_maxima(self, other: "HardwareLimits") -> "HardwareLimits":
        return HardwareLimits(
            self.isa,
            max(self.ops_per_second, other.ops_per_second),
            max(self.bytes_per_second, other.bytes_per_second),
        )


def measure_hardware_limits(isa: str = "", thread_count: int = CORE_COUNT) -> HardwareLimits:
    """Without `isa`, measure the processor's fastest vector instructions."""
    source = Path(__file__).with_name("probe.cpp")
    flags = [
        "-std=c++20",
        "-O2",
        "-pthread",
        *(ISA_COMPILER_FLAGS[isa] if isa else ["-march=native"]),
    ]
    with tempfile.TemporaryDirectory() as directory:
        probe = Path(directory, "probe")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", probe], check=True)
        return HardwareLimits(**json.loads(subprocess.check_output([probe, str(thread_count)])))


def get_external_cpu_seconds() -> float:
    """Return the cumulative busy time of the cores in this process's affinity mask.

    The time of this process and of its terminated children is excluded.
    """
    all_core_times = psutil.cpu_times(percpu=True)
    core_times = (all_core_times[core] for core in os.sched_getaffinity(0))
    busy_seconds = sum(times.user + times.nice + times.system + times.steal for times in core_times)
    return busy_seconds - sum(os.times()[:4])
