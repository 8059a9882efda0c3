import random

import pytest

from freetoken.speculative.calibration import Calibration
from freetoken.speculative.cost_model import CostModel, Workload
from freetoken.speculative.drafter import DraftToken
from freetoken.speculative.planner import PassEstimate, Planner
from freetoken.speculative.speculator import Speculator
from tests.support.drafts import draft_request
from tests.support.engine import FunctionDrafter

COST = CostModel({1: 10, 4: 11, 8: 16})
FREE = CostModel({64: 1})


def propose(speculator, requests, workload, spare_rows):
    proposals = speculator.propose(requests, workload, spare_rows)
    return {uid: proposal.token_ids for uid, proposal in proposals.items()}


def lengths(acceptance_probs, rows=None, spare=100, cost=COST, widths=None, planner=None):
    load, planner = Workload(rows or len(acceptance_probs)), planner or Planner(cost)
    plan = planner.begin_step(len(acceptance_probs), load, load)
    chosen = plan.choose_lengths(
        acceptance_probs, [Workload(width) for width in widths or [1] * len(acceptance_probs)], Workload(), spare
    )
    planner.end_step(plan)
    return chosen


def test_a_lone_request_drafts_while_rows_are_cheap():
    assert lengths([[0.5] * 8]) == [3]
    assert lengths([[0.99] * 7]) == [7]
    assert lengths([[0.01] * 8]) == [0]


def test_it_backs_off_as_the_batch_fills():
    drafted = [lengths([[0.7] * 4] * requests)[0] for requests in (1, 2, 4, 16)]
    assert drafted == [4, 3, 1, 0]


def test_drafters_are_not_even_asked_while_no_draft_could_pay():
    asked = []
    speculator = Speculator([FunctionDrafter(lambda draft_request: asked.append(draft_request.uid) or [1])], COST)
    assert propose(speculator, [draft_request([1], uid) for uid in range(16)], Workload(16), 99) == {}
    assert asked == []
    assert propose(speculator, [draft_request([1], 7)], Workload(1), 99) == {7: [1]}


def test_a_run_of_good_steps_raises_the_value_of_time():
    planner = Planner(COST)
    for _ in range(50):
        lengths([[0.99] * 16], planner=planner)
    assert planner.speedup > 4
    assert lengths([[0.75] * 8], planner=planner) < lengths([[0.75] * 8])


def test_spare_rows_go_to_the_likeliest_drafts():
    assert lengths([[0.3, 0.9], [0.9, 0.9, 0.1], []], spare=3, cost=FREE) == [1, 2, 0]


def test_a_guided_draft_takes_two_rows_a_token():
    assert lengths([[0.9] * 4, [0.6] * 4], 3, 3, FREE, [2, 1]) == [1, 1]
    assert lengths([[0.5] * 8], 2, widths=[2]) < lengths([[0.5] * 8], 2)


@pytest.mark.parametrize(
    ("gains", "pass_cost", "expected"),
    [
        ([0.8], 3, [0]),
        ([0.2], 3, []),
        ([0.8], 9, []),
        ([0.01, 0.9], 3, [1]),
        ([0.5, 0.5], 3, [0, 1]),
        ([0.9] * 8, 3, []),
    ],
)
def test_a_pass_runs_for_the_requests_that_it_pays_for(gains, pass_cost, expected):
    plan = Planner(COST).begin_step(len(gains), Workload(len(gains)), Workload(len(gains)))
    assert (
        plan.select_for_pass(
            [PassEstimate(gain, Workload(1), Workload(1)) for gain in gains], Workload(), CostModel({4: pass_cost})
        )
        == expected
    )


def test_a_fixed_length_bypasses_the_planner_but_not_the_limits():
    speculator = Speculator([FunctionDrafter(lambda draft_request: [1] * 99)], CostModel({1: 1}))  # no draft ever pays
    asked = [(9, None), (9, 0), (9, 3), (2, 5), (9, 5)]
    requests = [
        draft_request([1], uid, max_draft_tokens=room, fixed_length=length) for uid, (room, length) in enumerate(asked)
    ]
    drafts = propose(speculator, requests, Workload(5), spare_rows=7)
    assert [len(drafts.get(uid, [])) for uid in range(5)] == [0, 0, 3, 2, 2]


def test_forced_tokens_come_before_the_drafters_guess():
    speculator = Speculator([FunctionDrafter(lambda draft_request: [1] * 3)], FREE)
    requests = [draft_request([1], 0, forced_ids=(7, 8)), draft_request([1], 1, forced_ids=(7, 8), fixed_length=0)]
    assert propose(speculator, requests, Workload(2), spare_rows=9) == {0: [7, 8, 1]}


def test_the_drafter_with_the_most_to_offer_wins_and_nothing_is_planned_past_a_stop():
    drafters = [
        FunctionDrafter(lambda draft_request: [1], 0.9),
        FunctionDrafter(lambda draft_request: [2, 3, 4, 5], 0.8),
    ]
    requests = [draft_request([1], 0), draft_request([1], 1, stop_ids={4})]
    assert propose(Speculator(drafters, FREE), requests, Workload(2), 30) == {0: [2, 3, 4, 5], 1: [2, 3]}


def test_a_drafter_is_dropped_while_it_is_wrong_and_taken_back_when_it_is_right():
    speculator, asked, drafted = (
        Speculator([FunctionDrafter(lambda draft_request: [1] * 3)], CostModel({1: 10, 4: 19})),
        draft_request([0]),
        [],
    )
    for token in [0] * 100 + [1] * 100:
        drafted.append(len(propose(speculator, [asked], Workload(1), 9)[0]))
        asked.token_ids.append(token)
    assert (drafted[0], drafted[99], drafted[-1]) == (3, 0, 3)


def test_acceptance_probabilities_move_to_what_is_observed_for_each_kind_of_evidence():
    calibration, rng, truths = (
        Calibration(),
        random.Random(0),
        {DraftToken(0, 0.5, "a", (1,)): 0.9, DraftToken(0, 0.9, "a", (2,)): 0.2},
    )
    for step in range(2000):
        for token, truth in truths.items():
            calibration.update(step // 50, token, rng.random() < truth)
    assert [calibration.acceptance_prob(-1, token) for token in truths] == pytest.approx([0.9, 0.2], abs=0.06)


def test_a_drafter_that_claims_to_be_certain_is_corrected_too():
    calibration, token = Calibration(), DraftToken(0, 1.0, "a")
    for _ in range(200):
        calibration.update(0, token, was_right=False)
    assert calibration.acceptance_prob(0, token) < 0.2
