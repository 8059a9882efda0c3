from collections import Counter
from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from freetoken.speculative.suffix_index import MAX_MATCH_LENGTH, MAX_OCCURRENCES, Match, SuffixIndex

# Few letters in repeated phrases, so that matches run past the longest that is counted.
phrases = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 12))
texts = st.lists(phrases, max_size=6).map(lambda parts: [token for each, times in parts for token in each * times])
texts = texts.map(lambda text: text[:MAX_OCCURRENCES])


def by_brute_force(text, context):
    for length in range(min(len(context), MAX_MATCH_LENGTH), 0, -1):
        followers = [text[end] for end in range(length, len(text)) if text[end - length : end] == context[-length:]]
        if followers:
            token, votes = Counter(reversed(followers)).most_common(1)[0]
            return Match(length, votes, len(set(followers)) > 1, token)
    return None


@settings(max_examples=400)
@given(text=texts, other=texts, cut=st.integers(0, 200))
def test_it_finds_the_longest_match_and_its_most_frequent_follower(text, other, cut):
    index = SuffixIndex()
    index.extend(text)
    for context in (text, text[:cut], other, other + text[:cut]):
        assert next(index.continuation(context), None) == by_brute_force(text, context)


def test_a_continuation_goes_on_through_its_own_tokens():
    index = SuffixIndex()
    index.extend([9, 1, 2, 3, 1])
    assert [match.token for match in islice(index.continuation([9, 1, 2, 3, 1]), 8)] == [2, 3, 1, 2, 3, 1, 2, 3]


def test_only_the_latest_occurrences_count_in_a_text_that_only_repeats():
    index = SuffixIndex()
    index.extend(([7] * 40 + [8]) * 10)
    index.extend([7] * 5000)
    assert next(index.continuation([7] * 40)) == Match(MAX_MATCH_LENGTH, MAX_OCCURRENCES, False, 7)


def test_a_text_that_arrives_in_pieces_is_searched_whole():
    index = SuffixIndex()
    for token in range(1000):
        index.extend([token])
    assert index.num_tokens == 1000
    assert [match.token for match in index.continuation([0])] == list(range(1, 1000))
