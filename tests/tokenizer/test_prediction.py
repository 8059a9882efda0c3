from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from freetoken.tokenizer.prediction import Overlap

texts = st.lists(st.integers(0, 4), max_size=80)


@given(prediction=texts, reply=texts)
def test_it_is_the_longest_common_subsequence(prediction, reply):
    @cache
    def longest(i, j):
        if not (i and j):
            return 0
        return (
            longest(i - 1, j - 1) + 1
            if prediction[i - 1] == reply[j - 1]
            else max(longest(i - 1, j), longest(i, j - 1))
        )

    overlap = Overlap(prediction, len(prediction) + 5)
    for token in reply:
        overlap.add(token)
    assert overlap.length == longest(len(prediction), len(reply))
