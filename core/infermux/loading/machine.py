"""What this process may use of the machine, inside a container too."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

from infermux.loading.cores import performance_cores


def default_threads(root: Path = Path("/")) -> int:
    """The physical cores without the efficiency cores, or fewer where affinity or a CPU quota says so."""
    limits = [performance_cores(root)]
    for group in _control_groups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # Absent, or "max".
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    limits.append(math.floor(quota / period))
    return max(1, min(limits))


def default_kv_cache_bytes(root: Path = Path("/")) -> int:
    """A quarter of the memory."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _control_groups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits) // 4


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control group and its ancestors, in either version's layout."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))
