"""Heartbeats, which let the supervisor tell a stalled process from a slow one."""

import mmap
import struct
from pathlib import Path

HEARTBEAT_INTERVAL_S = 0.25  # the longest interval between an idle process's heartbeats

_COUNTER = struct.Struct("Q")
_MIN_BUSY_CPU_SHARE = 0.02  # a process that uses less of a core than this, over the timeout, counts as idle
_BUSY_TIMEOUT_FACTOR = 60


class Heartbeat:
    """A counter in shared memory, which a child increments in every iteration of its main loop."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(_COUNTER.size)
            self._memory = mmap.mmap(file.fileno(), _COUNTER.size)

    @property
    def count(self) -> int:
        (count,) = _COUNTER.unpack(self._memory)
        return int(count)

    def beat(self) -> None:
        _COUNTER.pack_into(self._memory, 0, self.count + 1)


class StallDetector:
    """A process has stalled if it neither beats nor uses the CPU for `timeout_s`.

    One that uses the CPU without beating may be in a step that takes minutes, but also in an endless loop or waiting
    for a hung GPU. It gets _BUSY_TIMEOUT_FACTOR times as long.

    Time is counted in polls and not by the clock, so none passes while the machine or container is suspended.
    """

    def __init__(self, timeout_s: float, poll_interval_s: float) -> None:
        self._timeout_polls = timeout_s / poll_interval_s
        self._min_busy_cpu_s = _MIN_BUSY_CPU_SHARE * timeout_s
        self._last_num_beats = 0
        self._cpu_s_when_last_active = 0.0
        self._polls_since_beat = 0
        self._polls_since_active = 0  # since it last beat or used the CPU

    def poll(self, num_beats: int, cpu_s: float) -> bool:
        """Record the process's heartbeat count and total CPU time, and return whether it has stalled."""
        is_loading = num_beats == 0  # loading has no time limit
        if is_loading or num_beats != self._last_num_beats:
            self._last_num_beats = num_beats
            self._polls_since_beat = 0
        else:
            self._polls_since_beat += 1

        is_busy = cpu_s - self._cpu_s_when_last_active > self._min_busy_cpu_s
        if self._polls_since_beat == 0 or is_busy:
            self._cpu_s_when_last_active = cpu_s
            self._polls_since_active = 0
        else:
            self._polls_since_active += 1

        return (
            self._polls_since_active >= self._timeout_polls
            or self._polls_since_beat >= _BUSY_TIMEOUT_FACTOR * self._timeout_polls
        )
