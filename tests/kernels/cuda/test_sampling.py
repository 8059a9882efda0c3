import pytest
import torch
import triton as jit
import triton.language as tl
from torch.testing import assert_close

from freetoken.kernels import reference
from freetoken.kernels.cuda.sampling import gumbel_noise
from freetoken.kernels.interface import RowSamplingParams, RowToSample
from freetoken.sampling.noise import noise_key
from tests.support.device import DEVICE, blank, random
from tests.support.sampling import pick

pytestmark = pytest.mark.gpu
VOCAB = 49152


@jit.jit
def write_noise(key, out, SIZE: tl.constexpr):
    token = tl.arange(0, SIZE)
    tl.store(out + token, gumbel_noise(token, tl.load(key + 1).to(tl.uint32), tl.load(key).to(tl.uint32)))


def row(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


# The first gives token 0 the smallest uniform there is, and the second the largest.
@pytest.mark.parametrize("key", [0, 0x331DA083 << 32, 2**64 - 1, noise_key(1, 2)])
def test_the_noise_is_that_of_the_cpu(key):
    out = blank(4096)
    write_noise[(1,)](torch.tensor(divmod(key, 2**32), device=DEVICE), out, len(out))
    assert_close(out.cpu().double(), reference.gumbel_noise(key, len(out)), atol=3e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 17, VOCAB, 151_937])
def test_log_softmax_matches_float64_wherever_the_row_lies(triton, size):
    logits = random(size + 3)[3:] * 3
    result = triton.log_softmax(logits)
    assert_close(result, logits.double().log_softmax(0).float(), atol=2e-5, rtol=0)
    assert torch.equal(triton.log_softmax(torch.cat([row(0, 0, 0), logits])[3:]), result)


@pytest.mark.parametrize("spread", [3.0, 40.0])
@pytest.mark.parametrize(
    "filters", [(1, 1, 0), (50, 1, 0), (10**6, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.05), (0, 1, 1), (40, 0.8, 0.1)]
)
def test_truncation_keeps_what_the_reference_keeps(triton, twin, spread, filters):
    logits = random(VOCAB) * spread
    assert torch.equal(triton.truncate(logits, *filters), twin.truncate(logits, *filters))


def test_truncation_keeps_ties_and_copes_with_masked_tokens(triton):
    logits = row(2, -torch.inf, 1, 1, 0)
    assert triton.truncate(logits, 2, 1, 0).isfinite().tolist() == [True, False, True, True, False]
    assert torch.equal(triton.truncate(logits, 4, 0.9999, 0), logits)
    assert triton.truncate(row(1, -torch.inf, -torch.inf, 0), 3, 1, 0).isfinite().tolist() == [True, False, False, True]


def test_picks_match_the_reference_and_are_the_same_alone_and_together(triton, twin):
    shapings = [
        RowSamplingParams(),
        RowSamplingParams(0.7),
        RowSamplingParams(1.3, top_k=30),
        RowSamplingParams(0.8, top_p=0.9),
        RowSamplingParams(min_p=0.1),
    ]
    keys = [None, *(noise_key(1, index) for index in range(9))]
    choices = list(map(RowToSample, random(10, VOCAB) * 2, keys, shapings * 2, [5.0] * 10))
    together = triton.sample(choices)
    assert together == [triton.sample([choice])[0] for choice in choices]
    assert together == [pytest.approx(each, abs=1e-4) for each in twin.sample(choices)]
    assert [each.token for each in together] != [int(choice.logits.argmax()) for choice in choices]


def test_ties_go_to_the_lowest_id(triton):
    logits = torch.zeros(10000, device=DEVICE)
    logits[[4097, 2, 4098, 9999]] = 1
    assert pick(triton, logits, max_margin=1.0) == (2, 0.0)
    assert triton.top_tokens(logits, 5) == [2, 4097, 4098, 9999, 0]
    assert triton.top_tokens(logits, 0) == []


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.parametrize("shaping", [RowSamplingParams(), RowSamplingParams(0.5, 5, 0.9, 0.1)])
def test_a_row_with_nothing_finite_gives_no_token(triton, value, shaping):
    choices = [RowToSample(row(*[value] * 100), key, shaping) for key in (None, 1)]
    assert [each.token for each in triton.sample(choices)] == [-1, -1]


@pytest.mark.parametrize("nan_token", [0, 4100, 4999])
def test_one_nan_logit_fails_its_own_row_and_no_other(triton, nan_token):
    logits = random(5000)
    with_nan = logits.clone()
    with_nan[nan_token] = torch.nan
    filters = [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}]
    rows = [RowToSample(logits, max_margin=5.0)]
    rows += [RowToSample(logits, 1, RowSamplingParams(0.7, **options), 5.0) for options in filters]
    expected = triton.sample(rows)
    assert all(sampled.token >= 0 for sampled in expected)

    results = triton.sample([row._replace(logits=with_nan) for row in rows] + rows)
    assert results == [(-1, 0.0)] * len(rows) + expected


@pytest.mark.parametrize("nan_token", [0, 4100, 4999])
def test_one_nan_logit_survives_every_kernel_that_runs_before_sampling(triton, nan_token):
    logits = random(5000)
    logits[7] = -torch.inf
    logits[nan_token] = torch.nan
    assert triton.log_softmax(logits).isnan().all()
    assert triton.tournament(logits, (random(2, 5000) > 0).to(torch.uint8)).isnan().all()
    for filters in [(5, 1, 0), (0, 0.9, 0), (0, 1, 0.1), (5, 0.9, 0.1)]:
        assert pick(triton, triton.truncate(logits, *filters)).token == -1


@jit.jit
def write_max_and_min(x, out):
    pair = tl.load(x + tl.arange(0, 2))
    first, second = tl.load(x), tl.load(x + 1)
    tl.store(out, tl.maximum(first, second))
    tl.store(out + 1, tl.minimum(first, second))
    tl.store(out + 2, tl.max(pair))
    tl.store(out + 3, tl.min(pair))


def test_max_and_min_ignore_nan_in_the_interpreter_as_on_a_gpu(triton):
    """Otherwise the NaN tests could pass in the interpreter for kernels that fail them on a GPU."""
    out = blank(4)
    write_max_and_min[(1,)](row(torch.nan, 3), out)
    assert out.tolist() == [3, 3, 3, 3]


def test_the_tournament_matches_the_reference(triton, twin):
    logits, bits = random(VOCAB) * 3, (random(9, VOCAB) > 0).to(torch.uint8)
    assert_close(triton.tournament(logits, bits).exp(), twin.tournament(logits, bits).exp(), atol=1e-5, rtol=1e-3)
