"""Planning a draft model's passes on a GPU, where they are all queued before any of their tokens is seen."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freetoken.speculative.cost_model import CostModel, Workload
from freetoken.speculative.planner import StepPlanner

MAX_PLANNED_PASSES = 8


class Candidates(NamedTuple):
    """The requests that the draft model could draft for. Each field is `[num_requests]`."""

    accuracy: NDArray[np.float64]  # the probability that a token is accepted, given that those before it are
    max_length: NDArray[np.int64]
    num_keys: NDArray[np.int64]  # the length of its sequence
    rows_per_token: NDArray[np.int64]
    catch_up_seconds: NDArray[np.float64]
    forgone_tokens: NDArray[np.float64]  # expected of a cheap drafter's proposal, which the model's would replace


class PassPlan(NamedTuple):
    lengths: NDArray[np.int64]  # for each candidate; 0 if it is left out
    expected_tokens: float
    seconds: float  # added to the step
    profit: float


def plan_passes(
    step: StepPlanner,
    candidates: Candidates,
    draft_cost: CostModel,
    host_seconds_per_pass: float,
    num_spare_rows: int,
    max_passes: int = MAX_PLANNED_PASSES,
) -> PassPlan | None:
    """The most profitable number of passes and set of requests, or None if none pays.

    Every option is priced at once, in `[max_passes, num_requests]` arrays. Once each row is sorted by gain, entry
    `[k, m]` stands for `k + 1` passes over the `m + 1` requests that gain most from them.
    """
    target_cost = step.target_cost
    num_passes = np.arange(1, max_passes + 1)[:, None]
    is_drafted = num_passes <= candidates.max_length
    lengths = is_drafted.cumsum(axis=0)
    tokens = (candidates.accuracy**num_passes * is_drafted).cumsum(axis=0)
    seconds_per_key = draft_cost.per_key + draft_cost.per_pair + target_cost.per_pair * candidates.rows_per_token
    attention_seconds = lengths * (candidates.num_keys * seconds_per_key)
    gains = tokens - candidates.forgone_tokens - step.token_rate * (attention_seconds + candidates.catch_up_seconds)

    order = (-gains).argsort(axis=1)
    columns = np.stack([gains, tokens, attention_seconds, lengths * candidates.rows_per_token])
    total_gains, total_tokens, total_attention_seconds, extra_rows = columns[:, num_passes - 1, order].cumsum(axis=2)

    base_rows = step.step_workload.num_rows
    gpu_seconds = num_passes * draft_cost.matmul_seconds(np.arange(1, order.shape[1] + 1))
    gpu_seconds += target_cost.matmul_seconds(base_rows + extra_rows.astype(np.int64))
    gpu_seconds -= target_cost.seconds(Workload(base_rows))
    # The host queues one step while the GPU runs another, so a step takes as long as the slower of the two.
    base_gpu_seconds = target_cost.seconds(step.step_workload)
    seconds = np.maximum(base_gpu_seconds + gpu_seconds, step.host_seconds + num_passes * host_seconds_per_pass)
    seconds -= max(base_gpu_seconds, step.host_seconds)

    profits = np.where(extra_rows <= num_spare_rows, total_gains - step.token_rate * seconds, 0)
    best = k, m = divmod(int(profits.argmax()), order.shape[1])
    if profits[best] <= 0:
        return None
    chosen = order[k, : m + 1]
    chosen_lengths = np.zeros_like(candidates.max_length)
    chosen_lengths[chosen] = lengths[k, chosen]
    total_seconds = float(seconds[best] + total_attention_seconds[best])
    return PassPlan(chosen_lengths, float(total_tokens[best]), total_seconds, float(profits[best]))
