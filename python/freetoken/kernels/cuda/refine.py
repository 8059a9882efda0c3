"""Recomputing each row's highest logits with another matrix, in two launches and without sorting the row.

Tokens are dealt into buckets by `token_id % _NUM_BUCKETS`, which spreads out the frequent ones, whose ids are close.
The first kernel finds each bucket's maximum. The `count`-th highest of those is a threshold that at least `count`
logits reach, and every logit above it lies in one of the `count` best buckets. The second kernel has a program for
each of those buckets, which recomputes its logits that reach the threshold: usually just one.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.dequantize import load_output_weights
from freetoken.kernels.cuda.matrix import Matrix

# Not tuned by measurement.
_NUM_BUCKETS = tl.constexpr(128)
_BUCKETS_PER_PROGRAM = tl.constexpr(8)  # their logits fill a 32-byte sector of memory
_INPUT_BLOCK_SIZE = tl.constexpr(4096)
_NUM_WARPS = 8

_NEG_INF = tl.constexpr(-math.inf)
_MIN_LOGIT = tl.constexpr(-3e38)  # just above the lowest finite float32


@triton.jit
def _load_ranking_keys(logits_ptr: tl.tensor, token_ids: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    """The logits, with -inf only for the tokens that must be left alone: NaNs, and those past the vocabulary."""
    mask = token_ids < vocab_size
    logits = tl.load(logits_ptr + token_ids, mask=mask, other=0.0)
    return tl.where(mask & (logits == logits), tl.maximum(logits, _MIN_LOGIT), _NEG_INF)


@triton.jit
def _bucket_maxima_kernel(
    logits_ptr: tl.tensor,  # [num_rows, vocab_size]
    maxima_ptr: tl.tensor,  # [num_rows, _NUM_BUCKETS]
    vocab_size: tl.tensor,
    BUCKET_SIZE: tl.constexpr,  # padded
) -> None:
    """Grid: (num_rows, groups of buckets)."""
    row = tl.program_id(0).to(tl.int64)
    buckets = tl.program_id(1) * _BUCKETS_PER_PROGRAM + tl.arange(0, _BUCKETS_PER_PROGRAM)
    token_ids = tl.arange(0, BUCKET_SIZE)[:, None] * _NUM_BUCKETS + buckets[None, :]
    keys = _load_ranking_keys(logits_ptr + row * vocab_size, token_ids, vocab_size)
    tl.store(maxima_ptr + row * _NUM_BUCKETS + buckets, tl.max(keys, 0))


@triton.jit(do_not_specialize=["count"])
def _refine_bucket_kernel(
    x_ptr: tl.tensor,  # [num_rows, K]
    weights_ptr: tl.tensor,  # Matrix.weights
    scales_ptr: tl.tensor,  # Matrix.scales
    input_order_ptr: tl.tensor,  # [K], or None
    maxima_ptr: tl.tensor,  # [num_rows, _NUM_BUCKETS]
    logits_ptr: tl.tensor,  # [num_rows, vocab_size], updated in place
    count: tl.tensor,
    vocab_size: tl.tensor,
    padded_n: tl.tensor,
    K: tl.tensor,
    LAYOUT: tl.constexpr,
    BUCKET_SIZE: tl.constexpr,  # padded
) -> None:
    """Grid: (num_rows, the best buckets). No two programs touch the same logit."""
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * K
    logits_ptr += row * vocab_size

    # A bucket's rank is the number of buckets ahead of it. Ties go to the lower bucket, so the ranks are distinct.
    buckets = tl.arange(0, _NUM_BUCKETS)
    maxima = tl.load(maxima_ptr + row * _NUM_BUCKETS + buckets)
    is_tied_ahead = (maxima[:, None] == maxima[None, :]) & (buckets[:, None] < buckets[None, :])
    ranks = tl.sum(((maxima[:, None] > maxima[None, :]) | is_tied_ahead).to(tl.int32), 0)
    bucket = tl.sum(tl.where(ranks == tl.program_id(1), buckets, 0))
    threshold = tl.max(tl.where(ranks == count - 1, maxima, _MIN_LOGIT))  # the lowest, if there are too few buckets

    token_ids = tl.arange(0, BUCKET_SIZE) * _NUM_BUCKETS + bucket
    keys = _load_ranking_keys(logits_ptr, token_ids, vocab_size)
    num_candidates = tl.sum((keys >= threshold).to(tl.int32))
    for _ in range(tl.minimum(num_candidates, count)):
        token_id = tl.argmax(keys, 0) * _NUM_BUCKETS + bucket
        keys = tl.where(token_ids == token_id, _NEG_INF, keys)
        products = tl.zeros([_INPUT_BLOCK_SIZE], tl.float32)
        for block_start in range(0, K, _INPUT_BLOCK_SIZE):
            offs_k = block_start + tl.arange(0, _INPUT_BLOCK_SIZE)
            columns = offs_k % K
            weights = load_output_weights(weights_ptr, scales_ptr, token_id, columns, padded_n, K, LAYOUT)
            if input_order_ptr is not None:
                columns = tl.load(input_order_ptr + columns)
            products += weights * tl.load(x_ptr + columns, mask=offs_k < K, other=0.0).to(tl.float32)
        tl.store(logits_ptr + token_id, tl.sum(products))


def refine_top_logits(x: Tensor, matrix: Matrix, count: int, out: Tensor) -> None:
    num_rows, vocab_size = out.shape
    if num_rows == 0:
        return
    num_buckets = _NUM_BUCKETS.value
    bucket_size = triton.next_power_of_2(triton.cdiv(vocab_size, num_buckets))
    maxima = torch.empty(num_rows, num_buckets, dtype=torch.float32, device=out.device)
    _bucket_maxima_kernel[num_rows, num_buckets // _BUCKETS_PER_PROGRAM.value](
        out, maxima, vocab_size, BUCKET_SIZE=bucket_size, num_warps=_NUM_WARPS
    )
    _refine_bucket_kernel[num_rows, min(count, num_buckets)](
        x,
        matrix.weights,
        matrix.scales,
        matrix.input_orders,
        maxima,
        out,
        count,
        vocab_size,
        matrix.padded_n,
        matrix.num_inputs,
        LAYOUT=matrix.layout,
        BUCKET_SIZE=bucket_size,
        num_warps=_NUM_WARPS,
    )
