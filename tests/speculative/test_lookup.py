import pytest

from freetoken.speculative.lookup import ReplyLookup, RequestLookup
from tests.support.drafts import draft_request, proposed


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
    assert proposed(RequestLookup(), draft_request(tokens)) == expected


def test_it_follows_a_growing_text_and_keeps_requests_apart():
    drafter = RequestLookup()
    assert proposed(drafter, draft_request([1, 2, 3])) == []
    assert proposed(drafter, draft_request([1, 2, 3, 4, 5, 3])) == [4, 5, 3]
    assert proposed(drafter, draft_request([9, 3], uid=1)) == []
    drafter.free(0)
    assert proposed(drafter, draft_request([8, 2])) == []


def test_it_goes_on_from_a_draft_without_learning_it():
    drafter = RequestLookup()
    assert proposed(drafter, draft_request([1, 2, 3, 4, 9]), draft=[8, 1]) == [2, 3, 4]
    assert proposed(drafter, draft_request([1, 2, 3, 4, 9, 8])) == []


def test_longer_matches_are_trusted_more():
    long, short = (next(RequestLookup().propose(draft_request([1, 2, 3, 4, 9, *end]), [])) for end in ([1, 2, 3], [3]))
    assert long.acceptance_prob > short.acceptance_prob


def serve(drafter, prompt, reply, salt=""):
    asked = draft_request(list(prompt), cache_salt=salt, num_prompt_tokens=len(prompt))
    proposed(drafter, asked)
    asked.token_ids.extend(reply)
    drafter.free(0)


def test_earlier_replies_are_found_only_under_their_own_salt():
    drafter = ReplyLookup()
    serve(drafter, [8, 9], [1, 2, 3], "ours")
    serve(drafter, [8, 9], [4, 5], "ours")
    assert proposed(drafter, draft_request([1], uid=1, cache_salt="ours")) == [2, 3]  # and not on into the next reply
    assert proposed(drafter, draft_request([8], uid=2, cache_salt="ours")) == []
    assert (
        proposed(drafter, draft_request([1], uid=3, cache_salt="theirs"))
        == proposed(drafter, draft_request([1], uid=4))
        == []
    )


@pytest.mark.parametrize("tenants", [1, 1000])
def test_the_store_keeps_the_latest_replies_within_its_capacity(tenants):
    drafter = ReplyLookup(capacity=100)
    for n in range(50):
        serve(drafter, [0], range(10 * n, 10 * n + 9), str(n % tenants))
    kept = [n for n in range(50) if proposed(drafter, draft_request([10 * n], uid=n + 1, cache_salt=str(n % tenants)))]
    assert kept == list(range(40, 50))


def test_a_reply_larger_than_the_store_leaves_its_end():
    drafter = ReplyLookup(capacity=100)
    serve(drafter, [0], range(1000))
    assert [proposed(drafter, draft_request([token], uid=token)) for token in (900, 990)] == [[], [991, 992, 993]]
