import pytest

from freetoken.speculative.drafter import Query
from freetoken.speculative.lookup import LookupDrafter


def draft(tokens, limit=3, drafter=None, uid=0):
    return (drafter or LookupDrafter()).propose([Query(uid, tokens, limit)])[0]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([7, 1, 2, 3, 4, 8, 1, 9, 9, 7, 1], [2, 3, 4]),  # the longer match wins
        ([1, 2, 3, 1, 4, 5, 6, 1], [4, 5, 6]),  # of equals, the later
        ([5, 5], [5, 5, 5]),
        ([1, 2, 1], [2, 1, 2]),
    ],
)
def test_it_copies_what_followed_the_best_match(tokens, expected):
    assert draft(tokens).tokens == expected


def test_it_follows_a_growing_text_and_keeps_requests_apart():
    drafter = LookupDrafter()
    assert draft([1, 2, 3], drafter=drafter).tokens == []
    assert draft([1, 2, 3, 4, 5, 3], drafter=drafter).tokens == [4, 5, 3]
    assert draft([9, 3], drafter=drafter, uid=1).tokens == []
    drafter.forget(0)
    assert draft([8, 2], drafter=drafter).tokens == []


def test_longer_matches_are_trusted_more():
    assert draft([1, 2, 3, 4, 9, 1, 2, 3]).chances[0] > draft([1, 2, 3, 4, 9, 3]).chances[0]


def test_chances_move_to_what_is_observed():
    drafter = LookupDrafter()
    before = draft([1, 2, 1], drafter=drafter).chances
    for _ in range(1000):
        drafter.observe(0, verified=3, accepted=1)
    assert draft([1, 2, 1], drafter=drafter).chances == pytest.approx([1, 0, before[2]], abs=0.01)
