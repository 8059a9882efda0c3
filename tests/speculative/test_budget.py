import pytest

from freetoken.speculative.budget import DraftBudget


def simulate(budget, gains, num_requests=8):
    """Steps take 1 s without drafts. Returns the gain of each, which is None for a step that rested."""
    outcomes = []
    for gain in gains:
        if budget.is_resting:
            budget.count_resting_step(num_requests)
            outcomes.append(None)
        else:
            budget.settle(gain, 1.0, num_requests)
            outcomes.append(gain)
    return outcomes


def new_budget():
    return DraftBudget(allowance=0.01, trial_steps=2, max_steps=16)


@pytest.mark.parametrize("loss", [0.05, 0.5, 20])
def test_drafts_that_never_pay_cost_the_allowance(loss):
    outcomes = simulate(new_budget(), [-loss] * 100_000)
    assert -sum(filter(None, outcomes)) / len(outcomes) == pytest.approx(0.01, rel=0.05)


def test_drafts_that_pay_on_the_whole_never_rest():
    assert None not in simulate(new_budget(), ([-0.5] * 10 + [1.5] * 4) * 100)


def test_drafts_that_pay_again_are_noticed():
    budget = new_budget()
    assert None in simulate(budget, [-0.5] * 1000)
    assert None not in simulate(budget, [0.5] * 1000)[250:]


def test_past_gains_do_not_pay_for_a_long_run_of_losses():
    budget = new_budget()
    simulate(budget, [1.0] * 1000)
    assert simulate(budget, [-0.5] * 100).index(None) == 33


def test_a_batch_that_has_halved_ends_a_short_rest():
    budget = DraftBudget(allowance=0.02, trial_steps=1, max_steps=16)
    simulate(budget, [-9], num_requests=64)
    budget.count_resting_step(33)
    assert budget.is_resting
    budget.count_resting_step(32)
    assert not budget.is_resting


def test_batches_that_keep_draining_cost_little_more_than_the_allowance():
    budget = DraftBudget(allowance=0.02, trial_steps=1, max_steps=16)
    batch_sizes = ([64] * 94 + [32, 16, 8, 4, 2, 1]) * 100
    num_trials = sum(simulate(budget, [-2], num_requests) != [None] for num_requests in batch_sizes)
    assert 0.01 < 2 * num_trials / len(batch_sizes) < 0.03
