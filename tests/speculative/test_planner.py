import pytest

from freetoken.speculative.planner import interpolated_cost, plan
from freetoken.speculative.speculator import Candidate, Speculator
from tests.support.engine import FunctionDrafter

COST = interpolated_cost({1: 10, 4: 11, 8: 16})


def test_costs_are_interpolated_and_never_fall():
    assert [COST(rows) for rows in (1, 6, 8, 32)] == pytest.approx([10, 13.5, 16, 64])
    assert interpolated_cost({1: 10, 4: 9})(3) == 10


def test_a_lone_request_drafts_while_rows_are_cheap():
    assert plan([[0.5] * 8], [1] * 16, 1, 100, COST) == [3]
    assert plan([[0.99] * 7], [1] * 16, 1, 100, COST) == [7]
    assert plan([[0.01] * 8], [1] * 16, 1, 100, COST) == [0]


def test_a_full_batch_drafts_nothing():
    assert plan([[0.9] * 4] * 16, [1] * 16, 16, 100, COST) == [0] * 16


def test_spare_rows_go_to_the_likeliest_drafts():
    assert plan([[0.3, 0.9], [0.9, 0.9, 0.1], []], [1] * 16, 1, 3, lambda rows: 1) == [1, 2, 0]


def test_a_fixed_length_bypasses_the_planner_but_not_the_limits():
    speculator = Speculator(FunctionDrafter(lambda query: [1] * 99), cost=float)  # no draft ever pays
    lengths = {0: (9, None), 1: (9, 0), 2: (9, 3), 3: (2, 5), 4: (9, 5)}
    drafts = speculator.draft([Candidate(uid, [1], *each) for uid, each in lengths.items()], rows=5, spare_rows=7)
    assert [len(drafts.get(uid, [])) for uid in lengths] == [0, 0, 3, 2, 2]


def test_a_guided_draft_takes_two_rows_a_token():
    assert plan([[0.9] * 4, [0.6] * 4], [2, 1], 3, 3, lambda rows: 1) == [1, 1]
    assert plan([[0.5] * 8], [2], 2, 100, COST) == [1]


def test_forced_tokens_replace_the_drafters_guess():
    speculator = Speculator(FunctionDrafter(lambda query: [1] * 99), COST)
    candidates = [Candidate(0, [1], 9, None, forced=[7, 8]), Candidate(1, [1], 9, 0, forced=[7, 8])]
    assert speculator.draft(candidates, rows=2, spare_rows=9) == {0: [7, 8]}
