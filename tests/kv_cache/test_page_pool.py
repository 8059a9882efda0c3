import pytest

from freetoken.kv_cache.page_pool import PagePool
from freetoken.kv_cache.sequence import Sequence


def compute(pool, tokens):
    """A sequence that has run, and how much of it was cached."""
    sequence = Sequence(tokens)
    assert pool.admit(sequence)
    cached = sequence.num_computed_tokens
    pool.mark_computed(sequence, sequence.num_pending_tokens)
    return sequence, cached


def cached_tokens(pool, tokens):
    sequence, cached = compute(pool, tokens)
    pool.free(sequence)
    return cached


def test_running_sequences_share_full_pages_only():
    pool = PagePool(4)
    (first, _), (second, cached) = compute(pool, [1] * 40), compute(pool, [1] * 40)
    assert cached == 32
    assert first.pages[:2] == second.pages[:2]
    assert first.pages[2] != second.pages[2]
    pool.free(first)
    assert pool.num_used_pages == 3


def test_the_last_token_is_always_computed():
    pool = PagePool(4)
    assert [cached_tokens(pool, [1] * 32) for _ in range(3)] == [0, 16, 16]
    pool.assert_no_leaks()


def test_a_page_matches_only_after_the_same_prefix():
    pool = PagePool(8)
    cached_tokens(pool, [1] * 16 + [2] * 17)
    assert cached_tokens(pool, [2] * 33) == 0


def test_a_page_whose_last_token_is_known_but_not_computed_is_not_shared():
    pool, sequence = PagePool(4), Sequence([1] * 16)
    pool.admit(sequence)
    pool.mark_computed(sequence, 15)
    assert cached_tokens(pool, [1] * 17) == 0


def test_eviction_takes_the_end_of_the_least_recent_sequence():
    pool = PagePool(5)
    for tokens in ([1] * 33, [2] * 17, [3] * 33):
        cached_tokens(pool, tokens)
    assert cached_tokens(pool, [2] * 17) == 16
    assert cached_tokens(pool, [1] * 33) == 16


def test_a_refusal_changes_nothing():
    pool = PagePool(3)
    cached_tokens(pool, [1] * 17)
    holder, _ = compute(pool, [2] * 5)
    assert not pool.admit(Sequence([1] * 33))
    assert not pool.grow(holder, 49)
    assert (pool.num_used_pages, pool.num_evictable_pages) == (1, 1)


def test_pages_of_rejected_drafts_come_back():
    pool = PagePool(4)
    sequence, _ = compute(pool, [1] * 10)
    pool.grow(sequence, 40)
    pool.mark_computed(sequence, 0)
    assert pool.num_used_pages == 1
    with pytest.raises(AssertionError, match="leaked"):
        pool.assert_no_leaks()
