"""From the timings of replies to what `freetoken bench` reports."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np


class Timing(NamedTuple):
    """One reply. Times are from when it was asked for."""

    task: str
    tokens: int
    steps: int
    first_s: float  # to its first text
    last_s: float  # to its last text
    whole_s: float


@dataclass(frozen=True)
class Figures:
    server: str
    concurrency: int
    requests: int
    tokens: int
    total_tok_s: float  # all streams together, prompts included
    decode_tok_s: float  # of one stream; the geometric mean over tasks
    decode_tok_s_by_task: dict[str, float]
    tokens_per_step: float  # after the first
    first_token_s: dict[str, float]
    latency_s: dict[str, float]

    @classmethod
    def of(cls, server: str, concurrency: int, timings: list[Timing], seconds: float) -> "Figures":
        decoded = [each for each in timings if each.last_s > each.first_s and each.tokens > 1]
        tasks = {task: [each for each in decoded if each.task == task] for task in (each.task for each in decoded)}
        rates = {
            task: sum(each.tokens - 1 for each in replies) / sum(each.last_s - each.first_s for each in replies)
            for task, replies in tasks.items()
        }
        tokens = sum(each.tokens for each in timings)
        return cls(
            server,
            concurrency,
            len(timings),
            tokens,
            tokens / seconds,
            geometric_mean(rates.values()) if rates else 0.0,
            rates,
            sum(each.tokens - 1 for each in decoded) / max(1, sum(each.steps - 1 for each in decoded)),
            _percentiles([each.first_s for each in timings]),
            _percentiles([each.whole_s for each in timings]),
        )


def _percentiles(values: list[float]) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 99)}
