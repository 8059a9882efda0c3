"""How much of each draft is worth verifying."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from operator import mul
from typing import TypeAlias

import numpy as np

StepCost: TypeAlias = Callable[[int], float]  # rows -> seconds


def interpolated_cost(measured: Mapping[int, float]) -> StepCost:
    """Straight lines between measured row counts. Past the last, cost grows in proportion to rows."""
    counts = sorted(measured)
    seconds = np.maximum.accumulate([measured[count] for count in counts])  # noise must not make rows look free
    table: list[float] = np.interp(range(counts[-1]), counts, seconds).tolist()
    per_row = float(seconds[-1]) / counts[-1]
    return lambda rows: table[rows] if rows < len(table) else rows * per_row


def plan(chances: list[list[float]], widths: list[int], rows: int, spare_rows: int, cost: StepCost) -> list[int]:
    """The length of each draft that gives the most expected tokens per second, which may be none at all.

    The step has `rows` rows already, each worth one token, and has room for `spare_rows` more.
    Each token of a draft takes that draft's width in rows.
    """
    # A token is worth the chance that the walk accepts it. That falls along a draft, so the best ones form prefixes.
    worths = [(worth, draft) for draft, each in enumerate(chances) for worth in accumulate(each, mul)]
    worths.sort(key=lambda pair: -pair[0] / widths[pair[1]])
    extras = accumulate((widths[draft] for _, draft in worths), initial=0)
    expected = accumulate((worth for worth, _ in worths), initial=float(rows))
    rates = [tokens / cost(rows + extra) for extra, tokens in zip(extras, expected, strict=True) if extra <= spare_rows]
    lengths = [0] * len(chances)
    for _, draft in worths[: rates.index(max(rates))]:
        lengths[draft] += 1
    return lengths
