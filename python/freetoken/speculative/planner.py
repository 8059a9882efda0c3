"""The planner decides how much drafting is worth its time.

The engine is producing tokens at some rate. Work that takes `s` seconds and is expected to yield `t` more tokens raises
that rate exactly if `t - rate * s` is positive. The planner calls this the profit, and maximises it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from freetoken.speculative.cost_model import CostModel, Workload

_AVERAGING_STEPS = 16  # the span of the moving averages
_PROBED_EXTRA_ROWS = (1, 4, 16)  # cost may rise in stairs, so the next row alone says too little
_SATURATED_ROW_COST = 0.85  # in tokens: at this cost even a certain token barely pays for its row


class PassEstimate(NamedTuple):
    """What it would gain and cost to include one request in the draft model's next pass."""

    expected_tokens: float
    draft_workload: Workload  # added to the draft model's pass
    target_workload: Workload  # added to the target's
    extra_seconds: float = 0.0


class _Option(NamedTuple):
    expected_tokens: float = 0.0
    seconds: float = 0.0


class Planner:
    def __init__(self, target_cost: CostModel) -> None:
        self.target_cost = target_cost
        # Moving averages of a step's tokens and time, relative to plain decoding of the same requests.
        self._relative_tokens = 1.0
        self._relative_time = 1.0

    @property
    def speedup(self) -> float:
        """Of recent steps over plain decoding."""
        return max(1.0, self._relative_tokens / self._relative_time)

    def begin_step(self, num_requests: int, decode_workload: Workload, step_workload: Workload) -> "StepPlanner":
        """`step_workload` is the step without drafts. Its part `decode_workload` yields a token for each request."""
        decode_seconds = self.target_cost.seconds(decode_workload)
        token_rate = self.speedup * num_requests / decode_seconds
        return StepPlanner(self.target_cost, token_rate, num_requests, decode_seconds, step_workload)

    def end_step(self, step: "StepPlanner") -> None:
        relative_tokens = 1 + step.expected_tokens / step.num_requests
        relative_time = 1 + step.extra_seconds / step.decode_seconds
        self._relative_tokens += (relative_tokens - self._relative_tokens) / _AVERAGING_STEPS
        self._relative_time += (relative_time - self._relative_time) / _AVERAGING_STEPS


class StepPlanner:
    """The planner's choices within one step."""

    def __init__(
        self,
        target_cost: CostModel,
        token_rate: float,
        num_requests: int,
        decode_seconds: float,
        step_workload: Workload,
    ) -> None:
        self.num_requests = num_requests
        self.decode_seconds = decode_seconds
        # What the drafting chosen so far adds to the step.
        self.expected_tokens = 0.0
        self.extra_seconds = 0.0
        self._target_cost = target_cost
        self._token_rate = token_rate
        self._step_workload = step_workload

    def is_saturated(self) -> bool:
        """Whether the step is so compute-bound that even a certain draft token would barely pay for its row."""
        base_seconds = self._target_cost.seconds(self._step_workload)
        for extra_rows in _PROBED_EXTRA_ROWS:
            extra_seconds = self._target_cost.seconds(self._step_workload.plus(Workload(extra_rows))) - base_seconds
            if self._token_rate * extra_seconds <= _SATURATED_ROW_COST * extra_rows:
                return False
        return True

    def select_for_pass(self, estimates: Sequence[PassEstimate], drafted: Workload, draft_cost: CostModel) -> list[int]:
        """The indices of the requests to run a draft pass for, perhaps none. `drafted` is the drafts so far."""
        gains = [estimate.expected_tokens - self._token_rate * estimate.extra_seconds for estimate in estimates]
        order = sorted(range(len(estimates)), key=lambda index: -gains[index])

        draft_workload = Workload()
        target_workload = self._step_workload.plus(drafted)
        base_seconds = self._target_cost.seconds(target_workload)
        expected_tokens = 0.0
        options = [_Option()]  # option n takes the n best requests
        pass_seconds = [0.0]
        for index in order:
            draft_workload = draft_workload.plus(estimates[index].draft_workload)
            target_workload = target_workload.plus(estimates[index].target_workload)
            expected_tokens += gains[index]
            pass_seconds.append(draft_cost.seconds(draft_workload))
            seconds = pass_seconds[-1] + self._target_cost.seconds(target_workload) - base_seconds
            options.append(_Option(expected_tokens, seconds))

        num_selected = self._most_profitable(options)
        self.extra_seconds += pass_seconds[num_selected]  # `choose_lengths` counts the tokens and their verification
        return order[:num_selected]

    def choose_lengths(
        self,
        acceptance_probs: Sequence[Sequence[float]],
        token_workloads: Sequence[Workload],
        fixed_workload: Workload,
        num_spare_rows: int,
    ) -> list[int]:
        """How many tokens of each draft to verify, in `num_spare_rows` rows beside the drafts of fixed length.

        Each draft has an acceptance probability for every token, and the workload of verifying one of its tokens.
        """
        # A token is worth its cumulative acceptance probability. That falls along a draft, so the best form prefixes.
        candidates: list[tuple[float, int]] = []
        for draft_index, probs in enumerate(acceptance_probs):
            cumulative_prob = 1.0
            for prob in probs:
                cumulative_prob *= prob
                candidates.append((cumulative_prob, draft_index))
        candidates.sort(key=lambda candidate: -candidate[0] / token_workloads[candidate[1]].num_rows)

        workload = self._step_workload.plus(fixed_workload)
        base_seconds = self._target_cost.seconds(workload)
        expected_tokens = 0.0
        options = [_Option()]  # option n takes the n best tokens
        for cumulative_prob, draft_index in candidates:
            num_spare_rows -= token_workloads[draft_index].num_rows
            if num_spare_rows < 0:
                break
            workload = workload.plus(token_workloads[draft_index])
            expected_tokens += cumulative_prob
            options.append(_Option(expected_tokens, self._target_cost.seconds(workload) - base_seconds))

        num_tokens = self._most_profitable(options)
        self.expected_tokens += options[num_tokens].expected_tokens
        self.extra_seconds += options[num_tokens].seconds
        lengths = Counter(draft_index for _, draft_index in candidates[:num_tokens])
        return [lengths[draft_index] for draft_index in range(len(acceptance_probs))]

    def _most_profitable(self, options: list[_Option]) -> int:
        profits = [option.expected_tokens - self._token_rate * option.seconds for option in options]
        return profits.index(max(profits))
