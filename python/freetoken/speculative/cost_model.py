"""What a forward pass costs in seconds: profiled at start-up, and corrected by every measured pass after that.

    cost = matmuls(rows) + per_key * keys read + per_pair * (row, key) pairs

`matmuls` is piecewise linear: nearly flat while a pass is bound by reading the weights, and then proportional.
"""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freetoken.kv_cache.sequence import TokenSpan

_KNOT_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)  # the cost is linear between these row counts
# How much of a measured error is put down to the machine's speed, and how much to this model's cost curve.
_SLOWDOWN_UPDATE_RATE = 0.2
_CURVE_UPDATE_RATE = 0.06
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
    ) -> None:
        """A pass is expected to take `seconds(workload) * machine.slowdown`, and both factors are learnt.

        Only their product is observed, so they could drift apart. To prevent that, the target's cost model is the
        anchor: its cost for one row stays fixed, and the slowdown takes up any change.
        """
        row_counts = sorted(seconds_by_rows)
        # Noise only ever adds time, and fewer rows cost no more, so cap each timing by those of larger passes.
        descending = [seconds_by_rows[num_rows] for num_rows in reversed(row_counts)]
        seconds = np.minimum.accumulate(descending)[::-1]
        self._knot_seconds = [
            float(np.interp(num_rows, row_counts, seconds)) * max(1, num_rows / row_counts[-1])
            for num_rows in _KNOT_ROWS
        ]
        self._per_key = per_key
        self._per_pair = per_pair
        self._machine = machine
        self._anchor_seconds = self._knot_seconds[0] if is_anchor else None
        self._last_measured_pass = 0

    def seconds(self, workload: Workload) -> float:
        matmuls = sum(weight * self._knot_seconds[knot] for knot, weight in _knot_weights(workload.num_rows))
        return matmuls + workload.num_keys * self._per_key + workload.num_pairs * self._per_pair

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
        error_ratio = (machine.clock() - start) / machine.slowdown / self.seconds(workload)
        self._update(machine, workload, min(max(error_ratio, 1 / _MAX_ERROR_RATIO), _MAX_ERROR_RATIO))

    def _update(self, machine: MachineSpeed, workload: Workload, error_ratio: float) -> None:
        if self.is_stale:  # the other model has kept the slowdown current, so the error is this model's own
            self._scale(error_ratio**0.5)
        else:
            machine.slowdown *= error_ratio**_SLOWDOWN_UPDATE_RATE
            self._update_curve(workload, error_ratio**_CURVE_UPDATE_RATE)
        if self._anchor_seconds:
            machine.slowdown *= self._knot_seconds[0] / self._anchor_seconds
            self._scale(self._anchor_seconds / self._knot_seconds[0])
        machine.num_passes += 1
        self._last_measured_pass = machine.num_passes

    def _scale(self, factor: float) -> None:
        self._knot_seconds = [seconds * factor for seconds in self._knot_seconds]
        self._per_key *= factor
        self._per_pair *= factor

    def _update_curve(self, workload: Workload, factor: float) -> None:
        """Each term takes a share of the correction in proportion to its share of the estimate."""
        estimate = self.seconds(workload)
        self._per_key *= factor ** (workload.num_keys * self._per_key / estimate)
        self._per_pair *= factor ** (workload.num_pairs * self._per_pair / estimate)
        weights = _knot_weights(workload.num_rows)
        for knot, weight in weights:
            self._knot_seconds[knot] *= factor ** (weight * self._knot_seconds[knot] / estimate)

        # More rows cost no less, and no more than in proportion. This also corrects row counts that are never run.
        measured_knot, _ = weights[0]
        measured_seconds = self._knot_seconds[measured_knot]
        for knot, num_rows in enumerate(_KNOT_ROWS):
            proportional_seconds = measured_seconds * num_rows / _KNOT_ROWS[measured_knot]
            low, high = sorted((measured_seconds, proportional_seconds))
            self._knot_seconds[knot] = min(max(self._knot_seconds[knot], low), high)


def _knot_weights(num_rows: int) -> list[tuple[int, float]]:
    """(knot index, weight) pairs that interpolate the cost of `num_rows`. Past the last knot, cost is proportional."""
    if num_rows == 0 or num_rows >= _KNOT_ROWS[-1]:
        return [(len(_KNOT_ROWS) - 1, num_rows / _KNOT_ROWS[-1])]
    above = bisect_right(_KNOT_ROWS, num_rows)
    below = above - 1
    fraction = (num_rows - _KNOT_ROWS[below]) / (_KNOT_ROWS[above] - _KNOT_ROWS[below])
    return [(below, 1 - fraction), (above, fraction)]
