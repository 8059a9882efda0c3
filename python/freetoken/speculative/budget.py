"""A limit on what drafting may lose, for when the planner's estimates are wrong or leave a cost out."""

import math

_MAX_DEFERRED_STEPS = 200  # a longer rest never ends early, so batches that keep draining cannot buy trial after trial


class DraftBudget:
    """An account of seconds. Drafting pays into it the time that it has saved, less all the time that it took.

    When the account runs out, drafting rests until an allowance, a small share of each step, has refilled it. It is
    then tried again. So drafts that never pay cost the allowance and no more, and drafts that would pay again are
    noticed.
    """

    def __init__(self, allowance: float, trial_steps: float, max_steps: float) -> None:
        """A trial starts with the time of `trial_steps` plain steps, and the account holds at most `max_steps`."""
        self._allowance = allowance
        self._trial_steps = trial_steps
        self._max_steps = max_steps
        self._balance: float | None = None
        self._num_resting_steps = 0
        self._num_deferred_steps = 0  # of rests that ended early; they are taken after all if the trial fails
        self._num_requests_at_rest = 0

    @property
    def is_resting(self) -> bool:
        return self._num_resting_steps > 0

    def settle(self, gain_seconds: float, step_seconds: float, num_requests: int) -> None:
        """After a step that drafted. `step_seconds` is what it would have taken without."""
        max_balance = self._max_steps * step_seconds
        balance = max_balance / 2 if self._balance is None else self._balance
        self._balance = min(balance + gain_seconds + self._allowance * step_seconds, max_balance)
        if self._balance == max_balance:
            self._num_deferred_steps = 0
        elif self._balance < 0:
            steps_to_refill = self._trial_steps - self._balance / step_seconds
            self._num_resting_steps += math.ceil(steps_to_refill / self._allowance) + self._num_deferred_steps
            self._num_deferred_steps = 0
            self._num_requests_at_rest = num_requests
            self._balance = self._trial_steps * step_seconds

    def count_resting_step(self, num_requests: int) -> None:
        """After a step that did not draft. A halved batch has more room for drafts, so it ends a short rest."""
        if self._num_resting_steps:
            self._num_resting_steps -= 1
            if 2 * num_requests <= self._num_requests_at_rest and self._num_resting_steps <= _MAX_DEFERRED_STEPS:
                self._num_deferred_steps = self._num_resting_steps
                self._num_resting_steps = 0
                assert self._balance is not None
                self._balance *= num_requests / self._num_requests_at_rest

    def end_rest(self) -> None:
        self._num_resting_steps = 0
