import pytest
import torch
import triton.language as tl
from torch.testing import assert_close
from triton import jit

from freetoken.kernels.cuda.sampling import gumbel_noise
from freetoken.kernels.interface import RowSamplingParams, RowToSample
from freetoken.kernels.reference import gumbel_noise as reference_gumbel_noise
from freetoken.sampling.noise import noise_key
from tests.support.device import DEVICE, nans, randn
from tests.support.sampling import pick

pytestmark = pytest.mark.gpu
VOCAB_SIZE = 49152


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


def floats(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def random_g_values(num_rounds, vocab_size):
    return (randn(num_rounds, vocab_size) > 0).to(torch.uint8)


# The first key gives token 0 the smallest uniform there is, and the second gives it the largest.
@pytest.mark.parametrize("key", [0, 0x331DA083 << 32, 2**64 - 1, noise_key(1, 2)])
def test_gumbel_noise_matches_the_reference(triton, key):
    out = nans(4096)
    gumbel_noise_kernel[(1,)](torch.tensor(divmod(key, 2**32), device=DEVICE), out, len(out))
    assert_close(out.cpu().double(), reference_gumbel_noise(key, len(out)), atol=3e-5, rtol=0)


@pytest.mark.parametrize("vocab_size", [1, 17, VOCAB_SIZE, 151_937])
def test_log_softmax_matches_float64_at_any_alignment(triton, vocab_size):
    logits = randn(vocab_size) * 3
    logprobs = triton.log_softmax(logits)
    assert_close(logprobs, logits.double().log_softmax(0).float(), atol=2e-5, rtol=0)
    unaligned = torch.cat([floats(0, 0, 0), logits])[3:]
    assert torch.equal(triton.log_softmax(unaligned), logprobs)


@pytest.mark.parametrize("std", [3.0, 40.0])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(1, 1, 0), (50, 1, 0), (10**6, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.05), (0, 1, 1), (40, 0.8, 0.1)],
)
def test_truncation_matches_the_reference(triton, reference, std, top_k, top_p, min_p):
    logits = randn(VOCAB_SIZE) * std
    assert torch.equal(triton.truncate(logits, top_k, top_p, min_p), reference.truncate(logits, top_k, top_p, min_p))


def test_truncation_keeps_ties_and_ignores_masked_tokens(triton):
    logits = floats(2, -torch.inf, 1, 1, 0)
    assert torch.equal(triton.truncate(logits, 2, 1, 0), floats(2, -torch.inf, 1, 1, -torch.inf))
    assert torch.equal(triton.truncate(logits, 4, 0.9999, 0), logits)
    fewer_than_top_k = floats(1, -torch.inf, -torch.inf, 0)
    assert torch.equal(triton.truncate(fewer_than_top_k, 3, 1, 0), fewer_than_top_k)


def test_sampling_matches_the_reference_and_is_batch_invariant(triton, reference):
    all_params = [
        RowSamplingParams(),
        RowSamplingParams(temperature=0.7),
        RowSamplingParams(temperature=1.3, top_k=30),
        RowSamplingParams(temperature=0.8, top_p=0.9),
        RowSamplingParams(min_p=0.1),
    ]
    keys = [None, *(noise_key(1, index) for index in range(9))]
    rows = [
        RowToSample(randn(VOCAB_SIZE) * 2, key, params, max_margin=5.0)
        for key, params in zip(keys, all_params * 2, strict=True)
    ]
    batched = triton.sample(rows)
    assert batched == [triton.sample([row])[0] for row in rows]
    assert batched == [pytest.approx(sampled, abs=1e-4) for sampled in reference.sample(rows)]
    greedy_tokens = [int(row.logits.argmax()) for row in rows]
    assert [sampled.token for sampled in batched] != greedy_tokens


def test_ties_go_to_the_lowest_id(triton):
    logits = torch.zeros(10000, device=DEVICE)
    logits[[4097, 2, 4098, 9999]] = 1  # in blocks of 4096, token 4097 has a lower lane than 2, and 4098 the same one
    assert pick(triton, logits, max_margin=1.0) == (2, 0.0)
    assert triton.top_tokens(logits, 5) == [2, 4097, 4098, 9999, 0]
    assert triton.top_tokens(logits, 0) == []


def test_the_tournament_matches_the_reference(triton, reference):
    logits = randn(VOCAB_SIZE) * 3
    g_values = random_g_values(9, VOCAB_SIZE)
    expected = reference.synthid_tournament(logits, g_values).exp()
    assert_close(triton.synthid_tournament(logits, g_values).exp(), expected, atol=1e-5, rtol=1e-3)


def test_max_and_min_skip_nan_in_the_interpreter_as_on_a_gpu(triton):
    """Otherwise the tests below could pass in the interpreter for kernels that fail them on a GPU."""
    out = nans(4)
    max_and_min_kernel[(1,)](floats(torch.nan, 3), out)
    assert out.tolist() == [3, 3, 3, 3]


@pytest.fixture(
    params=[
        pytest.param((0, torch.nan), id="NaN first"),
        pytest.param((4100, torch.nan), id="NaN in the second block"),
        pytest.param((4999, torch.nan), id="NaN last"),
        pytest.param((4100, torch.inf), id="one inf"),
        pytest.param((slice(None), torch.nan), id="all NaN"),
        pytest.param((slice(None), torch.inf), id="all inf"),
        pytest.param((slice(None), -torch.inf), id="all -inf"),
    ]
)
def invalid_logits(request):
    index, value = request.param
    logits = randn(5000)
    logits[7] = -torch.inf
    logits[index] = value
    return logits


FILTERS = [(0, 1, 0), (5, 1, 0), (0, 0.9, 0), (0, 1, 0.1), (5, 0.9, 0.1)]  # (top_k, top_p, min_p)


def test_an_invalid_row_gives_no_token_and_affects_no_other_row(triton, invalid_logits):
    logits = randn(len(invalid_logits))
    valid_rows = [RowToSample(logits, max_margin=5.0)]
    valid_rows += [RowToSample(logits, 1, RowSamplingParams(0.7, *filters), max_margin=5.0) for filters in FILTERS]
    expected = triton.sample(valid_rows)
    assert all(sampled.token >= 0 for sampled in expected)

    invalid_rows = [row._replace(logits=invalid_logits) for row in valid_rows]
    assert triton.sample(invalid_rows + valid_rows) == [(-1, 0.0)] * len(invalid_rows) + expected


def test_no_kernel_makes_an_invalid_row_valid(triton, invalid_logits):
    assert triton.log_softmax(invalid_logits).isnan().all()
    assert triton.synthid_tournament(invalid_logits, random_g_values(2, len(invalid_logits))).isnan().all()
    for filters in FILTERS:
        assert pick(triton, triton.truncate(invalid_logits, *filters)).token == -1


def test_top_tokens_ranks_nan_first(triton):
    assert triton.top_tokens(floats(1, torch.inf, torch.nan, 2), 3) == [2, 1, 3]
