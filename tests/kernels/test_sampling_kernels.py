import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from freetoken.kernels.reference import gumbel_noise
from freetoken.sampling.noise import noise_key
from tests.support.sampling import pick

VOCAB = 49152


def row(seed=0, size=VOCAB, spread=3.0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)) * spread


@pytest.mark.parametrize("size", [1, 17, VOCAB, 151_937])
def test_log_softmax_matches_float64_wherever_the_row_lies(native, size):
    logits = row(size=size)
    result = native.log_softmax(logits)
    assert_close(result, logits.double().log_softmax(0).float(), atol=2e-5, rtol=0)
    assert torch.equal(native.log_softmax(torch.cat([torch.zeros(3), logits])[3:]), result)


def test_ties_go_to_the_lowest_id(kernels):
    logits = torch.tensor([1.0, 3, 2, 3, 2, 0])
    assert pick(kernels, logits).token == 1
    assert kernels.top_tokens(logits, 3) == [1, 3, 2]
    assert kernels.top_tokens(logits, 0) == []
    assert kernels.top_tokens(logits, 9) == [1, 3, 2, 4, 0, 5]


def test_top_tokens_of_a_real_vocabulary(native):
    assert native.top_tokens(row(), 20) == row().topk(20).indices.tolist()


@pytest.mark.parametrize("spread", [3.0, 40.0])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [
        (1, 1, 0),
        (50, 1, 0),
        (30000, 1, 0),
        (10**6, 1, 0),
        (0, 0.9, 0),
        (0, 0, 0),
        (0, 1, 0.05),
        (0, 1, 1),
        (40, 0.8, 0.1),
    ],
)
def test_truncation_keeps_what_transformers_keeps(kernels, spread, top_k, top_p, min_p):
    for seed in range(3):
        logits = row(seed, spread=spread)
        expected = logits[None].double()
        for warper in (TopKLogitsWarper(top_k or VOCAB), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            expected = warper(None, expected)
        assert torch.equal(kernels.truncate(logits, top_k, top_p, min_p), expected[0].float())


def test_truncation_keeps_ties_and_copes_with_masked_tokens(kernels):
    logits = torch.tensor([2.0, -torch.inf, 1, 1, 0])
    assert kernels.truncate(logits, 2, 1, 0).isfinite().tolist() == [True, False, True, True, False]
    assert torch.equal(kernels.truncate(logits, 5, 0.9999, 0), logits)


@pytest.mark.parametrize("spread", [0.0, 3.0])
def test_draws_use_the_reference_noise(native, reference, spread):
    logits, keys = row(spread=spread), [noise_key(1, index) for index in range(100)] + [0, 2**64 - 1]
    assert [pick(native, logits, key) for key in keys] == [pick(reference, logits, key) for key in keys]


def test_the_smallest_and_largest_uniforms_give_finite_noise():
    assert 22 < gumbel_noise(0, 1)[0] < 23  # key 0 gives token 0 the bits 0
    # The scrambler maps this number to all ones.
    all_ones = 0xFFFFFFFF
    x = (all_ones ^ all_ones >> 16) * pow(0xC2B2AE35, -1, 2**32) % 2**32
    x = (x ^ x >> 13 ^ x >> 26) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    assert -3.2 < gumbel_noise((x ^ x >> 16) << 32, 1)[0] < -3.1


@pytest.mark.parametrize("noisy", [False, True])
def test_lead_is_the_winner_and_its_margin(cpu, reference, noisy):
    for seed in range(30):
        logits, key = row(seed), noise_key(seed, 0) if noisy else None
        token, lead = pick(cpu, logits, key, 1.0)
        assert token == pick(cpu, logits, key).token
        assert (token, lead) == pytest.approx(pick(reference, logits, key, 1.0), abs=1e-5)
    for kernels in (cpu, reference):
        assert pick(kernels, torch.tensor([-torch.inf, 2.0]), key, 3.0) == pytest.approx((1, 3.0))
        assert pick(kernels, torch.full([4], -torch.inf), key, 3.0).token == -1
