"""Reductions over a row of logits, for the sampling kernels. One program reads the row a block at a time.

A score is a logit divided by the temperature. Top-k, top-p and min-p all come down to one threshold on the scores,
which is found without sorting them.

A row of logits may start at any address. No kernel is specialized on its alignment, because a vectorized variant would
sum in another order, and a row's result would then depend on its place in the batch.
"""

import math

import triton
import triton.language as tl

from freetoken.kernels.cuda.request_table import param_column

# Not tuned by measurement. Both set the order of the sums over the vocabulary, and so the bits.
BLOCK_SIZE = tl.constexpr(4096)
NUM_WARPS = 16

INF = tl.constexpr(math.inf)
NEG_INF = tl.constexpr(-math.inf)

_TEMPERATURE = param_column("temperature")
_TOP_K = param_column("top_k")
_TOP_P = param_column("top_p")
_MIN_P = param_column("min_p")


@triton.jit
def load_scores(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, block_start: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """One block's token ids and scores. Past the end of the vocabulary the scores are -inf."""
    token_ids = block_start + tl.arange(0, BLOCK_SIZE)
    logit_ptrs = logits_ptr + token_ids
    logits = tl.load(logit_ptrs, mask=token_ids < vocab_size, other=NEG_INF)
    return token_ids, logits * inv_temperature


@triton.jit
def nan_to_inf(scores: tl.tensor) -> tl.tensor:
    """A GPU's max skips NaN, which would hide it. As +inf it becomes the row max, and that fails the whole row."""
    return tl.where(scores != scores, INF, scores)


@triton.jit
def max_score(logits_ptr: tl.tensor, vocab_size: tl.tensor, inv_temperature: tl.tensor) -> tl.tensor:
    """The highest score, or +inf if any is NaN."""
    lane_max = tl.full([BLOCK_SIZE], NEG_INF, tl.float32)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        _, scores = load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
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
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    min_kept = tl.full([BLOCK_SIZE], INF, tl.float32)
    max_dropped = tl.full([BLOCK_SIZE], NEG_INF, tl.float32)
    for block_start in range(0, vocab_size, BLOCK_SIZE):
        _, scores = load_scores(logits_ptr, vocab_size, block_start, inv_temperature)
        kept = (scores >= threshold) & (scores > NEG_INF)
        total += tl.where(kept, tl.exp(scores - row_max) if BY_PROBABILITY else 1.0, 0.0)
        min_kept = tl.minimum(min_kept, tl.where(kept, scores, INF))
        max_dropped = tl.maximum(max_dropped, tl.where(kept, NEG_INF, scores))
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
def top_k_and_min_p_thresholds(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, inv_temperature: tl.tensor, params_ptr: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The lowest score that survives top-k, and the lowest that survives min-p. Each is -inf if it is off."""
    top_k = tl.load(params_ptr + _TOP_K).to(tl.float32)
    min_p = tl.load(params_ptr + _MIN_P).to(tl.float32)
    top_k_threshold = tl.full([], NEG_INF, tl.float32)
    min_p_threshold = tl.full([], NEG_INF, tl.float32)
    if (top_k > 0) | (min_p > 0):
        row_max = max_score(logits_ptr, vocab_size, inv_temperature)
        if top_k > 0:
            _, min_kept, _ = _measure_kept(
                logits_ptr, vocab_size, inv_temperature, row_max, NEG_INF, BY_PROBABILITY=False
            )
            top_k_threshold = _search_threshold(
                logits_ptr, vocab_size, inv_temperature, row_max, min_kept, top_k, BY_PROBABILITY=False
            )
        if min_p > 0:
            # However the logarithm is rounded, a min_p of 1 must keep the highest score.
            min_p_threshold = row_max + tl.minimum(tl.log(min_p), 0.0)
    return top_k_threshold, min_p_threshold


@triton.jit
def truncation_threshold(
    logits_ptr: tl.tensor, vocab_size: tl.tensor, inv_temperature: tl.tensor, params_ptr: tl.tensor
) -> tl.tensor:
    """The lowest score that survives top-k, then top-p, then min-p. It is -inf if all three are off."""
    threshold, min_p_threshold = top_k_and_min_p_thresholds(logits_ptr, vocab_size, inv_temperature, params_ptr)
    top_p = load_top_p(params_ptr)
    if top_p < 1:
        row_max = max_score(logits_ptr, vocab_size, inv_temperature)
        row_sum, min_kept, _ = _measure_kept(
            logits_ptr, vocab_size, inv_temperature, row_max, threshold, BY_PROBABILITY=True
        )
        threshold = _search_threshold(
            logits_ptr, vocab_size, inv_temperature, row_max, min_kept, top_p * row_sum, BY_PROBABILITY=True
        )
    return tl.maximum(threshold, min_p_threshold)


@triton.jit
def load_top_p(params_ptr: tl.tensor) -> tl.tensor:
    return tl.load(params_ptr + _TOP_P).to(tl.float32)


@triton.jit
def load_inv_temperature(params_ptr: tl.tensor) -> tl.tensor:
    return (1 / tl.load(params_ptr + _TEMPERATURE)).to(tl.float32)


@triton.jit
def log_softmax_terms(logits_ptr: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the two terms of `logprob = logit - row_max - log_row_sum`. The second is NaN if the row is invalid."""
    row_max = max_score(logits_ptr, vocab_size, 1.0)
    row_sum, _, _ = _measure_kept(logits_ptr, vocab_size, 1.0, row_max, NEG_INF, BY_PROBABILITY=True)
    return row_max, tl.where(tl.abs(row_max) < INF, tl.log(row_sum), float("nan"))
