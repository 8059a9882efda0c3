"""Gumbel-max sampling and logprobs, with one program for each row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.request_table import load_row, param_column
from freetoken.kernels.cuda.scores import (
    BLOCK_SIZE,
    INF,
    NEG_INF,
    NUM_WARPS,
    load_inv_temperature,
    load_scores,
    load_top_p,
    log_softmax_terms,
    nan_to_inf,
    top_k_and_min_p_thresholds,
)
from freetoken.kernels.step import RequestTable
from freetoken.kernels.step_reference import GOLDEN_RATIO_32

_GOLDEN_RATIO_32 = tl.constexpr(GOLDEN_RATIO_32)
_HAS_NOISE = param_column("has_noise")
_SEED_LOW = param_column("seed_low")
_SEED_HIGH = param_column("seed_high")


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


@triton.jit
def _noise_key(params_ptr: tl.tensor, output_index: tl.tensor) -> tuple[tl.tensor, ...]:
    """The low and high halves of the reference implementation's `device_noise_key`."""
    seed_low = tl.load(params_ptr + _SEED_LOW).to(tl.uint32)
    seed_high = tl.load(params_ptr + _SEED_HIGH).to(tl.uint32)
    key_low = _fmix32(seed_low + output_index.to(tl.uint32) * _GOLDEN_RATIO_32)
    return key_low, _fmix32(seed_high ^ key_low)


@triton.jit
def _gumbel_argmax(
    logits_ptr: tl.tensor,
    vocab_size: tl.tensor,
    inv_temperature: tl.tensor,
    threshold: tl.tensor,
    has_noise: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Sample from the scores that are at least `threshold`. Also returns the row's highest score, or +inf for a NaN."""
    # Lane i sees tokens i, i + BLOCK_SIZE and so on.
    lane_max = tl.full([BLOCK_SIZE], NEG_INF, tl.float32)
    lane_noisy_max = tl.full([BLOCK_SIZE], NEG_INF, tl.float32)
    lane_argmax = tl.zeros([BLOCK_SIZE], tl.int32)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids, scores = load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        lane_max = tl.maximum(lane_max, nan_to_inf(scores))
        scores = tl.where(scores >= threshold, scores, NEG_INF)
        if has_noise:
            scores += gumbel_noise(token_ids, key_low, key_high)
        lane_argmax = tl.where(scores > lane_noisy_max, token_ids, lane_argmax)
        lane_noisy_max = tl.maximum(lane_noisy_max, scores)
    is_best = lane_noisy_max == tl.max(lane_noisy_max)
    return tl.min(tl.where(is_best, lane_argmax, vocab_size)), tl.max(lane_max)  # a tie goes to the lowest id


@triton.jit
def _measure_above(
    logits_ptr: tl.tensor,
    vocab_size: tl.tensor,
    inv_temperature: tl.tensor,
    row_max: tl.tensor,
    top_k_threshold: tl.tensor,
    token_id: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Of the tokens that score above `token_id`: their share of what top-k keeps, and their lowest score."""
    token_score = tl.load(logits_ptr + token_id) * inv_temperature
    lane_sum = tl.zeros([BLOCK_SIZE], tl.float32)
    lane_sum_above = tl.zeros([BLOCK_SIZE], tl.float32)
    lane_min_above = tl.full([BLOCK_SIZE], INF, tl.float32)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        _, scores = load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        weights = tl.exp(scores - row_max)
        lane_sum += tl.where(scores >= top_k_threshold, weights, 0.0)
        lane_sum_above += tl.where(scores > token_score, weights, 0.0)
        lane_min_above = tl.minimum(lane_min_above, tl.where(scores > token_score, scores, INF))
    return tl.sum(lane_sum_above) / tl.sum(lane_sum), tl.min(lane_min_above)


@triton.jit(do_not_specialize=["logits_ptr", "vocab_size", "is_truncated"])
def _sample_kernel(
    all_params_ptr: tl.tensor,  # RequestTable.params
    num_tokens_ptr: tl.tensor,  # RequestTable.num_tokens
    rows_ptr: tl.tensor,
    logits_ptr: tl.tensor,  # [num_rows, vocab_size]
    out_ptr: tl.tensor,  # [num_rows]
    vocab_size: tl.tensor,
    is_truncated: tl.tensor,
) -> None:
    """Truncate, add the noise unless the row is greedy, and take the argmax. Grid: (num_rows,).

    Finding top-p's threshold takes a dozen passes over the row, so it is not found. If the winner among all tokens is
    in the nucleus, it is the winner there too, and one pass tells. If it is not, neither is any token that scores
    lower, so the threshold rises past it and the argmax is taken again.
    """
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * vocab_size
    _, _, params_ptr, output_index = load_row(rows_ptr, all_params_ptr, num_tokens_ptr, row)
    has_noise = tl.load(params_ptr + _HAS_NOISE) != 0
    key_low, key_high = _noise_key(params_ptr, output_index)
    inv_temperature = tl.full([], 1.0, tl.float32)
    top_p = tl.full([], 1.0, tl.float32)
    top_k_threshold = tl.full([], NEG_INF, tl.float32)
    min_p_threshold = tl.full([], NEG_INF, tl.float32)
    if is_truncated == 0:
        inv_temperature = load_inv_temperature(params_ptr)
        top_p = load_top_p(params_ptr)
        top_k_threshold, min_p_threshold = top_k_and_min_p_thresholds(
            logits_ptr, vocab_size, inv_temperature, params_ptr
        )

    threshold = tl.maximum(top_k_threshold, min_p_threshold)
    token_id = tl.full([], -1, tl.int32)
    is_settled = tl.full([], False, tl.int1)
    while is_settled == 0:
        winner, row_max = _gumbel_argmax(
            logits_ptr, vocab_size, inv_temperature, threshold, has_noise, key_low, key_high
        )
        token_id = tl.where(tl.abs(row_max) < INF, winner, -1)
        is_settled = (token_id < 0) | (top_p >= 1)
        if is_settled == 0:
            share_above, threshold = _measure_above(
                logits_ptr, vocab_size, inv_temperature, row_max, top_k_threshold, token_id
            )
            is_settled = (share_above < top_p) | (threshold == INF)  # the highest score is always kept
    tl.store(out_ptr + row, token_id)


def sample_rows(table: RequestTable, rows: Tensor, logits: Tensor, is_truncated: bool) -> Tensor:
    token_ids = torch.empty(len(rows), dtype=torch.int32, device=logits.device)
    _sample_kernel[(len(rows),)](
        table.params, table.num_tokens, rows, logits, token_ids, logits.shape[1], int(is_truncated), num_warps=NUM_WARPS
    )
    return token_ids


@triton.jit(do_not_specialize=["logits_ptr", "top_ids_ptr", "vocab_size", "num_top"])
def _logprobs_kernel(
    logits_ptr: tl.tensor,  # [num_rows, vocab_size]
    queries_ptr: tl.tensor,  # [num_queries, 2]
    token_ids_ptr: tl.tensor,
    values_ptr: tl.tensor,  # [num_queries, 1 + num_top]
    top_ids_ptr: tl.tensor,  # [num_queries, num_top]
    vocab_size: tl.tensor,
    num_top: tl.tensor,
    MAX_NUM_BLOCKS: tl.constexpr,
) -> None:
    """Grid: (num_queries,)."""
    query = tl.program_id(0)
    logits_ptr += tl.load(queries_ptr + 2 * query).to(tl.int64) * vocab_size
    values_ptr += query * (1 + num_top)
    top_ids_ptr += query * num_top
    row_max, log_row_sum = log_softmax_terms(logits_ptr, vocab_size)
    token_id = tl.maximum(tl.load(token_ids_ptr + tl.load(queries_ptr + 2 * query + 1)), 0)
    tl.store(values_ptr, tl.load(logits_ptr + token_id) - row_max - log_row_sum)

    # Lane i holds the best of tokens i, i + BLOCK_SIZE and so on that has not been taken. After the best of all lanes
    # is taken only its own lane is read again, so the whole row is read once however many tokens are asked for.
    lanes = tl.arange(0, BLOCK_SIZE)
    lane_max = tl.full([BLOCK_SIZE], NEG_INF, tl.float32)
    lane_argmax = lanes
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        token_ids, logits = load_scores(logits_ptr, vocab_size, block_start, 1.0)
        lane_argmax = tl.where(logits > lane_max, token_ids, lane_argmax)
        lane_max = tl.where(logits > lane_max, logits, lane_max)

    for rank in range(num_top):
        best = tl.max(lane_max)
        best_id = tl.min(tl.where(lane_max == best, lane_argmax, vocab_size))
        tl.store(values_ptr + 1 + rank, best - row_max - log_row_sum)
        tl.store(top_ids_ptr + rank, best_id)

        lane = best_id % BLOCK_SIZE
        ids = lane + tl.arange(0, MAX_NUM_BLOCKS) * BLOCK_SIZE
        rivals = tl.load(logits_ptr + ids, mask=ids < vocab_size, other=NEG_INF)
        remains = (rivals < best) | ((rivals == best) & (ids > best_id))
        next_best = tl.max(tl.where(remains, rivals, NEG_INF))
        next_id = tl.min(tl.where(remains & (rivals == next_best), ids, vocab_size))
        lane_max = tl.where(lanes == lane, next_best, lane_max)
        lane_argmax = tl.where(lanes == lane, next_id, lane_argmax)


def logprobs(logits: Tensor, queries: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
    vocab_size = logits.shape[1]
    values = torch.empty(len(queries), 1 + num_top, dtype=torch.float32, device=logits.device)
    top_ids = torch.empty(len(queries), num_top, dtype=torch.int32, device=logits.device)
    _logprobs_kernel[(len(queries),)](
        logits,
        queries,
        token_ids,
        values,
        top_ids,
        vocab_size,
        num_top,
        MAX_NUM_BLOCKS=triton.next_power_of_2(triton.cdiv(vocab_size, BLOCK_SIZE.value)),
        num_warps=NUM_WARPS,
    )
    return values, top_ids
