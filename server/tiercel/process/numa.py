"""Decides whether the engine's threads and memory are placed by NUMA node, and on which nodes."""

import os
from pathlib import Path
from typing import NamedTuple

from tiercel.process.resources import count_physical_cores


class NodeThreads(NamedTuple):
    node_id: int
    cpus: list[int]
    thread_count: int


def assign_threads(thread_count: int, root: Path = Path("/")) -> list[NodeThreads]:
    """Divide the threads among the nodes, in proportion to their usable cores.

    Return an empty list if placement is left to the kernel. That is the case if one node has a core
    for every thread, if the process has a memory policy (as under numactl), or if its cpuset
    excludes the memory of a node whose CPUs it may use.
    """
    usable_cpus = os.sched_getaffinity(0)
    cpus_by_node = {
        int(path.parent.name.removeprefix("node")): cpus
        for path in root.glob("sys/devices/system/node/node*/cpulist")
        if (cpus := usable_cpus & _parse_ranges(path.read_text()))
    }
    core_counts = {node: count_physical_cores(cpus, root) for node, cpus in cpus_by_node.items()}
    if len(core_counts) < 2 or thread_count <= max(core_counts.values()):
        return []
    if not cpus_by_node.keys() <= _list_placeable_nodes(root):
        return []
    nodes, assigned_count, cumulative_cores = [], 0, 0
    for node in sorted(core_counts):
        cumulative_cores += core_counts[node]
        end = thread_count * cumulative_cores // sum(core_counts.values())
        if end > assigned_count:
            nodes.append(NodeThreads(node, sorted(cpus_by_node[node]), end - assigned_count))
        assigned_count = end
    return nodes


def _list_placeable_nodes(root: Path) -> set[int]:
    """Return the nodes whose memory the cpuset allows, or none if there is a memory policy."""
    try:
        # A mapping that has no policy of its own, such as the first, shows the thread's.
        with (root / "proc/self/numa_maps").open("rb") as maps:
            if maps.readline().split()[1:2] != [b"default"]:
                return set()
        status = (root / "proc/self/status").read_text(errors="replace")
    except OSError:
        return set()
    return _parse_ranges(status.partition("Mems_allowed_list:")[2].partition("\n")[0])


def _parse_ranges(text: str) -> set[int]:
    """Parse the kernel's list format, such as "0-3,8"."""
    bounds = (item.split("-") for item in text.replace(",", " ").split())
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}
