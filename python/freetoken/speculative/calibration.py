"""Turning a drafter's rough chances into true ones, by logistic regression on what the target went on to choose."""

import math
from collections import defaultdict
from dataclasses import dataclass

from freetoken.speculative.drafter import Guess

_SLOWEST = 0.04  # a learning rate never falls below this, so that changing traffic is followed


@dataclass
class _Shift:
    log_odds: float = 0.0
    outcomes: int = 0

    def learn(self, error: float) -> None:
        self.log_odds += error * max(_SLOWEST, 4 / (self.outcomes + 16))
        self.outcomes += 1


class Calibration:
    """Shifts a guess's log-odds twice: for its evidence, over all requests, and for its source, in one request."""

    def __init__(self) -> None:
        self._by_evidence: defaultdict[object, _Shift] = defaultdict(_Shift)
        self._by_request: defaultdict[int, defaultdict[str, _Shift]] = defaultdict(lambda: defaultdict(_Shift))

    def chance(self, uid: int, guess: Guess) -> float:
        general, particular = self._shifts(uid, guess)
        weight = guess.chance * math.exp(general.log_odds + particular.log_odds)
        return weight / (weight + (1 - guess.chance))

    def learn(self, uid: int, guess: Guess, right: bool) -> None:
        if 0 < guess.chance < 1:  # no shift moves a certainty
            error = right - self.chance(uid, guess)
            for shift in self._shifts(uid, guess):
                shift.learn(error)

    def forget(self, uid: int) -> None:
        self._by_request.pop(uid, None)

    def _shifts(self, uid: int, guess: Guess) -> tuple[_Shift, _Shift]:
        return self._by_evidence[guess.source, guess.evidence], self._by_request[uid][guess.source]
