"""Telling a process that is stuck from one that is slow."""

import mmap
import struct
from pathlib import Path

BEAT_S = 0.25  # the longest that an idle process waits between beats
_COUNT = struct.Struct("Q")
_WORKING = 0.02  # of a core
_PATIENCE = 60  # times the timeout, for a process that is working


class Heartbeat:
    """A count in shared memory, which a process raises each time round its loop."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_COUNT.size)
            self._memory = mmap.mmap(file.fileno(), _COUNT.size)

    @property
    def count(self) -> int:
        return int(_COUNT.unpack(self._memory)[0])

    def beat(self) -> None:
        _COUNT.pack_into(self._memory, 0, self.count + 1)


class StallWatch:
    """A step can take minutes, but it uses the processor meanwhile. So might an endless loop or a hung GPU.

    Time is counted in looks and not by the clock, so none passes while the whole machine or container is asleep.
    """

    def __init__(self, timeout_s: float, period_s: float) -> None:
        self._looks = timeout_s / period_s
        self._period_s = period_s
        self._beats = 0
        self._cpu_s = 0.0  # when it was last seen to work
        self._silent = self._idle = 0

    def stalled(self, beats: int, cpu_s: float) -> bool:
        """Take a look. There is no beat until a process has loaded, which may take as long as it likes."""
        self._silent, self._idle = self._silent + 1, self._idle + 1
        if beats != self._beats or not beats:
            self._beats, self._silent = beats, 0
        if not self._silent or cpu_s - self._cpu_s > _WORKING * self._looks * self._period_s:
            self._cpu_s, self._idle = cpu_s, 0
        return self._idle >= self._looks or self._silent >= _PATIENCE * self._looks
