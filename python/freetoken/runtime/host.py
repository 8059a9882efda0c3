"""The memory and CPU cores that this process can use, within a container's cgroup v2 limits."""

import contextlib
import os
import re
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_host_memory(cgroup: Path = _CGROUP) -> int:
    """The bytes of RAM available. The page cache counts as available, since the kernel can drop it."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its limit is "max"
        limit = int((cgroup / "memory.max").read_text())
        used = int((cgroup / "memory.current").read_text())
        stats = (cgroup / "memory.stat").read_text()
        page_cache = sum(int(size) for size in re.findall(r"^(?:in)?active_file (\d+)", stats, re.MULTILINE))
        available = min(available, limit - used + page_cache)
    return available


def default_num_threads(cgroup: Path = _CGROUP) -> int:
    """One thread for each physical core that this process may use. Exceeding a CPU quota would throttle them all."""
    num_cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        num_cpus = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or its quota is "max"
        quota, period = (cgroup / "cpu.max").read_text().split()
        num_cpus = min(num_cpus, max(1, int(quota) // int(period)))
    num_physical_cores = psutil.cpu_count(logical=False) or num_cpus
    return min(num_cpus, num_physical_cores)
