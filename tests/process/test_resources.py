"""The usable cores and memory, read from a simulated /proc and /sys."""

import os

import pytest

from tiercel.process import resources


def write_system_files(root, files):
    for name, text in ({"proc/meminfo": "MemAvailable: 67108864 kB"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


CGROUP_FILES = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/app",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "200000 100000",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.stat": "anon 100\nfile 800\nshmem 0",
    },
    "version 1": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/x\n3:memory:/docker/x",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
        "sys/fs/cgroup/memory/memory.stat": "total_rss 100\ntotal_cache 800",
    },
}


@pytest.mark.parametrize("cgroup_version", CGROUP_FILES)
def test_cgroup_limits_cores_and_memory(tmp_path, monkeypatch, cgroup_version):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    root = write_system_files(tmp_path, CGROUP_FILES[cgroup_version])
    assert resources.count_usable_cores(root) == 2
    assert resources.get_available_memory(root) == 900


def test_core_count_follows_affinity_without_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 8})
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = write_system_files(tmp_path, {siblings.format(cpu): "0,8" for cpu in (0, 8)})
    assert resources.count_usable_cores(root) == 3
    assert resources.get_available_memory(root) == 64 * 2**30
