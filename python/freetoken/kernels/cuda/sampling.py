"""Sampling kernels. One program reduces a whole row of logits, a block at a time, and none of them sorts it.

A score is a logit divided by the temperature. Top-k, top-p and min-p all come down to one threshold on the scores.

A row of logits may start at any address. The kernels are not specialized on its alignment, because a vectorized
variant would sum in another order, and a row's result would then depend on its place in the batch.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import RowSamplingParams, RowToSample, SampledToken

# Not tuned by measurement. Both set the order of the sums over the vocabulary, and so the bits.
_BLOCK_SIZE = tl.constexpr(4096)
_NUM_WARPS = 16

_INF = tl.constexpr(math.inf)
_NEG_INF = tl.constexpr(-math.inf)

# The columns of the table that `_upload_params` builds.
_INV_TEMPERATURE = tl.constexpr(0)
_TOP_K = tl.constexpr(1)
_TOP_P = tl.constexpr(2)
_LOG_MIN_P = tl.constexpr(3)
_HAS_NOISE = tl.constexpr(4)
_KEY_HIGH = tl.constexpr(5)
_KEY_LOW = tl.constexpr(6)
_NUM_PARAMS = tl.constexpr(7)


def _upload_params(rows: Sequence[RowToSample]) -> Tensor:
    """`[num_rows, _NUM_PARAMS]` on the device, in float64, which holds each 32-bit half of a noise key exactly."""
    table = []
    for row in rows:
        params = row.params
        top_k = params.top_k if params.top_k < len(row.logits) else 0
        log_min_p = math.log(params.min_p) if params.min_p else -math.inf
        has_noise = row.noise_key is not None
        key_high, key_low = divmod(row.noise_key or 0, 2**32)
        table.append((1 / params.temperature, top_k, params.top_p, log_min_p, has_noise, key_high, key_low))
    return torch.from_numpy(np.array(table, np.float64)).to(rows[0].logits.device, non_blocking=True)


@triton.jit
def _load_scores(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, block_start: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One block's token ids and scores. Past the end of the vocabulary the scores are -inf."""
    token_ids = block_start + tl.arange(0, _BLOCK_SIZE)
    logit_ptrs = logits_ptr + token_ids
    logits = tl.load(logit_ptrs, mask=token_ids < vocab_size, other=_NEG_INF)
    return token_ids, logits * inv_temperature


@triton.jit
def nan_to_inf(scores: tl.tensor) -> tl.tensor:
    """A GPU's max skips NaN, which would hide it. As +inf it becomes the row max, and that fails the whole row."""
    return tl.where(scores != scores, _INF, scores)


@triton.jit
def _row_max(logits_ptr: tl.tensor, vocab_size: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """The highest score, or +inf if any is NaN."""
    lane_max = tl.full([_BLOCK_SIZE], _NEG_INF, tl.float32)
    for block_start in range(0, vocab_size, _BLOCK_SIZE):
        _, scores = _load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        lane_max = tl.maximum(lane_max, nan_to_inf(scores))
    return tl.max(lane_max)


@triton.jit
def _measure_kept(
    logits_ptr: tl.tensor,
    vocab_size: tl.tensor,
    inv_temperature: tl.tensor,
    row_max: tl.tensor,
    threshold: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Keep the scores that are at least `threshold` and not -inf. Returns (total, lowest kept, highest dropped).

    The total is the sum of `exp(score - row_max)` over the kept scores if BY_PROBABILITY, and otherwise their count.
    """
    total = tl.zeros([_BLOCK_SIZE], tl.float32)
    min_kept = tl.full([_BLOCK_SIZE], _INF, tl.float32)
    max_dropped = tl.full([_BLOCK_SIZE], _NEG_INF, tl.float32)
    for block_start in range(0, vocab_size, _BLOCK_SIZE):
        _, scores = _load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        kept = (scores >= threshold) & (scores > _NEG_INF)
        total += tl.where(kept, tl.exp(scores - row_max) if BY_PROBABILITY else 1.0, 0.0)
        min_kept = tl.minimum(min_kept, tl.where(kept, scores, _INF))
        max_dropped = tl.maximum(max_dropped, tl.where(kept, _NEG_INF, scores))
    return tl.sum(total), tl.min(min_kept), tl.max(max_dropped)


@triton.jit
def _search_threshold(
    logits_ptr: tl.tensor,
    vocab_size: tl.tensor,
    inv_temperature: tl.tensor,
    row_max: tl.tensor,
    low: tl.tensor,  # the lowest score that is still a candidate
    target: tl.tensor,
    BY_PROBABILITY: tl.constexpr,
) -> tl.tensor:
    """Bisect for the highest threshold at which `_measure_kept`'s total reaches `target`.

    Each step moves a bound onto some token's score and rules out at least one token, so the search ends exactly.
    """
    high = row_max
    while low < high:
        middle = low / 2 + high / 2  # halved first, so that the sum cannot overflow
        pivot = tl.where(middle > low, middle, high)  # between adjacent floats the middle may round down to low
        total, min_kept, max_dropped = _measure_kept(
            logits_ptr, vocab_size, inv_temperature, row_max, pivot, BY_PROBABILITY
        )
        reached = total >= target
        low = tl.where(reached, min_kept, low)
        high = tl.where(reached, high, max_dropped)
    return low


@triton.jit
def _truncation_threshold(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, inv_temperature: tl.tensor, params_ptr: tl.tensor
) -> tl.tensor:
    """The lowest score that survives top-k, then top-p, then min-p. It is -inf if all three are off."""
    top_k = tl.load(params_ptr + _TOP_K).to(tl.float32)
    top_p = tl.load(params_ptr + _TOP_P).to(tl.float32)
    log_min_p = tl.load(params_ptr + _LOG_MIN_P).to(tl.float32)
    threshold = tl.full([], _NEG_INF, tl.float32)
    if (top_k > 0) | (top_p < 1) | (log_min_p > _NEG_INF):
        row_max = _row_max(logits_ptr, vocab_size, inv_temperature)
        if top_k > 0:
            _, min_kept, _ = _measure_kept(
                logits_ptr, vocab_size, inv_temperature, row_max, threshold, BY_PROBABILITY=False
            )
            threshold = _search_threshold(
                logits_ptr, vocab_size, inv_temperature, row_max, min_kept, top_k, BY_PROBABILITY=False
            )
        if top_p < 1:
            row_sum, min_kept, _ = _measure_kept(
                logits_ptr, vocab_size, inv_temperature, row_max, threshold, BY_PROBABILITY=True
            )
            threshold = _search_threshold(
                logits_ptr, vocab_size, inv_temperature, row_max, min_kept, top_p * row_sum, BY_PROBABILITY=True
            )
        threshold = tl.maximum(threshold, row_max + log_min_p)
    return threshold


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel_noise(token_ids: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    """The reference implementation's `-log(-log(1 - u))`, from the same random bits, in float32."""
    bits = _fmix32(_fmix32(token_ids.to(tl.uint32) ^ key_low) + key_high)
    # Computing 1 - u from the complemented bits keeps it above zero when u itself rounds to 1.
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    one_minus_u = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # For a small u, 1 - u has lost u's low bits, so -log(1 - u) is taken from its Taylor series.
    is_small = u < 1 / 32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    exponential = tl.where(is_small, series, -tl.log(one_minus_u))
    return -tl.log(exponential)


@triton.jit(do_not_specialize_on_alignment=["logits_ptr"])
def _sample_kernel(
    logits_ptr: tl.tensor,  # [num_rows, vocab_size]
    params_ptr: tl.tensor,  # [num_rows, _NUM_PARAMS]
    out_ptr: tl.tensor,  # [num_rows, 2]: the token id and the top-2 margin, or -1 and 0 for an invalid row
    vocab_size: tl.tensor,
) -> None:
    """Gumbel-max sampling: truncate, add the noise unless the row is greedy, and take the argmax. Grid: (num_rows,)."""
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * vocab_size
    params_ptr += row * _NUM_PARAMS
    inv_temperature = tl.load(params_ptr + _INV_TEMPERATURE).to(tl.float32)
    threshold = _truncation_threshold(logits_ptr, vocab_size, inv_temperature, params_ptr)
    has_noise = tl.load(params_ptr + _HAS_NOISE) != 0
    key_high = tl.load(params_ptr + _KEY_HIGH).to(tl.uint32)
    key_low = tl.load(params_ptr + _KEY_LOW).to(tl.uint32)

    # Lane i sees tokens i, i + _BLOCK_SIZE and so on, and tracks its two highest scores and the id of the highest.
    lane_max = tl.full([_BLOCK_SIZE], _NEG_INF, tl.float32)
    lane_second = tl.full([_BLOCK_SIZE], _NEG_INF, tl.float32)
    lane_argmax = tl.zeros([_BLOCK_SIZE], tl.int32)
    for block_start in range(0, vocab_size, _BLOCK_SIZE):
        token_ids, scores = _load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        scores = nan_to_inf(scores)
        scores = tl.where(scores >= threshold, scores, _NEG_INF)
        if has_noise:
            scores += gumbel_noise(token_ids, key_low, key_high)
        lane_second = tl.maximum(lane_second, tl.minimum(lane_max, scores))
        lane_argmax = tl.where(scores > lane_max, token_ids, lane_argmax)
        lane_max = tl.maximum(lane_max, scores)

    row_max = tl.max(lane_max)
    token_id = tl.min(tl.where(lane_max == row_max, lane_argmax, vocab_size))  # a tie goes to the lowest id
    is_valid = tl.abs(row_max) < _INF
    runner_up = tl.max(tl.where(lane_argmax == token_id, lane_second, lane_max))
    tl.store(out_ptr + 2 * row, tl.where(is_valid, token_id, -1))
    tl.store(out_ptr + 2 * row + 1, tl.where(is_valid, row_max - runner_up, 0.0))


def sample(rows: Sequence[RowToSample]) -> list[SampledToken]:
    logits = torch.stack([row.logits for row in rows])
    num_rows, vocab_size = logits.shape
    out = torch.empty(num_rows, 2, dtype=torch.float64, device=logits.device)
    _sample_kernel[(num_rows,)](logits, _upload_params(rows), out, vocab_size, num_warps=_NUM_WARPS)
    results = out.tolist()  # the only host-device sync
    return [
        SampledToken(int(token_id), min(margin, row.max_margin))
        for (token_id, margin), row in zip(results, rows, strict=True)
    ]


@triton.jit(do_not_specialize_on_alignment=["logits_ptr"])
def _truncate_kernel(logits_ptr: tl.tensor, params_ptr: tl.tensor, out_ptr: tl.tensor, vocab_size: tl.tensor) -> None:
    threshold = _truncation_threshold(logits_ptr, vocab_size, 1.0, params_ptr)
    for block_start in range(0, vocab_size, _BLOCK_SIZE):
        token_ids, logits = _load_scores(logits_ptr, vocab_size, block_start, 1.0)
        # NaN is not below any threshold, so it is kept, and the row stays invalid.
        tl.store(out_ptr + token_ids, tl.where(logits < threshold, _NEG_INF, logits), mask=token_ids < vocab_size)


def truncate(logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    row = RowToSample(logits, params=RowSamplingParams(top_k=top_k, top_p=top_p, min_p=min_p))
    out = torch.empty_like(logits)
    _truncate_kernel[(1,)](logits, _upload_params([row]), out, len(logits), num_warps=_NUM_WARPS)
    return out


@triton.jit(do_not_specialize_on_alignment=["logits_ptr"])
def _log_softmax_kernel(logits_ptr: tl.tensor, out_ptr: tl.tensor, vocab_size: tl.tensor) -> None:
    """A row with a NaN has row_max +inf and row_sum 0, so its other outputs are -inf - -inf, which is NaN too."""
    row_max = _row_max(logits_ptr, vocab_size, 1.0)
    row_sum, _, _ = _measure_kept(logits_ptr, vocab_size, 1.0, row_max, _NEG_INF, BY_PROBABILITY=True)
    log_row_sum = tl.log(row_sum)
    for block_start in range(0, vocab_size, _BLOCK_SIZE):
        token_ids, logits = _load_scores(logits_ptr, vocab_size, block_start, 1.0)
        tl.store(out_ptr + token_ids, logits - row_max - log_row_sum, mask=token_ids < vocab_size)


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _log_softmax_kernel[(1,)](logits, out, len(logits), num_warps=_NUM_WARPS)
    return out


@triton.jit(do_not_specialize=["num_rounds"])
def _tournament_kernel(
    probs_ptr: tl.tensor,  # [vocab_size], updated in place
    g_values_ptr: tl.tensor,  # [num_rounds, vocab_size], each 0 or 1
    vocab_size: tl.tensor,
    num_rounds: tl.tensor,
) -> None:
    """SynthID's tournament sampling in closed form. Each round does `probs *= 1 + g - sum(probs * g)`."""
    for _ in range(num_rounds):
        lane_sum = tl.zeros([_BLOCK_SIZE], tl.float32)
        for block_start in range(0, vocab_size, _BLOCK_SIZE):
            token_ids = block_start + tl.arange(0, _BLOCK_SIZE)
            prob_ptrs = probs_ptr + token_ids
            mask = token_ids < vocab_size
            probs = tl.load(prob_ptrs, mask=mask, other=0.0)
            g_values = tl.load(g_values_ptr + token_ids, mask=mask, other=0)
            lane_sum += probs * g_values
        expected_g = tl.sum(lane_sum)
        for block_start in range(0, vocab_size, _BLOCK_SIZE):
            token_ids = block_start + tl.arange(0, _BLOCK_SIZE)
            g_value_ptrs = g_values_ptr + token_ids
            mask = token_ids < vocab_size
            factors = 1 + tl.load(g_value_ptrs, mask=mask).to(tl.float32) - expected_g
            probs = tl.load(probs_ptr + token_ids, mask=mask)
            tl.store(probs_ptr + token_ids, probs * factors, mask=mask)
        tl.debug_barrier()  # the next round may read what another thread wrote
        g_values_ptr += vocab_size


def synthid_tournament(logits: Tensor, g_values: Tensor) -> Tensor:
    probs = log_softmax(logits).exp_()
    _tournament_kernel[(1,)](probs, g_values.contiguous(), len(logits), len(g_values), num_warps=_NUM_WARPS)
    return probs.clamp_(min=0).log_()  # rounding can leave a probability just below zero
