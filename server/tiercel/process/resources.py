"""The CPU cores and memory available to this process, including cgroup limits."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path("/")


def count_usable_cores(root: Path = _ROOT) -> int:
    """Return the number of physical cores in the affinity mask, capped by the cgroup quota.

    A core's second hardware thread adds no vector units, and would slow every barrier.
    """
    limits = [count_physical_cores(os.sched_getaffinity(0), root)]
    for group in _iter_cgroups(root, "cpu"):
        quota = _read_text(group / "cpu.max").split() or [
            _read_text(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if quota[0].isdigit():  # otherwise "max", "-1" or absent
            limits.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def count_physical_cores(cpus: Iterable[int], root: Path) -> int:
    topology = root / "sys/devices/system/cpu"
    return len(
        {_read_text(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    )


def get_available_memory(root: Path = _ROOT) -> int:
    """Return the bytes that can be allocated without swapping. The page cache counts as free."""
    limits = [_read_counters(root / "proc/meminfo")["MemAvailable:"] * 1024]
    for group in _iter_cgroups(root, "memory"):
        limit = _read_text(group / "memory.max") or _read_text(group / "memory.limit_in_bytes")
        if limit.isdigit():
            counters = _read_counters(group / "memory.stat")
            unreclaimable = (
                ("anon", "shmem") if "anon" in counters else ("total_rss", "total_shmem")
            )
            limits.append(int(limit) - sum(counters.get(name, 0) for name in unreclaimable))
    return max(0, min(limits))


def _iter_cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors, whose limits also apply."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read_text(path: Path) -> str:
    return path.read_text().strip() if os.access(path, os.R_OK) else ""


def _read_counters(path: Path) -> dict[str, int]:
    return {
        columns[0]: int(columns[1]) for columns in map(str.split, _read_text(path).splitlines())
    }
