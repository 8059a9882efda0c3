"""A row with a NaN or +inf anywhere must be reported by every kernel that reads logits, and must harm no other row."""

import math

import pytest
import torch

from freetoken.kernels import _native
from freetoken.kernels.cpu import CpuKernels
from freetoken.kernels.interface import RowSamplingParams, RowToSample, SampledToken

# Two whole vectors of the widest instruction set, and a tail under every one of them.
VOCAB_SIZE = 39

SAMPLING_PARAMS = [
    RowSamplingParams(),
    RowSamplingParams(temperature=0.7),
    RowSamplingParams(top_k=1),
    RowSamplingParams(top_k=5),
    RowSamplingParams(top_p=0.5),
    RowSamplingParams(min_p=0.2),
    RowSamplingParams(temperature=1.5, top_k=9, top_p=0.9, min_p=0.01),
]

# x86 sets the sign bit of the NaNs that it generates, so both signs occur.
each_nan = pytest.mark.parametrize("bad_value", [math.nan, -math.nan], ids=["nan", "-nan"])
each_bad_value = pytest.mark.parametrize("bad_value", [math.nan, -math.nan, math.inf], ids=["nan", "-nan", "inf"])


@pytest.fixture(scope="module", params=[*_native.supported_isas(), "reference"])
def backend(request, reference):
    if request.param == "reference":
        return reference
    return CpuKernels(2, request.param)


def valid_row(size=VOCAB_SIZE):
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


def invalid_rows(bad_value, size=VOCAB_SIZE):
    """[size, size]: row i has `bad_value` at position i."""
    return valid_row(size).repeat(size, 1).fill_diagonal_(bad_value)


@each_bad_value
@pytest.mark.parametrize("noise_key", [None, 7], ids=["greedy", "sampled"])
@pytest.mark.parametrize("max_margin", [0.0, 5.0])
def test_an_invalid_row_samples_no_token_and_spares_the_next_row(backend, bad_value, noise_key, max_margin):
    for params in SAMPLING_PARAMS:
        valid = RowToSample(valid_row(), noise_key, params, max_margin)
        expected = backend.sample(valid)
        assert expected.token >= 0
        for logits in invalid_rows(bad_value):
            assert backend.sample(valid._replace(logits=logits)) == SampledToken(-1, 0.0)
            assert backend.sample(valid) == expected


@each_bad_value
@pytest.mark.parametrize("position", [0, 25_000, 50_256])
def test_one_bad_logit_is_found_in_a_real_vocabulary(backend, bad_value, position):
    logits = valid_row(50_257)
    logits[position] = bad_value
    rows = [RowToSample(logits), RowToSample(logits, 7, RowSamplingParams(top_p=0.9))]
    assert [backend.sample(row).token for row in rows] == [-1, -1]


@pytest.mark.parametrize("value", [math.nan, -math.inf, math.inf])
@pytest.mark.parametrize("max_margin", [0.0, 5.0])
def test_a_row_with_nothing_finite_samples_no_token(backend, value, max_margin):
    logits = torch.full((VOCAB_SIZE,), value)
    for params in SAMPLING_PARAMS:
        rows = [RowToSample(logits, None, params, max_margin), RowToSample(logits, 7, params, max_margin)]
        assert [backend.sample(row).token for row in rows] == [-1, -1]


@each_bad_value
def test_log_softmax_of_an_invalid_row_is_all_nan(backend, bad_value):
    for logits in invalid_rows(bad_value):
        assert backend.log_softmax(logits).isnan().all()


@each_bad_value
def test_the_watermark_tournament_of_an_invalid_row_is_all_nan(backend, bad_value):
    g_values = torch.randint(0, 2, (3, VOCAB_SIZE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for logits in invalid_rows(bad_value):
        truncated = backend.truncate(logits, 5, 0.9, 0.01)
        assert backend.synthid_tournament(truncated, g_values).isnan().all()


@each_bad_value
def test_top_tokens_ranks_the_bad_logit_first(backend, bad_value):
    ranking = valid_row().argsort(descending=True).tolist()
    for position, logits in enumerate(invalid_rows(bad_value)):
        others = [token for token in ranking if token != position]
        assert backend.top_tokens(logits, 4) == [position, *others[:3]]


def test_top_tokens_ranks_several_nans_by_id(backend):
    logits = torch.tensor([1.0, math.nan, math.inf, math.nan, 2.0, math.nan])
    assert backend.top_tokens(logits, 2) == [1, 3]
    assert backend.top_tokens(logits, 6) == [1, 3, 5, 2, 4, 0]


@each_nan
def test_refining_the_top_logits_keeps_a_nan(backend, bad_value):
    approximate = torch.cat([invalid_rows(bad_value), valid_row()[None]])
    x = torch.ones(len(approximate), 8)
    refined = approximate.clone()
    backend.refine_top_logits(x, backend.pack(torch.ones(VOCAB_SIZE, 8)), VOCAB_SIZE, refined)
    assert torch.equal(refined.isnan(), approximate.isnan())
    assert refined[-1].eq(8).all()


@each_bad_value
@pytest.mark.parametrize("normalize", [False, True])
def test_a_bad_router_logit_reaches_the_expert_weights(backend, bad_value, normalize):
    router_logits = torch.cat([invalid_rows(bad_value), valid_row()[None]])
    topk_ids = torch.empty(len(router_logits), 2, dtype=torch.int32)
    topk_weights = torch.empty(len(router_logits), 2)
    backend.topk_softmax(router_logits, normalize, topk_ids, topk_weights)
    assert topk_weights[:-1].isnan().all()
    assert topk_weights[-1].isfinite().all()
