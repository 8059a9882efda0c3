import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from freetoken.message import SamplingParams
from freetoken.sampling.penalties import Penalties
from freetoken.sampling.processors import min_tokens

CPU = torch.device("cpu")


def test_repetition_counts_the_prompt_and_the_reply_once_each():
    process = Penalties(SamplingParams(repetition_penalty=2.0), [0, 0])
    assert process(torch.tensor([4.0, -4, 4, 4]), [], []).tolist() == [2, -4, 4, 4]
    assert process(torch.tensor([4.0, -4, 4, 4]), [1, 2, 2, 0], []).tolist() == [2, -8, 2, 4]


def test_presence_is_paid_once_and_frequency_each_time_and_the_prompt_pays_neither():
    process = Penalties(SamplingParams(presence_penalty=0.5, frequency_penalty=0.25), [0])
    assert process(torch.zeros(3), [], []).tolist() == [0, 0, 0]
    assert process(torch.zeros(3), [1, 2, 2, 2], []).tolist() == [0, -0.75, -1.25]


tokens = st.lists(st.integers(0, 7), max_size=5)


@given(prompt=tokens, steps=st.lists(st.tuples(tokens, tokens), max_size=8))
def test_running_counts_equal_a_recount_whatever_drafts_they_have_seen(prompt, steps):
    params = SamplingParams(repetition_penalty=2.0, presence_penalty=0.5, frequency_penalty=0.25)
    process = Penalties(params, prompt)
    logits = torch.arange(8.0) - 3
    output = []
    for new_tokens, draft in steps:
        output += new_tokens
        expected = []
        for token, logit in enumerate(logits.tolist()):
            count = (output + draft).count(token)
            if count or token in prompt:
                logit = logit * 2 if logit < 0 else logit / 2
            expected.append(logit - 0.5 * bool(count) - 0.25 * count)
        assert process(logits, output, draft).tolist() == expected


def test_penalties_read_each_output_token_once():
    class CountingList(list):
        num_reads = 0

        def __getitem__(self, index):
            self.num_reads += len(super().__getitem__(index))
            return super().__getitem__(index)

        __iter__ = None

    process = Penalties(SamplingParams(frequency_penalty=1.0), [])
    output = CountingList()
    for _ in range(100):
        output.append(1)
        logits = process(torch.zeros(2), output, [])
    assert (logits.tolist(), output.num_reads) == ([0, -100], 100)


@pytest.mark.parametrize(("output", "draft", "is_banned"), [([1], [], True), ([1, 1], [], False), ([1], [1], False)])
def test_stop_tokens_are_ruled_out_until_min_tokens(output, draft, is_banned):
    process = min_tokens(2, {0, 2}, CPU)
    assert process(torch.zeros(3), output, draft).isinf().tolist() == [is_banned, False, is_banned]
