"""Which drafting is worth its time. Time has a price in tokens: the rate at which the engine is producing them.

Whatever is expected to yield more tokens than its time is worth raises that rate, and nothing else does.
"""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from freetoken.speculative.cost import Load, StepCost

_MEMORY = 16  # steps, roughly


class Bid(NamedTuple):
    """A request's case for a place in the next pass of the draft model."""

    tokens: float  # expected to be gained
    drafting: Load
    verifying: Load
    seconds: float = 0.0  # anything else that it would cost


class Planner:
    def __init__(self, cost: StepCost) -> None:
        self.cost = cost
        # Of recent steps, against plain decoding of the same requests.
        self._tokens = 1.0
        self._time = 1.0

    @property
    def gain(self) -> float:
        return max(1.0, self._tokens / self._time)

    def begin(self, requests: int, decoding: Load, load: Load) -> "Plan":
        """For a step with this `load` before any drafts, of which `decoding` yields one token for each request."""
        return Plan(self.cost, self.gain * requests / self.cost(decoding), requests, decoding, load)

    def record(self, plan: "Plan") -> None:
        self._tokens += (1 + plan.tokens / plan.requests - self._tokens) / _MEMORY
        self._time += (1 + plan.seconds / self.cost(plan.decoding) - self._time) / _MEMORY


class Plan:
    """The choices of one step."""

    def __init__(self, cost: StepCost, price: float, requests: int, decoding: Load, load: Load) -> None:
        self.requests, self.decoding = requests, decoding
        self.tokens = self.seconds = 0.0  # that drafts are expected to add
        self._cost = cost
        self._price = price
        self._load = load

    def winners(self, bids: Sequence[Bid], drafted: Load, pass_cost: StepCost) -> list[int]:
        """The bids to run a pass for, perhaps none, when the drafts so far would add `drafted` to the step."""
        order = sorted(range(len(bids)), key=lambda index: self._price * bids[index].seconds - bids[index].tokens)
        drafting, verifying = Load(), self._load.plus(drafted)
        before, worth, best = self._cost(verifying), 0.0, (0.0, 0, 0.0)
        for count, bid in enumerate((bids[index] for index in order), start=1):
            drafting, verifying = drafting.plus(bid.drafting), verifying.plus(bid.verifying)
            worth += bid.tokens - self._price * bid.seconds
            seconds = pass_cost(drafting)
            if (profit := worth - self._price * (seconds + self._cost(verifying) - before)) > best[0]:
                best = profit, count, seconds
        self.seconds += best[2]
        return order[: best[1]]

    def lengths(self, chances: Sequence[Sequence[float]], loads: Sequence[Load], fixed: Load, spare: int) -> list[int]:
        """How much of each draft to verify, in `spare` rows beside the `fixed` ones. `loads` are for one token."""
        # A token is worth the chance that the walk accepts it. That falls along a draft, so the best form prefixes.
        worths = [(worth, draft) for draft, each in enumerate(chances) for worth in accumulate(each, mul)]
        worths.sort(key=lambda pair: -pair[0] / loads[pair[1]].rows)
        load = self._load.plus(fixed)
        before, tokens, best = self._cost(load), 0.0, (0.0, 0, 0.0, 0.0)
        for count, (worth, draft) in enumerate(worths, start=1):
            if (spare := spare - loads[draft].rows) < 0:
                break
            load, tokens = load.plus(loads[draft]), tokens + worth
            seconds = self._cost(load) - before
            if (profit := tokens - self._price * seconds) > best[0]:
                best = profit, count, tokens, seconds
        self.tokens += best[2]
        self.seconds += best[3]
        chosen = [draft for _, draft in worths[: best[1]]]
        return [chosen.count(draft) for draft in range(len(chances))]
