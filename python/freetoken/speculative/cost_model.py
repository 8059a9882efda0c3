"""What a forward pass costs in seconds: profiled at start-up, and corrected by every measured pass after that.

    cost = matmuls(rows) + per_key * keys read + per_pair * (row, key) pairs

`matmuls` is piecewise linear: nearly flat while a pass is bound by reading the weights, and then proportional. On a
GPU it is taken at the padded number of rows, so it rises in stairs.
"""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freetoken.kv_cache.sequence import TokenSpan

_KNOT_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)  # the cost is linear between these row counts
_KNOT_ROWS_ARRAY = np.array(_KNOT_ROWS, np.float64)
# How much of the target's error is put down to the machine's speed, and how much of any model's to its cost curve.
_SLOWDOWN_UPDATE_RATE = 0.2
_CURVE_UPDATE_RATE = 0.06
# The share of a knot's correction that its two neighbours also get. Otherwise a row count that came to look dear beside
# them would never be run, and so never corrected. From a half up, a knot could not move against both neighbours.
_NEIGHBOUR_SHARE = 0.4
_HOST_TIME_UPDATE_RATE = 0.25
_NUM_WARM_UP_SAMPLES = 3  # a `HostTime` starts from the least of these, as first calls are often slow
_STALE_AFTER_PASSES = 200  # a cost model is stale once the other one has measured so many passes and it has not
_MAX_ERROR_RATIO = 1.3  # a pass that is off by more was probably interrupted, and counts as off by this much


class Workload(NamedTuple):
    """The size of a forward pass."""

    num_rows: int = 0
    num_keys: int = 0  # read from the KV cache: each sequence's length, once
    num_pairs: int = 0  # of a row and a key that it attends to

    @classmethod
    def of_spans(cls, spans: Iterable[TokenSpan]) -> "Workload":
        return cls.total(cls.of_rows(span.start, len(span.token_ids)) for span in spans)

    @classmethod
    def of_rows(cls, position: int, num_rows: int, keys_shared: bool = False) -> "Workload":
        """Rows of one sequence. With `keys_shared`, other rows of the same pass read its keys anyway."""
        return cls(num_rows, 0 if keys_shared else position, num_rows * position)

    @classmethod
    def total(cls, workloads: Iterable["Workload"]) -> "Workload":
        columns = zip(*workloads, strict=True)
        return cls(*map(sum, columns))

    def plus(self, other: "Workload") -> "Workload":
        return Workload(
            self.num_rows + other.num_rows, self.num_keys + other.num_keys, self.num_pairs + other.num_pairs
        )


@dataclass
class MachineSpeed:
    """Shared by the target's and the draft model's costs, so that a slow spell does not skew one against the other."""

    clock: Callable[[], float]
    slowdown: float = 1.0  # against start-up
    num_passes: int = 0


class CostModel:
    """Seconds for a workload, at the machine's speed at start-up. Without a `machine` it never learns."""

    def __init__(
        self,
        seconds_by_rows: Mapping[int, float],
        per_key: float = 0,
        per_pair: float = 0,
        machine: MachineSpeed | None = None,
        is_anchor: bool = False,
        padded_rows: Sequence[int] = (),
    ) -> None:
        """A pass is expected to take `seconds(workload) * machine.slowdown`, and both factors are learnt.

        Only their product is observed, so they could drift apart. To prevent that, the target's cost model is the
        anchor: its cost for one row stays fixed, and the slowdown takes up any change. Only its passes move the
        slowdown. A draft model's would skew the target's costs for the row counts that are not in use, which the
        planner might then never try again.

        `padded_rows[n]` is the number of rows that a pass of `n` is padded to.
        """
        row_counts = sorted(seconds_by_rows)
        # Noise only ever adds time, and fewer rows cost no more, so cap each timing by those of larger passes.
        descending = [seconds_by_rows[num_rows] for num_rows in reversed(row_counts)]
        seconds = np.minimum.accumulate(descending)[::-1]
        self._knot_seconds = [
            float(np.interp(num_rows, row_counts, seconds)) * max(1, num_rows / row_counts[-1])
            for num_rows in _KNOT_ROWS
        ]
        self.per_key = per_key
        self.per_pair = per_pair
        self._machine = machine
        self._anchor_seconds = self._knot_seconds[0] if is_anchor else None
        self._last_measured_pass = 0
        self._padded_rows = np.array(padded_rows, np.int64)

    def seconds(self, workload: Workload) -> float:
        matmuls = sum(weight * self._knot_seconds[knot] for knot, weight in self._knot_weights(workload.num_rows))
        return matmuls + workload.num_keys * self.per_key + workload.num_pairs * self.per_pair

    def matmul_seconds(self, num_rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """The first term of `seconds`, for an array of row counts."""
        if len(self._padded_rows):
            num_rows = np.maximum(num_rows, self._padded_rows.take(num_rows, mode="clip"))
        seconds: NDArray[np.float64] = np.interp(num_rows, _KNOT_ROWS_ARRAY, self._knot_seconds)
        return seconds * np.maximum(num_rows / _KNOT_ROWS[-1], 1)

    @property
    def slowdown(self) -> float:
        """A time that has just been measured is this many times what it would be in this model's units."""
        return self._machine.slowdown if self._machine else 1.0

    @property
    def is_stale(self) -> bool:
        """A draft model that looks too slow is never run, so it needs a trial pass now and then to prove otherwise."""
        if self._machine is None:
            return False
        return self._machine.num_passes - self._last_measured_pass > _STALE_AFTER_PASSES

    @contextlib.contextmanager
    def measure(self, workload: Workload) -> Iterator[None]:
        """Time the pass that runs within, and learn from it."""
        machine = self._machine
        if machine is None or workload.num_rows == 0:
            yield
            return
        start = machine.clock()
        yield
        self.observe(workload, machine.clock() - start)

    def observe(self, workload: Workload, seconds: float) -> None:
        """Learn from the time that a pass took."""
        if self._machine is not None:
            error_ratio = seconds / self._machine.slowdown / self.seconds(workload)
            self._update(self._machine, workload, min(max(error_ratio, 1 / _MAX_ERROR_RATIO), _MAX_ERROR_RATIO))

    def _update(self, machine: MachineSpeed, workload: Workload, error_ratio: float) -> None:
        if self.is_stale:  # it is seldom measured, so each pass must count for more
            self._scale(error_ratio**0.5)
        else:
            if self._anchor_seconds:
                machine.slowdown *= error_ratio**_SLOWDOWN_UPDATE_RATE
            self._update_curve(workload, error_ratio**_CURVE_UPDATE_RATE)
        if self._anchor_seconds:
            machine.slowdown *= self._knot_seconds[0] / self._anchor_seconds
            self._scale(self._anchor_seconds / self._knot_seconds[0])
        machine.num_passes += 1
        self._last_measured_pass = machine.num_passes

    def _scale(self, factor: float) -> None:
        self._knot_seconds = [seconds * factor for seconds in self._knot_seconds]
        self.per_key *= factor
        self.per_pair *= factor

    def _update_curve(self, workload: Workload, factor: float) -> None:
        """Each term takes a share of the correction in proportion to its share of the estimate."""
        estimate = self.seconds(workload)
        self.per_key *= factor ** (workload.num_keys * self.per_key / estimate)
        self.per_pair *= factor ** (workload.num_pairs * self.per_pair / estimate)
        weights = self._knot_weights(workload.num_rows)
        for knot, weight in weights:
            knot_factor = factor ** (weight * self._knot_seconds[knot] / estimate)
            for nearby in range(max(knot - 1, 0), min(knot + 2, len(_KNOT_ROWS))):
                self._knot_seconds[nearby] *= knot_factor if nearby == knot else knot_factor**_NEIGHBOUR_SHARE

        # More rows cost no less, and no more than in proportion. This also corrects row counts that are never run.
        measured_knot, _ = weights[0]
        measured_seconds = self._knot_seconds[measured_knot]
        for knot, num_rows in enumerate(_KNOT_ROWS):
            proportional_seconds = measured_seconds * num_rows / _KNOT_ROWS[measured_knot]
            low, high = sorted((measured_seconds, proportional_seconds))
            self._knot_seconds[knot] = min(max(self._knot_seconds[knot], low), high)

    def _knot_weights(self, num_rows: int) -> list[tuple[int, float]]:
        """(knot index, weight) pairs that interpolate the cost of `num_rows`. Past the last knot it is proportional."""
        if 0 < num_rows < len(self._padded_rows):
            num_rows = int(self._padded_rows[num_rows])
        if num_rows == 0 or num_rows >= _KNOT_ROWS[-1]:
            return [(len(_KNOT_ROWS) - 1, num_rows / _KNOT_ROWS[-1])]
        above = bisect_right(_KNOT_ROWS, num_rows)
        below = above - 1
        fraction = (num_rows - _KNOT_ROWS[below]) / (_KNOT_ROWS[above] - _KNOT_ROWS[below])
        return [(below, 1 - fraction), (above, fraction)]


class HostTime:
    """A moving average of the time that some work takes the host. One stall barely moves it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._num_samples = 0

    def observe(self, seconds: float) -> None:
        self._num_samples += 1
        if self._num_samples <= _NUM_WARM_UP_SAMPLES:
            self.seconds = min(seconds, self.seconds or seconds)
        else:
            self.seconds += _HOST_TIME_UPDATE_RATE * (min(seconds, 2 * self.seconds) - self.seconds)
