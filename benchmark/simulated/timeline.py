"""Simulated time, for a host thread and one CUDA stream."""

import contextlib
import time
from collections.abc import Callable, Iterator


class Timeline:
    """The host's clock is the CPU time that the engine really takes, plus the time that it would have waited.

    So a wait costs the simulation nothing, and other programs on the machine hardly affect it.
    """

    def __init__(self, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self.gpu_busy_seconds = 0.0
        self.host_waiting_seconds = 0.0
        self.num_waits = 0
        self._cpu_clock = cpu_clock
        self._offset = 0.0
        self._stream_end = 0.0

    def now(self) -> float:
        return self._cpu_clock() + self._offset

    @property
    def stream_end(self) -> float:
        """When all the work that has been queued will have ended."""
        return max(self._stream_end, self.now())

    @contextlib.contextmanager
    def simulating(self) -> Iterator[None]:
        """Stop the host's clock while the simulator itself works."""
        start = self._cpu_clock()
        yield
        self._offset -= self._cpu_clock() - start

    def launch(self, host_seconds: float, gpu_seconds: float) -> None:
        """The host pays for the launch and goes on. The GPU starts the work once it has ended all earlier work."""
        self._offset += host_seconds
        self._stream_end = self.stream_end + gpu_seconds
        self.gpu_busy_seconds += gpu_seconds

    def wait_until(self, moment: float) -> None:
        seconds = max(moment - self.now(), 0)
        self._offset += seconds
        self.host_waiting_seconds += seconds
        self.num_waits += 1
