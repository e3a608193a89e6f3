"""Counts the cores that are worth a thread. Where work is split evenly, a slow core sets the pace."""

import ctypes
import os
import struct
import subprocess
import sys
from pathlib import Path

import psutil

# Arm's middle cores have most of the capacity of its largest, and its efficiency cores under half.
_LEAST_CAPACITY = 0.6


def performance_cores(root: Path) -> int:
    return _on_this_system(root) or int(psutil.cpu_count(logical=False) or 1)


def _on_this_system(root: Path) -> int:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-in", "hw.perflevel0.physicalcpu"]
        return int(subprocess.run(command, capture_output=True, check=False).stdout.strip() or 0)
    if sys.platform == "win32":
        size, table = ctypes.c_ulong(), ctypes.create_string_buffer(1 << 16)
        found = ctypes.windll.kernel32.GetSystemCpuSetInformation(
            table, len(table), ctypes.byref(size), None, 0
        )
        return fastest_of_cpu_sets(table.raw[: size.value]) if found else 0
    return _on_linux(root / "sys/devices") if hasattr(os, "sched_getaffinity") else 0


def fastest_of_cpu_sets(table: bytes) -> int:
    """From Windows' `SYSTEM_CPU_SET_INFORMATION`: a size, and further on the group, core and class."""
    classes, start = {}, 0
    while start < len(table):
        size, group, core, efficiency_class = struct.unpack_from("<I8xHxB2xB", table, start)
        classes[group, core], start = efficiency_class, start + size
    return sum(each == max(classes.values()) for each in classes.values())


def _on_linux(devices: Path) -> int:
    def read(cpu: int, name: str) -> str:
        path = devices / f"system/cpu/cpu{cpu}" / name
        return path.read_text() if path.exists() else ""

    allowed = os.sched_getaffinity(0)
    atoms = devices / "cpu_atom/cpus"  # Intel's efficiency cores, as in "16-23,30".
    for span in atoms.read_text().replace(",", " ").split() if atoms.exists() else ():
        first, *rest = map(int, span.split("-"))
        allowed = allowed.difference(range(first, max([first, *rest]) + 1))
    capacities = {cpu: int(read(cpu, "cpu_capacity") or 1) for cpu in allowed or os.sched_getaffinity(0)}
    fast = [
        cpu for cpu, capacity in capacities.items() if capacity >= _LEAST_CAPACITY * max(capacities.values())
    ]
    return len({read(cpu, "topology/thread_siblings_list") or cpu for cpu in fast})
