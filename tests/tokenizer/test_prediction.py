from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from freetoken.tokenizer.prediction import PredictionCounter

token_lists = st.lists(st.integers(0, 4), max_size=80)


@given(prediction=token_lists, reply=token_lists)
def test_the_accepted_count_is_the_longest_common_subsequence(prediction, reply):
    @cache
    def longest(i, j):
        if i == 0 or j == 0:
            return 0
        if prediction[i - 1] == reply[j - 1]:
            return longest(i - 1, j - 1) + 1
        return max(longest(i - 1, j), longest(i, j - 1))

    counter = PredictionCounter(prediction, num_predicted=len(prediction) + 5)
    for token in reply:
        counter.add(token)
    assert counter.num_accepted == longest(len(prediction), len(reply))
