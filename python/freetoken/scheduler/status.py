"""The status line in the log."""

from dataclasses import astuple, dataclass, replace

from freetoken.models.pages import PagePool

INTERVAL_S = 5.0


@dataclass
class Totals:
    """All but the last count tokens."""

    prefilled: int = 0
    committed: int = 0
    drafted: int = 0
    accepted: int = 0
    preemptions: int = 0

    def count_step(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self.committed += accepted + 1


class Status:
    """Rates are over the time spent in steps since the last line, so an idle spell does not dilute them."""

    def __init__(self, totals: Totals, pool: PagePool) -> None:
        self._totals = totals
        self._pool = pool
        self._before = replace(totals)
        self.busy_s = 0.0

    def line(self, running: int, waiting: int) -> str:
        new = Totals(*(now - then for now, then in zip(astuple(self._totals), astuple(self._before), strict=True)))
        parts = [
            f"running {running}, waiting {waiting}",
            f"KV {self._pool.held / self._pool.size:.1%} in use, {self._pool.cached / self._pool.size:.1%} cached",
            f"prefill {new.prefilled / self.busy_s:.1f} tok/s, output {new.committed / self.busy_s:.1f} tok/s",
            f"accepted {new.accepted} of {new.drafted} drafts ({new.accepted / new.drafted:.0%})"
            if new.drafted
            else "no drafts",
        ]
        if new.preemptions:
            parts.append(f"preempted {new.preemptions}")
        self._before, self.busy_s = replace(self._totals), 0.0
        return " | ".join(parts)
