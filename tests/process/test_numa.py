"""The assignment of engine threads to NUMA nodes, on fake sysfs and procfs trees."""

import os

import pytest

from tiercel.process.numa import assign_threads

NODE_0_CPUS, NODE_1_CPUS = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]


@pytest.fixture
def make_root(tmp_path, monkeypatch):
    """Two nodes of four cores with two hardware threads each, and a node without CPUs."""

    def write_tree(usable_cpus=range(16), policy="default", allowed_nodes="0-2"):
        files = {
            "sys/devices/system/node/node0/cpulist": "0-3,8-11",
            "sys/devices/system/node/node1/cpulist": "4-7,12-15",
            "sys/devices/system/node/node2/cpulist": "",
            "proc/self/status": f"Mems_allowed:\t7\nMems_allowed_list:\t{allowed_nodes}\nVmRSS:\t9",
        }
        if policy:
            files["proc/self/numa_maps"] = f"00400000 {policy} file=/usr/bin/python3 N0=2"
        for cpu in range(16):
            name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            files[name] = f"{cpu % 8},{cpu % 8 + 8}"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(usable_cpus))
        return tmp_path

    return write_tree


@pytest.mark.parametrize(("thread_count", "expected"), [(8, (4, 4)), (5, (2, 3)), (16, (8, 8))])
def test_threads_are_divided_among_nodes(make_root, thread_count, expected):
    assert assign_threads(thread_count, make_root()) == [
        (0, NODE_0_CPUS, expected[0]),
        (1, NODE_1_CPUS, expected[1]),
    ]


def test_threads_follow_affinity_mask(make_root):
    root = make_root(usable_cpus=[0, 1, 2, 4, 12])
    assert assign_threads(4, root) == [(0, [0, 1, 2], 3), (1, [4, 12], 1)]


@pytest.mark.parametrize(
    ("thread_count", "options"),
    [
        pytest.param(4, {}, id="threads fit in one node"),
        pytest.param(8, {"usable_cpus": NODE_1_CPUS}, id="numactl --cpunodebind"),
        pytest.param(8, {"policy": "interleave:0-1"}, id="numactl --interleave"),
        pytest.param(8, {"policy": "bind:1"}, id="numactl --membind"),
        pytest.param(8, {"allowed_nodes": "0,2"}, id="cpuset excludes a node's memory"),
        pytest.param(8, {"policy": None}, id="no numa_maps"),
    ],
)
def test_placement_is_left_to_kernel(make_root, thread_count, options):
    assert assign_threads(thread_count, make_root(**options)) == []


def test_no_placement_without_sysfs(tmp_path):
    assert assign_threads(64, tmp_path) == []
