"""Which drafting is worth its time. Time has a price in tokens: the rate at which the engine is producing them.

Whatever is expected to yield more tokens than its time is worth raises that rate, and nothing else does.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from freetoken.speculative.cost_model import Load, StepCost

_MEMORY = 16  # steps, roughly
_LOOK_AHEAD = (1, 4, 16)  # extra rows; cost may rise in stairs, so the next row alone says too little
_BARELY = 0.85


class Bid(NamedTuple):
    """A request's case for a place in the next pass of the draft model."""

    tokens: float  # expected to be gained
    drafting: Load
    verifying: Load
    seconds: float = 0.0  # anything else that it would cost


class _Option(NamedTuple):
    load: Load = Load()
    tokens: float = 0.0
    seconds: float = 0.0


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

    def saturated(self) -> bool:
        """Whether rows cost so much that even a sure token would barely pay, and guessing would cost more than that."""
        before = self._cost(self._load)
        return all(
            self._price * (self._cost(self._load.plus(Load(rows))) - before) > _BARELY * rows for rows in _LOOK_AHEAD
        )

    def winners(self, bids: Sequence[Bid], drafted: Load, pass_cost: StepCost) -> list[int]:
        """The bids to run a pass for, perhaps none, when the drafts so far would add `drafted` to the step."""
        order = sorted(range(len(bids)), key=lambda index: self._price * bids[index].seconds - bids[index].tokens)
        drafting, verifying = Load(), self._load.plus(drafted)
        before, tokens, options = self._cost(verifying), 0.0, [_Option()]
        for bid in (bids[index] for index in order):
            drafting, verifying = drafting.plus(bid.drafting), verifying.plus(bid.verifying)
            tokens += bid.tokens - self._price * bid.seconds
            options.append(_Option(drafting, tokens, pass_cost(drafting) + self._cost(verifying) - before))
        best = self._best(options)
        self.seconds += pass_cost(options[best].load)
        return order[:best]

    def lengths(self, chances: Sequence[Sequence[float]], loads: Sequence[Load], fixed: Load, spare: int) -> list[int]:
        """How much of each draft to verify, in `spare` rows beside the `fixed` ones. `loads` are for one token."""
        # A token is worth the chance that the walk accepts it. That falls along a draft, so the best form prefixes.
        worths = [(worth, draft) for draft, each in enumerate(chances) for worth in accumulate(each, mul)]
        worths.sort(key=lambda pair: -pair[0] / loads[pair[1]].rows)
        load = self._load.plus(fixed)
        before, tokens, options = self._cost(load), 0.0, [_Option()]
        for worth, draft in worths:
            if (spare := spare - loads[draft].rows) < 0:
                break
            load, tokens = load.plus(loads[draft]), tokens + worth
            options.append(_Option(load, tokens, self._cost(load) - before))
        best = self._best(options)
        self.tokens += options[best].tokens
        self.seconds += options[best].seconds
        chosen = Counter(draft for _, draft in worths[:best])
        return [chosen[draft] for draft in range(len(chances))]

    def _best(self, options: list[_Option]) -> int:
        profits = [option.tokens - self._price * option.seconds for option in options]
        return profits.index(max(profits))
