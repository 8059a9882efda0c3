"""`process_logits` and `apply_watermark`."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from freetoken.kernels.interface import LOWEST_FINITE_LOGIT, RowSamplingParams
from freetoken.kernels.step import SamplingRow
from freetoken.sampling.synthid import Watermark, WatermarkConfig
from tests.support.step_inputs import Slot, all_rows, mark, process, sample

pytestmark = pytest.mark.gpu
VOCAB_SIZE = 5003  # two blocks, and not a whole number of a mask's bytes
PENALTIES = {"has_token_stats": True, "repetition_penalty": 2.0, "presence_penalty": 0.5, "frequency_penalty": 0.25}
KEYS = [654, -400, 2**63 - 1, -(2**63), 7]


def truncate(kernels, logits, **params):
    """A watermark that skips the first tokens leaves them with the temperature and the truncation alone."""
    watermark = Watermark(WatermarkConfig(ngram_len=2, keys=KEYS, skip_first_ngram_calls=True))
    return mark(kernels, [Slot(params)], logits[None], watermark)[0]


def test_a_row_with_no_processor_is_copied_bit_for_bit(triton):
    """Whether a row goes through this kernel depends on the other requests in its batch."""
    logits = torch.randn(3, VOCAB_SIZE)
    logits[2, :5] = torch.tensor([-0.0, math.inf, -math.inf, 1e-42, -3e38])
    slots = [Slot(PENALTIES | {"has_token_stats": False, "min_tokens": 9}, output=(1, 1), stop_ids=(2,))]
    out = process(triton, slots, logits, [SamplingRow(0, 0, logits_row=2), SamplingRow(0, 0, logits_row=0)])
    assert torch.equal(out.view(torch.int32), logits[[2, 0]].view(torch.int32))


def test_a_bias_is_added(triton):
    logits = torch.randn(1, VOCAB_SIZE)
    expected = logits.clone()
    expected[0, [3, 5002]] += torch.tensor([1.5, -100])
    assert torch.equal(process(triton, [Slot(bias={3: 1.5, 5002: -100})], logits), expected)


def test_penalties_count_the_drafts_before_a_row(triton):
    logits = torch.tensor([4.0, -4, 4, 4, 4]).expand(4, -1)
    out = process(triton, [Slot(PENALTIES, prompt=(0, 1), output=(2, 2), drafts=(3, 2, 3))], logits)
    assert out.tolist() == [[2, -8, 1, 4, 4], [2, -8, 1, 1.25, 4], [2, -8, 0.75, 1.25, 4], [2, -8, 0.75, 1, 4]]


def test_min_tokens_bans_the_stop_tokens_until_the_drafts_reach_it(triton):
    slot = Slot({"has_token_stats": True, "min_tokens": 3}, output=(1,), drafts=(1, 1, 1), stop_ids=(0, 2))
    out = process(triton, [slot], torch.ones(4, 3))
    assert out.tolist() == 2 * [[-math.inf, 1, -math.inf]] + 2 * [[1, 1, 1]]


def test_a_grammar_that_allows_only_a_stop_token_overrules_min_tokens(triton):
    slot = Slot({"has_token_stats": True, "min_tokens": 3}, stop_ids=(2,))
    allowed = torch.tensor([[True, True, True], [False, False, True]])
    out = process(triton, [slot], torch.ones(1, 3), [SamplingRow(0, 0, 0, mask_row=1)], allowed)
    assert torch.equal(out, torch.tensor([[-math.inf, -math.inf, LOWEST_FINITE_LOGIT]]))


def test_guidance_extrapolates_from_the_unconditional_logprobs(triton):
    logits = torch.randn(2, VOCAB_SIZE) * 3
    unconditional, conditional = logits.double().log_softmax(1)
    out = process(triton, [Slot({"guidance_scale": 1.7})], logits, [SamplingRow(0, 0, 1, unconditional_row=0)])
    assert_close(out[0].double(), unconditional + 1.7 * (conditional - unconditional), atol=2e-5, rtol=0)


def test_all_processors_together_match_the_reference_and_are_batch_invariant(triton, step_reference):
    everything = Slot(
        PENALTIES | {"repetition_penalty": 1.3, "guidance_scale": 1.5, "min_tokens": 4},
        prompt=(1, 4500, 9),
        output=(9, 5002, 5002),
        drafts=(4097, 9),
        stop_ids=(2, 4999),
        bias={9: -3.0, 4999: 2.0},
    )
    slots = [Slot(), everything, replace(everything, bias={}, output=())]
    rows = all_rows(slots)
    rows[1:4] = [row._replace(unconditional_row=7 + row.offset, mask_row=2 - row.offset) for row in rows[1:4]]
    logits = torch.randn(10, VOCAB_SIZE) * 3
    allowed = torch.rand(3, VOCAB_SIZE) < 0.7
    allowed[:, [1, 2, 9, 4097, 4999, 5002]] = True

    out = process(triton, slots, logits, rows, allowed)
    assert_close(out, process(step_reference, slots, logits, rows, allowed), atol=2e-5, rtol=1e-6)
    assert torch.equal(out, torch.cat([process(triton, slots, logits, [row], allowed) for row in rows]))


@pytest.mark.parametrize("std", [3.0, 40.0])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(1, 1, 0), (50, 1, 0), (10**6, 1, 0), (0, 0.9, 0), (0, 0, 0), (0, 1, 0.05), (0, 1, 1), (40, 0.8, 0.1)],
)
def test_truncation_matches_the_reference(triton, reference, std, top_k, top_p, min_p):
    logits = torch.randn(49152) * std
    params = RowSamplingParams(0.5, top_k, top_p, min_p)
    assert torch.equal(truncate(triton, logits, **params._asdict()), params.apply(logits, reference.truncate))


def test_truncation_keeps_ties_and_ignores_masked_tokens(triton):
    logits = torch.tensor([2, -math.inf, 1, 1, 0])
    assert truncate(triton, logits, top_k=2).tolist() == [2, -math.inf, 1, 1, -math.inf]
    assert torch.equal(truncate(triton, logits, top_k=4, top_p=0.9999), logits)
    fewer_than_top_k = torch.tensor([1, -math.inf, -math.inf, 0])
    assert torch.equal(truncate(triton, fewer_than_top_k, top_k=3), fewer_than_top_k)


@pytest.mark.parametrize("table_size", [2**16, 1000])
def test_the_watermark_matches_the_cpus_and_is_batch_invariant(triton, reference, step_reference, table_size):
    watermark = Watermark(WatermarkConfig(ngram_len=4, keys=KEYS, sampling_table_size=table_size))
    slots = [Slot({"temperature": 0.5, "top_k": 500}, prompt=(8, 9), output=(4999,), drafts=(3, 70, 5)), Slot()]
    logits = torch.randn(5, VOCAB_SIZE) * 2
    out = mark(triton, slots, logits, watermark)
    assert_close(out.exp(), mark(step_reference, slots, logits, watermark).exp(), atol=1e-5, rtol=1e-3)

    truncated = reference.truncate(logits[3] / 0.5, 500, 1, 0)
    host_kernels = type(reference)(truncated.device)
    on_cpu = watermark.processor(VOCAB_SIZE, host_kernels)(truncated, slots[0].output, slots[0].drafts)
    assert_close(out[3].exp(), on_cpu.exp(), atol=1e-5, rtol=1e-3)
    committed = replace(slots[0], output=(4999, 3, 70, 5), drafts=())
    assert torch.equal(mark(triton, [committed], logits[3:4], watermark), out[3:4])


@pytest.mark.parametrize(
    ("config", "is_marked"),
    [
        ({}, [True, False, True, True, True, False, False, True]),
        ({"context_history_size": 1}, [True, False, True, True, True, True, True, True]),
        ({"context_history_size": 0}, [True] * 8),
        ({"context_history_size": 2**40}, [True, False, True, True, True, False, False, True]),
        ({"skip_first_ngram_calls": True}, [False, False, True, True, True, False, False, True]),
    ],
    ids=str,
)
def test_a_context_that_was_seen_before_is_not_marked(triton, step_reference, config, is_marked):
    """The contexts are 0 0 (the padding), 0 0, 0 1, 1 2, 2 1, 1 2, 2 1 and 1 3."""
    watermark = Watermark(WatermarkConfig(ngram_len=3, keys=KEYS, **config))
    slots = [Slot(prompt=(1, 3), drafts=(0, 1, 2, 1, 2, 1, 3))]
    logits = torch.randn(8, 50)
    out = mark(triton, slots, logits, watermark)
    assert (out != logits).any(1).tolist() == is_marked
    assert_close(out.exp(), mark(step_reference, slots, logits, watermark).exp(), atol=1e-5, rtol=1e-3)


def test_a_context_is_found_in_a_history_of_several_blocks(triton):
    watermark = Watermark(WatermarkConfig(ngram_len=3, keys=KEYS, context_history_size=5000))
    history = (*[1] * 4200, 2, 3, *[1] * 50)
    slots = [Slot(output=(*history, 2, 3)), Slot(output=(*history, 3, 2))]
    logits = torch.randn(2, 50)
    out = mark(triton, slots, logits, watermark, max_model_len=5000)
    assert (out != logits).any(1).tolist() == [False, True]


def test_no_kernel_makes_an_invalid_row_valid(triton, invalid_logits):
    def assert_invalid(rows):
        assert sample(triton, [Slot()] * len(rows), rows, is_truncated=True) == [-1] * len(rows)

    logits = torch.stack([invalid_logits, torch.randn(len(invalid_logits))])
    slot = Slot(PENALTIES | {"min_tokens": 9, "guidance_scale": 1.5}, output=(0, 4100), stop_ids=(4100,), bias={0: 1})
    rows = [SamplingRow(0, 0, 0), SamplingRow(0, 0, 0, unconditional_row=1), SamplingRow(0, 0, 1, unconditional_row=0)]
    assert_invalid(process(triton, [slot], logits, rows))
    if invalid_logits.isnan().any():  # a mask may ban an infinite logit, and may allow one of -inf
        allowed = ~invalid_logits.isnan()[None]
        assert_invalid(process(triton, [Slot()], logits, [SamplingRow(0, 0, 0, mask_row=0)], allowed))

    for filters in [{}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"top_k": 5, "top_p": 0.9, "min_p": 0.1}]:
        assert_invalid(truncate(triton, invalid_logits, **filters)[None])
    watermark = Watermark(WatermarkConfig(ngram_len=2, keys=KEYS[:2]))
    assert mark(triton, [Slot()], invalid_logits[None], watermark).isnan().all()
