"""What a forward pass costs: timed at start, and corrected by every pass after that."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freetoken.engine.model_runner import Span

_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)  # row counts between which cost is a straight line
_PACE_RATE, _SHAPE_RATE = 0.2, 0.06
_STALE = 200  # passes of other models
_OUTLIER = 1.3  # a pass that is off by more was interrupted, and counts as off by this much


class Load(NamedTuple):
    rows: int = 0
    keys: int = 0  # read from the KV cache: each sequence's length, once
    pairs: int = 0  # of a row and a key that it attends to

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Load":
        return total(cls.at(span.start, len(span.tokens)) for span in spans)

    @classmethod
    def at(cls, position: int, rows: int, keys_shared: bool = False) -> "Load":
        """Rows of one sequence. They read no keys of their own if they ride with others of that sequence."""
        return cls(rows, 0 if keys_shared else position, rows * position)

    def plus(self, other: "Load") -> "Load":
        return Load(self.rows + other.rows, self.keys + other.keys, self.pairs + other.pairs)


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


@dataclass
class Pace:
    """How much slower the machine runs now than at start. Models share it, so that their costs stay comparable."""

    clock: Callable[[], float]
    factor: float = 1.0
    passes: int = 0


class StepCost:
    """Seconds for a load, at the pace of the start. Without a `pace` it stays as it was given.

    Only cost times pace is ever observed, so the two could drift apart. The target's one-row cost is the `anchor`.
    """

    def __init__(
        self,
        by_rows: Mapping[int, float],
        per_key: float = 0,
        per_pair: float = 0,
        pace: Pace | None = None,
        anchor: bool = False,
    ) -> None:
        counts = sorted(by_rows)
        seconds = np.minimum.accumulate([by_rows[count] for count in counts][::-1])[::-1]  # noise only ever adds
        self._knots = [float(np.interp(rows, counts, seconds)) * max(1, rows / counts[-1]) for rows in _KNOTS]
        self._per_key = per_key
        self._per_pair = per_pair
        self._pace = pace
        self._anchor = self._knots[0] if anchor else None
        self._timed_at = 0

    def __call__(self, load: Load) -> float:
        matmuls = sum(weight * self._knots[index] for index, weight in _weights(load.rows))
        return matmuls + load.keys * self._per_key + load.pairs * self._per_pair

    @property
    def stale(self) -> bool:
        """A model that looks too dear is not run, and so would never be found to be cheaper."""
        return self._pace is not None and self._pace.passes - self._timed_at > _STALE

    @contextlib.contextmanager
    def timing(self, load: Load) -> Iterator[None]:
        start = self._pace.clock() if self._pace else 0.0
        yield
        if self._pace and load.rows:
            ratio = (self._pace.clock() - start) / self._pace.factor / self(load)
            self._learn(self._pace, load, min(max(ratio, 1 / _OUTLIER), _OUTLIER))

    def _learn(self, pace: Pace, load: Load, ratio: float) -> None:
        if self.stale:
            self._scale(ratio**0.5)
        else:
            pace.factor *= ratio**_PACE_RATE
            self._reshape(load, ratio**_SHAPE_RATE)
        if self._anchor:
            pace.factor *= self._knots[0] / self._anchor
            self._scale(self._anchor / self._knots[0])
        self._timed_at = pace.passes = pace.passes + 1

    def _scale(self, factor: float) -> None:
        self._knots = [seconds * factor for seconds in self._knots]
        self._per_key *= factor
        self._per_pair *= factor

    def _reshape(self, load: Load, factor: float) -> None:
        """Each term takes the blame in proportion to its part in the estimate."""
        whole = self(load)
        self._per_key *= factor ** (load.keys * self._per_key / whole)
        self._per_pair *= factor ** (load.pairs * self._per_pair / whole)
        for index, weight in _weights(load.rows):
            self._knots[index] *= factor ** (weight * self._knots[index] / whole)
        # More rows cost no less, and no more than in proportion. So what is seen corrects what is never tried.
        seen = _weights(load.rows)[0][0]
        for index, rows in enumerate(_KNOTS):
            low, high = sorted((self._knots[seen], self._knots[seen] * rows / _KNOTS[seen]))
            self._knots[index] = min(max(self._knots[index], low), high)


def _weights(rows: int) -> list[tuple[int, float]]:
    """The knots that make up the cost of so many rows. Past the last, cost grows in proportion."""
    if rows == 0 or rows >= _KNOTS[-1]:
        return [(len(_KNOTS) - 1, rows / _KNOTS[-1])]
    above = bisect_right(_KNOTS, rows)
    part = (rows - _KNOTS[above - 1]) / (_KNOTS[above] - _KNOTS[above - 1])
    return [(above - 1, 1 - part), (above, part)]
