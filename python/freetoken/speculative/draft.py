"""One request's draft, as it grows within a step."""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from freetoken.speculative.calibration import Calibration
from freetoken.speculative.cost_model import Workload
from freetoken.speculative.drafter import CheapDrafter, DraftRequest, DraftToken

_MIN_CUMULATIVE_PROB = 0.03  # a cheap drafter is not read past this: no row is cheap enough for such a token


class _Candidate(NamedTuple):
    """What one drafter proposed, kept so that calibration can learn from it whether or not it was verified."""

    after_ids: list[int]  # the draft's stem at the time
    tokens: list[DraftToken]  # not calibrated


class Draft:
    """A stem, from the grammar and the draft model, and then a tail: the best proposal of the cheap drafters.

    The stem only grows. Each time it does, the cheap drafters propose a new tail from there.
    """

    def __init__(
        self,
        request: DraftRequest,
        max_length: int,
        has_fixed_length: bool,
        drafters: Sequence[CheapDrafter],
        calibration: Calibration,
    ) -> None:
        self.request = request
        self.max_length = max_length
        self.has_fixed_length = has_fixed_length  # if so, the planner has no say in it
        # The tokens of both parts have calibrated probabilities.
        self.stem: list[DraftToken] = []
        self.tail: list[DraftToken] = []
        self.stem_ids: list[int] = []
        self.stem_acceptance_prob = 1.0  # that the whole stem is accepted
        self._start = len(request.token_ids)
        self._drafters = drafters
        self._calibration = calibration
        self._candidates: list[_Candidate] = []
        self.extend_stem(DraftToken(token, 1.0, "grammar") for token in request.forced_ids)

    @property
    def can_grow(self) -> bool:
        return len(self.stem) < self.max_length

    @property
    def tokens(self) -> list[DraftToken]:
        return self.stem + self.tail

    def verification_workload(self, num_tokens: int) -> Workload:
        """What verifying so many of its tokens adds to the target's pass."""
        return Workload.of_rows(self._start, num_tokens * self.request.rows_per_token, keys_shared=True)

    def extend_stem(self, proposed: Iterable[DraftToken]) -> list[DraftToken]:
        """Add tokens to the stem and propose a new tail. Returns the added tokens, calibrated."""
        added, was_cut = self._calibrate(proposed, min_prob=0)
        self.stem += added
        self.stem_ids = [token.token for token in self.stem]  # a new list, as candidates keep the old one
        self.stem_acceptance_prob = math.prod(token.acceptance_prob for token in self.stem)
        if was_cut:  # by a stop token
            self.max_length = len(self.stem)
        self.tail = self._best_tail() if self.can_grow else []
        return added

    def update_calibration(self) -> None:
        """After the step, learn from every proposed token whose outcome is now known."""
        actual_ids = self.request.token_ids[self._start :]
        counted: set[tuple[int, str]] = set()  # a drafter that was asked twice about a position counts once
        for after_ids, tokens in self._candidates:
            if actual_ids[: len(after_ids)] != after_ids:
                continue
            offsets = range(len(after_ids), len(actual_ids))
            for offset, token in zip(offsets, tokens, strict=False):
                was_right = token.token == actual_ids[offset]
                if (offset, token.source) not in counted:
                    counted.add((offset, token.source))
                    self._calibration.update(self.request.uid, token, was_right)
                if not was_right:
                    break

    def _best_tail(self) -> list[DraftToken]:
        min_prob = 0 if self.has_fixed_length else _MIN_CUMULATIVE_PROB
        tails = []
        for drafter in self._drafters:
            tail, _ = self._calibrate(drafter.propose(self.request, self.stem_ids), min_prob)
            tails.append(tail)
        return max(tails, key=expected_accepted_tokens, default=[])

    def _calibrate(self, proposed: Iterable[DraftToken], min_prob: float) -> tuple[list[DraftToken], bool]:
        """Read tokens to follow the stem. Also returns whether `min_prob` or a stop token cut them short."""
        candidate = _Candidate(self.stem_ids, [])
        self._candidates.append(candidate)
        calibrated: list[DraftToken] = []
        cumulative_prob = self.stem_acceptance_prob
        for token in islice(proposed, self.max_length - len(self.stem)):
            candidate.tokens.append(token)
            acceptance_prob = self._calibration.acceptance_prob(self.request.uid, token)
            cumulative_prob *= acceptance_prob
            # A stop token needs no row of its own, since nothing is sampled after it.
            is_stop_token = token.token in self.request.stop_ids and not self.has_fixed_length
            if cumulative_prob < min_prob or is_stop_token:
                return calibrated, True
            calibrated.append(DraftToken(token.token, acceptance_prob, token.source))
        return calibrated, False


class CheapDrafts:
    """Begins each request's `Draft`, and has the calibration learn from it once its step has ended."""

    def __init__(self, drafters: Sequence[CheapDrafter]) -> None:
        self.drafters = drafters
        self._calibration = Calibration()
        self._last_drafts: dict[int, Draft] = {}  # by uid

    def begin(self, request: DraftRequest, max_length: int, has_fixed_length: bool) -> Draft:
        """The draft starts with the tokens that its grammar forces and a tail from the cheap drafters."""
        draft = Draft(request, max_length, has_fixed_length, self.drafters, self._calibration)
        self._last_drafts[request.uid] = draft
        return draft

    def learn(self) -> None:
        while self._last_drafts:
            self._last_drafts.pop(next(iter(self._last_drafts))).update_calibration()

    def free(self, uid: int) -> None:
        if uid in self._last_drafts:
            self._last_drafts.pop(uid).update_calibration()
        self._calibration.free(uid)
        for drafter in self.drafters:
            drafter.free(uid)


def expected_accepted_tokens(tokens: list[DraftToken]) -> float:
    expected = 0.0
    for token in reversed(tokens):
        expected = token.acceptance_prob * (1 + expected)
    return expected
