"""What the scheduler tells operators: the status line in the log, and the figures behind /metrics."""

import time

from msgspec.structs import replace

from freetoken.kv_cache.page_pool import PagePool
from freetoken.message import Message, StatsMsg, Totals

INTERVAL_S = 5.0
_STATS_S = 0.25


def count_step(totals: Totals, drafters: list[str], accepted: int) -> None:
    """One request's part in a step. `drafters` says where each of its drafts came from."""
    totals.drafted += len(drafters)
    totals.accepted += accepted
    totals.committed += accepted + 1
    for position, drafter in enumerate(drafters):
        for table, key in ((totals.by_position, str(position)), (totals.by_drafter, drafter)):
            counts = table.setdefault(key, [0, 0])
            counts[0] += 1
            counts[1] += position < accepted


class Status:
    """Rates are over the time spent in steps since the last line, so an idle spell does not dilute them."""

    def __init__(self, totals: Totals, pool: PagePool) -> None:
        self._totals = totals
        self._pool = pool
        self._before = replace(totals)
        self._told = (0, 0, 0.0)  # running, waiting, and when
        self.busy_s = 0.0

    def stats(self, running: int, waiting: int, stepped: bool) -> list[Message]:
        """If there is news: at once of the queue, and now and then of the rest."""
        now = time.monotonic()
        is_due = stepped and (not running or now - self._told[2] > _STATS_S)
        if (running, waiting) == self._told[:2] and not is_due:
            return []
        self._told = (running, waiting, now)
        return [StatsMsg(running, waiting, self._pool.held / self._pool.size, self._totals)]

    def line(self, running: int, waiting: int) -> str:
        prefilled, committed, drafted, accepted, preemptions = (
            getattr(self._totals, name) - getattr(self._before, name)
            for name in ("prefilled", "committed", "drafted", "accepted", "preemptions")
        )
        parts = [
            f"running {running}, waiting {waiting}",
            f"KV {self._pool.held / self._pool.size:.1%} in use, {self._pool.cached / self._pool.size:.1%} cached",
            f"prefill {prefilled / self.busy_s:.1f} tok/s, output {committed / self.busy_s:.1f} tok/s",
            f"accepted {accepted} of {drafted} drafts ({accepted / drafted:.0%})" if drafted else "no drafts",
        ]
        if preemptions:
            parts.append(f"preempted {preemptions}")
        self._before, self.busy_s = replace(self._totals), 0.0
        return " | ".join(parts)
