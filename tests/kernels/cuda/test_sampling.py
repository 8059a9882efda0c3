"""`sample_rows` and `logprobs`."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.testing import assert_close
from triton import jit

from freetoken.kernels.cuda.sampling import gumbel_noise
from freetoken.kernels.interface import RowSamplingParams
from freetoken.kernels.reference import gumbel_noise as reference_gumbel_noise
from freetoken.sampling.noise import noise_key
from tests.support.device import DEVICE, nans
from tests.support.step_inputs import Slot, logprobs, sample, seeded, upload

pytestmark = pytest.mark.gpu
VOCAB_SIZE = 49152
FILTERS = [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}]


@jit
def gumbel_noise_kernel(key_ptr, out_ptr, VOCAB_SIZE: tl.constexpr):
    token_ids = tl.arange(0, VOCAB_SIZE)
    key_high = tl.load(key_ptr).to(tl.uint32)
    key_low = tl.load(key_ptr + 1).to(tl.uint32)
    tl.store(out_ptr + token_ids, gumbel_noise(token_ids, key_low, key_high))


@jit
def max_and_min_kernel(pair_ptr, out_ptr):
    first = tl.load(pair_ptr)
    second = tl.load(pair_ptr + 1)
    tl.store(out_ptr, tl.maximum(first, second))
    tl.store(out_ptr + 1, tl.minimum(first, second))
    pair = tl.load(pair_ptr + tl.arange(0, 2))
    tl.store(out_ptr + 2, tl.max(pair))
    tl.store(out_ptr + 3, tl.min(pair))


# The first key gives token 0 the smallest uniform there is, and the second gives it the largest.
@pytest.mark.parametrize("key", [0, 0x331DA083 << 32, 2**64 - 1, noise_key(1, 2)])
def test_gumbel_noise_matches_the_reference(triton, key):
    out = nans(4096)
    gumbel_noise_kernel[(1,)](torch.tensor(divmod(key, 2**32), device=DEVICE), out, len(out))
    assert_close(out.cpu().double(), reference_gumbel_noise(key, len(out)), atol=3e-5, rtol=0)


def test_max_and_min_skip_nan_in_the_interpreter_as_on_a_gpu(triton):
    """Otherwise the tests of invalid rows could pass in the interpreter for kernels that fail them on a GPU."""
    out = nans(4)
    max_and_min_kernel[(1,)](torch.tensor([torch.nan, 3], device=DEVICE), out)
    assert out.tolist() == [3, 3, 3, 3]


def test_sampling_matches_the_reference_and_is_batch_invariant(triton, step_reference):
    """The vocabulary's size is odd, so that the rows lie at every alignment."""
    all_params = [
        {},
        {"temperature": 0.7},
        {"temperature": 1.3, "top_k": 30},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 2.0, "top_p": 0.05},
        {"min_p": 0.1},
        {"top_k": 40, "top_p": 0.5, "min_p": 0.01},
    ]
    slots = [Slot(), *(seeded(seed, **params) for seed, params in enumerate(2 * all_params))]
    logits = torch.randn(len(slots), 12289) * 2
    batched = sample(triton, slots, logits)
    assert batched == sample(step_reference, slots, logits)
    assert batched == [sample(triton, [slot], row[None])[0] for slot, row in zip(slots, logits, strict=True)]
    greedy_tokens = logits.argmax(1).tolist()
    assert batched[0] == greedy_tokens[0]
    assert sum(token != greedy for token, greedy in zip(batched, greedy_tokens, strict=True)) > len(slots) / 2


def test_the_noise_depends_on_the_seed_and_the_output_index_alone(triton, step_reference):
    """So a draft's row draws what the same token would draw in a later step, or after a longer prompt."""
    logits = torch.zeros(3, 1000)
    drafted = [replace(seeded(1), drafts=(5, 6))]
    one_at_a_time = [replace(seeded(1), prompt=(1, 2, 3), output=(5, 6)[:length]) for length in range(3)]
    tokens = sample(triton, drafted, logits)
    assert tokens == sample(step_reference, drafted, logits) == sample(triton, one_at_a_time, logits)
    assert len(set(tokens)) == 3
    assert sample(triton, [seeded(2), seeded(1, seed_high=0)], logits[:2]).count(tokens[0]) == 0


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0.7}, {"top_p": 0.7}, {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "min_p": 0.3}],
    ids=str,
)
def test_tokens_follow_the_truncated_softmax(triton, reference, params):
    num_draws = 300
    logits = torch.tensor([0.3, 1.5, -torch.inf, 0.0, 1.0, -0.5, 0.7])
    probs = RowSamplingParams(**params).apply(logits, reference.truncate).softmax(0)
    tokens = sample(triton, [seeded(seed, **params) for seed in range(num_draws)], logits.expand(num_draws, -1))
    counts = torch.tensor(tokens).bincount(minlength=len(logits))
    is_kept = probs > 0
    assert torch.equal(counts > 0, is_kept)
    expected = num_draws * probs[is_kept]
    chi_square = ((counts[is_kept] - expected) ** 2 / expected).sum()
    assert chi_square < 15  # the 99th percentile, with five degrees of freedom


@pytest.mark.parametrize("params", [{"top_k": 1}, {"top_p": 0.0}, {"top_p": 1e-9}, {"min_p": 1.0}], ids=str)
def test_the_strictest_truncation_keeps_the_highest_logits_and_their_ties(triton, step_reference, params):
    logits = torch.randn(5000).clamp(max=2)
    logits[[9, 4500]] = 2.5
    slots = [seeded(seed, temperature=1.7, **params) for seed in range(8)]
    logits = logits.expand(len(slots), -1)
    tokens = sample(triton, slots, logits)
    assert tokens == sample(step_reference, slots, logits)
    assert set(tokens) == {9, 4500}


def test_a_row_that_is_already_truncated_gets_only_the_noise(triton):
    logits = torch.randn(4, 1000)
    strict = [seeded(seed, temperature=0.1, top_k=2, top_p=0.1, min_p=0.9) for seed in range(4)]
    tokens = sample(triton, strict, logits, is_truncated=True)
    assert tokens == sample(triton, [seeded(seed) for seed in range(4)], logits)
    assert tokens != sample(triton, strict, logits)


def test_ties_go_to_the_lowest_id(triton):
    logits = torch.zeros(1, 10000)
    logits[0, [4097, 2, 4098, 9999]] = 1  # in blocks of 4096, token 4097 has a lower lane than 2, and 4098 the same one
    assert sample(triton, [Slot()], logits) == [2]
    assert logprobs(triton, logits, [0], 6)[1] == [[2, 4097, 4098, 9999, 0, 1]]


def test_an_invalid_row_gives_no_token_and_affects_no_other_row(triton, invalid_logits):
    slots = [Slot(), *(seeded(1, temperature=0.7, **filters) for filters in FILTERS)]
    valid_rows = torch.randn(len(slots), len(invalid_logits))
    expected = sample(triton, slots, valid_rows)
    assert min(expected) >= 0

    logits = torch.cat([invalid_logits.expand(len(slots), -1), valid_rows])
    assert sample(triton, 2 * slots, logits) == [-1] * len(slots) + expected


@pytest.mark.parametrize("vocab_size", [1, 17, VOCAB_SIZE, 151_937])
def test_logprobs_match_float64_at_any_alignment(triton, vocab_size):
    num_top = min(20, vocab_size)
    logits = torch.randn(vocab_size) * 3
    token_id = int(logits.argmin())
    expected = logits.double().log_softmax(0).float()
    expected_ids = logits.topk(num_top).indices.tolist()

    values, top_ids = logprobs(triton, logits.expand(2, -1), [token_id] * 2, num_top)
    assert top_ids == [expected_ids] * 2
    assert_close(values[0], expected[[token_id, *expected_ids]], atol=2e-5, rtol=0)
    assert torch.equal(values[1], values[0])


def test_a_logprob_has_the_same_bits_however_many_top_tokens_the_batch_asks_for(triton):
    logits = torch.randn(1, 5000)
    most, _ = logprobs(triton, logits, [77], 5)
    for num_top in (0, 1):
        values, top_ids = logprobs(triton, logits, [77], num_top)
        assert torch.equal(values, most[:, : 1 + num_top])
        assert len(top_ids[0]) == num_top


@pytest.mark.parametrize("vocab_size", [6, 9000])
def test_top_tokens_go_on_past_the_finite_logits(triton, step_reference, vocab_size):
    logits = torch.full((1, vocab_size), -math.inf)
    logits[0, [1, vocab_size - 1]] = torch.tensor([0.0, 1.0])
    values, top_ids = logprobs(triton, logits, [0], 6)
    assert top_ids == [[vocab_size - 1, 1, 0, 2, 3, 4]]
    assert_close(values, logprobs(step_reference, logits, [0], 6)[0])


def test_top_tokens_may_all_lie_in_one_lane(triton):
    logits = torch.randn(1, VOCAB_SIZE)
    highest_ids = [5 + 4096 * block for block in (3, 11, 0, 7)]
    logits[0, highest_ids] = torch.tensor([13.0, 12, 11, 10])
    assert logprobs(triton, logits, [0], 6)[1] == logits.topk(6).indices.tolist()


def test_a_query_names_its_row_and_its_token(triton):
    logits = torch.randn(3, 100)
    queries = upload(triton, [(2, 0), (0, 1), (2, 1)])
    values, _ = triton.logprobs(upload(triton, logits, np.float32), queries, upload(triton, [40, 50]), 0)
    assert_close(values.cpu()[:, 0], logits.log_softmax(1)[[2, 0, 2], [40, 50, 50]])


def test_the_logprobs_of_an_invalid_row_are_nan(triton, invalid_logits):
    logits = torch.stack([invalid_logits, torch.randn(len(invalid_logits))])
    values, _ = logprobs(triton, logits, [-1, 3], 3)  # -1 is the token that such a row samples
    assert values[0].isnan().all()
    assert torch.equal(values[1:], logprobs(triton, logits[1:], [3], 3)[0])
