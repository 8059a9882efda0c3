"""How much of the machine this process could take."""

import contextlib
import os
import re
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def host_memory(cgroup: Path = _CGROUP) -> int:
    """In a container, that is what its limit leaves. Cached files count as free, since the system can drop them."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        limit, used = (int((cgroup / f"memory.{name}").read_text()) for name in ("max", "current"))
        files = re.findall(r"^(?:in)?active_file (\d+)", (cgroup / "memory.stat").read_text(), re.MULTILINE)
        available = min(available, limit - used + sum(map(int, files)))
    return available


def default_threads(cgroup: Path = _CGROUP) -> int:
    """One for each physical core that this process may use. More than a container's quota would all be paused."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no container, or no quota
        quota, period = map(int, (cgroup / "cpu.max").read_text().split())
        allowed = min(allowed, max(1, quota // period))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
