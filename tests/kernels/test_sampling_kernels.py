"""The sampling kernels of the C++ and reference back ends, on valid rows."""

import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from freetoken.kernels.interface import RowToSample
from freetoken.kernels.reference import gumbel_noise
from freetoken.sampling.noise import noise_key

VOCAB_SIZE = 49152


def random_logits(seed=0, vocab_size=VOCAB_SIZE, std=3.0):
    return torch.randn(vocab_size, generator=torch.Generator().manual_seed(seed)) * std


def sample_row(kernels, logits, key=None, max_margin=0.0):
    return kernels.sample(RowToSample(logits, key, max_margin=max_margin))


@pytest.mark.parametrize("vocab_size", [1, 17, VOCAB_SIZE, 151_937])
def test_log_softmax_matches_float64_and_is_invariant_to_alignment(native, vocab_size):
    logits = random_logits(vocab_size=vocab_size)
    logprobs = native.log_softmax(logits)
    assert_close(logprobs, logits.double().log_softmax(0).float(), atol=2e-5, rtol=0)
    misaligned = torch.cat([torch.zeros(3), logits])[3:]
    assert torch.equal(native.log_softmax(misaligned), logprobs)


def test_ties_go_to_the_lowest_id(kernels):
    logits = torch.tensor([1.0, 3, 2, 3, 2, 0])
    assert sample_row(kernels, logits).token == 1
    assert sample_row(kernels, logits, max_margin=1.0) == (1, 0.0)
    assert kernels.top_tokens(logits, 3) == [1, 3, 2]
    assert kernels.top_tokens(logits, 0) == []
    assert kernels.top_tokens(logits, 9) == [1, 3, 2, 4, 0, 5]


def test_top_tokens_matches_topk(native):
    logits = random_logits()
    assert native.top_tokens(logits, 20) == logits.topk(20).indices.tolist()


@pytest.mark.parametrize("std", [3.0, 40.0])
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
def test_truncation_keeps_what_transformers_keeps(kernels, std, top_k, top_p, min_p):
    for seed in range(3):
        logits = random_logits(seed, std=std)
        expected = logits[None].double()
        for warper in (TopKLogitsWarper(top_k or VOCAB_SIZE), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
            expected = warper(None, expected)
        assert torch.equal(kernels.truncate(logits, top_k, top_p, min_p), expected[0].float())


def test_truncation_keeps_ties_and_handles_masked_tokens(kernels):
    logits = torch.tensor([2.0, -torch.inf, 1, 1, 0])
    assert kernels.truncate(logits, 2, 1, 0).isfinite().tolist() == [True, False, True, True, False]
    assert torch.equal(kernels.truncate(logits, 5, 0.9999, 0), logits)


def uneven_rows(vocab_size):
    """The C++ kernels dismiss blocks of tokens by their maximum, so these put the likely tokens in awkward places."""
    logits = random_logits(vocab_size=vocab_size)
    ids = torch.arange(vocab_size)
    yield logits.round()  # ties, within blocks and between them
    yield logits.sort().values  # the best are all in the last blocks, of which the very last is short
    yield logits.masked_fill(ids % 500 != 62, -torch.inf)  # fewer than top_k are left
    yield logits.masked_fill(ids >= vocab_size // 3, -torch.inf)
    yield logits + 20 * (ids == vocab_size - 1)
    yield logits / 100  # nearly flat, so that top-p cuts close to its lower bound


@pytest.mark.parametrize("vocab_size", [63, 65, 5003])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (1, 1), (20, 1), (20, 0.9), (78, 1), (79, 1), (0, 0.1), (0, 0.9)])
def test_uneven_rows_are_truncated_and_sampled_as_by_the_reference(native, reference, vocab_size, top_k, top_p):
    for logits in uneven_rows(vocab_size):
        truncated = native.truncate(logits, top_k, top_p, 0)
        assert torch.equal(truncated, reference.truncate(logits, top_k, top_p, 0))
        for key in [None, *(noise_key(2, position) for position in range(4))]:
            sampled, expected = (sample_row(each, truncated, key, max_margin=5.0) for each in (native, reference))
            assert sampled.token == expected.token
            assert sampled.margin == pytest.approx(expected.margin, abs=1e-5)


@pytest.mark.parametrize("vocab_size", [5, 39, VOCAB_SIZE])
def test_the_tournament_matches_the_reference(native, reference, vocab_size):
    logits = random_logits(vocab_size=vocab_size, std=1.0)
    g_values = torch.randint(0, 2, (4, vocab_size), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))
    expected = reference.synthid_tournament(logits.double(), g_values).exp().float()
    assert_close(native.synthid_tournament(logits, g_values).exp(), expected, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("std", [0.0, 3.0])
def test_sampling_uses_the_reference_noise(native, reference, std):
    logits = random_logits(std=std)
    keys = [noise_key(1, position) for position in range(100)]
    for key in [*keys, 0, 2**64 - 1]:
        assert sample_row(native, logits, key) == sample_row(reference, logits, key)


def inverse_fmix32(x):
    x = (x ^ (x >> 16)) * pow(0xC2B2AE35, -1, 2**32) % 2**32
    x = (x ^ (x >> 13) ^ (x >> 26)) * pow(0x85EBCA6B, -1, 2**32) % 2**32
    return x ^ (x >> 16)


def test_the_smallest_and_largest_uniforms_give_finite_noise():
    # For token 0 and a key whose low half is 0, the random bits are fmix32 of the key's high half.
    key_for_all_zeros = inverse_fmix32(0) << 32
    key_for_all_ones = inverse_fmix32(0xFFFFFFFF) << 32
    assert 22 < gumbel_noise(key_for_all_zeros, 1)[0] < 23
    assert -3.2 < gumbel_noise(key_for_all_ones, 1)[0] < -3.1


@pytest.mark.parametrize("greedy", [True, False])
def test_the_margin_matches_the_reference_and_does_not_change_the_token(cpu, reference, greedy):
    for seed in range(30):
        logits = random_logits(seed)
        key = None if greedy else noise_key(seed, 0)
        sampled = sample_row(cpu, logits, key, max_margin=1.0)
        expected = sample_row(reference, logits, key, max_margin=1.0)
        assert sampled.token == expected.token
        assert sampled.margin == pytest.approx(expected.margin, abs=1e-5)
        assert sampled.token == sample_row(cpu, logits, key).token


@pytest.mark.parametrize("key", [None, 7])
def test_the_only_unmasked_token_wins_by_the_maximum_margin(kernels, key):
    sampled = sample_row(kernels, torch.tensor([-torch.inf, 2.0]), key, max_margin=3.0)
    assert sampled.token == 1
    assert sampled.margin == pytest.approx(3.0)
