import os
import struct

import pytest

from infermux.loading.cores import fastest_of_cpu_sets
from infermux.loading.machine import default_kv_cache_bytes, default_threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def with_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return tmp_path

    return with_files


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 16),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 16),
        ({"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/cpu.max": "300000 100000\n"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/box\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        ({f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8}" for n in range(16)}, 8),
        ({"sys/devices/cpu_atom/cpus": "8-13,15\n"}, 9),
        ({"sys/devices/cpu_atom/cpus": "0-15\n"}, 16),  # The affinity mask has nothing better.
        (
            {
                f"sys/devices/system/cpu/cpu{n}/cpu_capacity": f"{(1024, 870, 400, 400)[n % 4]}"
                for n in range(16)
            },
            8,
        ),
    ],
)
def test_threads_of_sixteen_visible_cores(machine, files, threads):
    assert default_threads(machine(files)) == threads


def test_a_containers_memory_bounds_the_cache(machine):
    assert (
        default_kv_cache_bytes(machine({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "4000"}))
        == 1000
    )


def test_windows_counts_each_core_of_the_fastest_class_once():
    threads = [(0, 1), (0, 1), (2, 1), (2, 1), (4, 0), (5, 0), (6, 0)]
    entries = (
        struct.pack("<IIIHBBBBBB12x", 32, 0, n, 0, n, core, 0, 0, kind, 0)
        for n, (core, kind) in enumerate(threads)
    )
    assert fastest_of_cpu_sets(b"".join(entries)) == 2
