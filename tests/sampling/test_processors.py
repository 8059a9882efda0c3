import torch

from freetoken.sampling.processors import min_tokens, presence_and_frequency_penalty, repetition_penalty

CPU = torch.device("cpu")


def test_repetition_counts_the_prompt_and_the_reply_once_each():
    process = repetition_penalty(2.0, [0, 0], CPU)
    assert process(torch.tensor([4.0, -4, 4, 4]), [1, 2, 2, 0]).tolist() == [2, -8, 2, 4]
    assert process(torch.tensor([4.0, -4, 4, 4]), []).tolist() == [2, -4, 4, 4]


def test_presence_is_paid_once_and_frequency_each_time():
    process = presence_and_frequency_penalty(0.5, 0.25, CPU)
    assert process(torch.zeros(3), [1, 2, 2, 2]).tolist() == [0, -0.75, -1.25]
    assert process(torch.zeros(3), []).tolist() == [0, 0, 0]


def test_stop_tokens_are_ruled_out_until_min_tokens():
    process = min_tokens(2, {0, 2}, CPU)
    assert process(torch.zeros(3), [1]).isfinite().tolist() == [False, True, False]
    assert process(torch.zeros(3), [1, 1]).isfinite().all()
