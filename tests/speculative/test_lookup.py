import pytest

from freetoken.speculative.lookup import ReplyLookup, RequestLookup
from tests.support.drafts import guessed, query


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1], [2, 3, 4]),
        ([7, 1, 2, 3, 4, 8, 1, 9, 9, 7, 1], [2, 3, 4]),  # the longer match wins
        ([1, 2, 3, 1, 4, 5, 6, 1], [4, 5, 6]),  # of equals, the later
        ([6, 1, 2, 3, 4, 7, 1, 2, 3, 4, 8, 1, 5, 9, 1], [2, 3, 4]),  # but the more frequent before that
        ([5, 5], [5, 5, 5]),
        ([1, 2, 1], [2, 1, 2]),
    ],
)
def test_it_copies_what_followed_the_best_match(tokens, expected):
    assert guessed(RequestLookup(), query(tokens)) == expected


def test_it_follows_a_growing_text_and_keeps_requests_apart():
    drafter = RequestLookup()
    assert guessed(drafter, query([1, 2, 3])) == []
    assert guessed(drafter, query([1, 2, 3, 4, 5, 3])) == [4, 5, 3]
    assert guessed(drafter, query([9, 3], uid=1)) == []
    drafter.forget(0)
    assert guessed(drafter, query([8, 2])) == []


def test_it_goes_on_from_a_draft_without_learning_it():
    drafter = RequestLookup()
    assert guessed(drafter, query([1, 2, 3, 4, 9]), draft=[8, 1]) == [2, 3, 4]
    assert guessed(drafter, query([1, 2, 3, 4, 9, 8])) == []


def test_longer_matches_are_trusted_more():
    long, short = (next(RequestLookup().guess(query([1, 2, 3, 4, 9, *end]), [])) for end in ([1, 2, 3], [3]))
    assert long.chance > short.chance


def serve(drafter, prompt, reply, salt=""):
    asked = query(list(prompt), salt=salt, prompt_length=len(prompt))
    guessed(drafter, asked)
    asked.tokens.extend(reply)
    drafter.forget(0)


def test_earlier_replies_are_found_only_under_their_own_salt():
    drafter = ReplyLookup()
    serve(drafter, [8, 9], [1, 2, 3], "ours")
    serve(drafter, [8, 9], [4, 5], "ours")
    assert guessed(drafter, query([1], uid=1, salt="ours")) == [2, 3]  # and not on into the next reply
    assert guessed(drafter, query([8], uid=2, salt="ours")) == []
    assert guessed(drafter, query([1], uid=3, salt="theirs")) == guessed(drafter, query([1], uid=4)) == []


@pytest.mark.parametrize("tenants", [1, 1000])
def test_the_store_keeps_the_latest_replies_within_its_capacity(tenants):
    drafter = ReplyLookup(capacity=100)
    for n in range(50):
        serve(drafter, [0], range(10 * n, 10 * n + 9), str(n % tenants))
    kept = [n for n in range(50) if guessed(drafter, query([10 * n], uid=n + 1, salt=str(n % tenants)))]
    assert kept == list(range(40, 50))


def test_a_reply_larger_than_the_store_leaves_its_end():
    drafter = ReplyLookup(capacity=100)
    serve(drafter, [0], range(1000))
    assert [guessed(drafter, query([token], uid=token)) for token in (900, 990)] == [[], [991, 992, 993]]
