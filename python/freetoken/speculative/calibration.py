"""Turning a drafter's rough chances into true ones, by logistic regression on what the target went on to choose."""

import math
from collections import Counter, defaultdict

from freetoken.speculative.drafter import Guess

_SLOWEST = 0.04  # a learning rate never falls below this, so that changing traffic is followed
_REQUEST_RATE = 0.08


class Calibration:
    """Shifts a guess's log-odds twice: for its evidence, over all requests, and for its source, in one request."""

    def __init__(self) -> None:
        self._by_evidence: defaultdict[object, float] = defaultdict(float)
        self._outcomes: Counter[object] = Counter()
        self._by_request: defaultdict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def chance(self, uid: int, guess: Guess) -> float:
        shift = self._by_evidence[guess.source, guess.evidence] + self._by_request[uid][guess.source]
        weight = guess.chance * math.exp(shift)
        return weight / (weight + 1 - guess.chance)

    def learn(self, uid: int, guess: Guess, right: bool) -> None:
        if 0 < guess.chance < 1:  # no shift moves a certainty
            kind, error = (guess.source, guess.evidence), right - self.chance(uid, guess)
            self._by_evidence[kind] += error * max(_SLOWEST, 4 / (self._outcomes[kind] + 12))
            self._by_request[uid][guess.source] += error * _REQUEST_RATE
            self._outcomes[kind] += 1

    def forget(self, uid: int) -> None:
        self._by_request.pop(uid, None)
