"""How much memory this process could still take."""

import contextlib
import re
from pathlib import Path

import psutil


def host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In a container, that is what its limit leaves. Cached files count as free, since the system can drop them."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        limit, used = (int((cgroup / f"memory.{name}").read_text()) for name in ("max", "current"))
        files = re.findall(r"^(?:in)?active_file (\d+)", (cgroup / "memory.stat").read_text(), re.MULTILINE)
        available = min(available, limit - used + sum(map(int, files)))
    return available
