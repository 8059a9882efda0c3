"""Corrects drafters' acceptance probabilities, by online logistic regression on what the target went on to choose."""

import math
from collections import defaultdict
from dataclasses import dataclass

from freetoken.speculative.drafter import DraftToken

_MIN_PRIOR = 0.001  # a drafter's estimate is kept this far from 0 and 1, which no bias could move
_MIN_LEARNING_RATE = 0.04  # so that the correction keeps following traffic that changes


@dataclass
class _Bias:
    log_odds: float = 0.0
    num_outcomes: int = 0

    def update(self, error: float) -> None:
        learning_rate = max(_MIN_LEARNING_RATE, 4 / (self.num_outcomes + 16))  # 0.25 at first, then as 1 / n
        self.log_odds += error * learning_rate
        self.num_outcomes += 1


class Calibration:
    """Adds two biases to a token's log-odds: for its evidence, over all requests, and for its source, in this one."""

    def __init__(self) -> None:
        self._by_evidence: defaultdict[tuple[str, tuple[int, ...]], _Bias] = defaultdict(_Bias)
        self._by_request: defaultdict[int, defaultdict[str, _Bias]] = defaultdict(lambda: defaultdict(_Bias))

    def acceptance_prob(self, uid: int, token: DraftToken) -> float:
        evidence_bias, request_bias = self._biases(uid, token)
        prior = min(max(token.acceptance_prob, _MIN_PRIOR), 1 - _MIN_PRIOR)
        weight = prior * math.exp(evidence_bias.log_odds + request_bias.log_odds)
        return weight / (weight + (1 - prior))

    def update(self, uid: int, token: DraftToken, was_right: bool) -> None:
        error = float(was_right) - self.acceptance_prob(uid, token)
        for bias in self._biases(uid, token):
            bias.update(error)

    def free(self, uid: int) -> None:
        self._by_request.pop(uid, None)

    def _biases(self, uid: int, token: DraftToken) -> tuple[_Bias, _Bias]:
        return self._by_evidence[token.source, token.evidence], self._by_request[uid][token.source]
