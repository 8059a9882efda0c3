"""Mixture-of-experts kernels: top-k routing, a grouped matmul, and the weighted sum of the experts' outputs.

An assignment is one (row, expert) pair, numbered `row * top_k + rank`. Grids are sized for the worst routing and the
host never reads the routing, so a CUDA graph can replay these kernels. An assignment's sums run in one order whichever
other rows chose its expert, so they are batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.matmul import select_tile_config
from freetoken.kernels.cuda.matrix import Matrix, load_weight_tile
from freetoken.kernels.cuda.scores import nan_to_inf
from freetoken.kernels.interface import EXPERT_ALIGN

# Not tuned by measurement. Neither affects the results.
_GROUPING_BLOCK_SIZE = 512
_SUM_BLOCK_SIZE = 1024

_MIN_LOGIT = tl.constexpr(-3e38)  # just above the lowest finite float32


@triton.jit
def _topk_softmax_kernel(
    router_logits_ptr: tl.tensor,  # [num_rows, num_experts]
    topk_ids_ptr: tl.tensor,  # [num_rows, TOP_K]
    topk_weights_ptr: tl.tensor,  # [num_rows, TOP_K]
    num_experts: tl.tensor,
    RENORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # num_experts, padded
) -> None:
    """Grid: (num_rows,)."""
    row = tl.program_id(0)
    experts = tl.arange(0, BLOCK_SIZE)
    logit_ptrs = router_logits_ptr + row * num_experts + experts
    logits = tl.load(logit_ptrs, mask=experts < num_experts, other=float("-inf"))
    # With a NaN logit the max is +inf and every other weight 0, so the division below gives NaN for the whole row.
    weights = tl.exp(logits - tl.max(nan_to_inf(logits)))

    # Below, -inf marks padding and experts already taken. A real expert's NaN or -inf is raised above that, so that
    # any row gets distinct ids that exist: the grouped matmul indexes memory with them.
    logits = tl.where((logits > _MIN_LOGIT) | (experts >= num_experts), logits, _MIN_LOGIT)
    ranks = tl.full([BLOCK_SIZE], -1, tl.int32)  # -1 for an expert that is not selected
    for rank in tl.static_range(TOP_K):
        best_remaining = tl.argmax(tl.where(ranks < 0, logits, float("-inf")), 0)
        ranks = tl.where(experts == best_remaining, rank, ranks)

    denominator = tl.sum(tl.where(ranks >= 0, weights, 0.0) if RENORMALIZE else weights)
    id_ptrs = topk_ids_ptr + row * TOP_K + ranks
    tl.store(id_ptrs, experts, mask=ranks >= 0)
    weight_ptrs = topk_weights_ptr + row * TOP_K + ranks
    tl.store(weight_ptrs, weights / denominator, mask=ranks >= 0)


def topk_softmax(router_logits: Tensor, renormalize: bool, topk_ids: Tensor, topk_weights: Tensor) -> None:
    num_rows, num_experts = router_logits.shape
    _topk_softmax_kernel[(num_rows,)](
        router_logits,
        topk_ids,
        topk_weights,
        num_experts,
        RENORMALIZE=renormalize,
        TOP_K=topk_ids.shape[1],
        BLOCK_SIZE=triton.next_power_of_2(num_experts),
    )


@triton.jit(do_not_specialize=["num_assignments", "num_rows"])
def _group_by_expert_kernel(
    topk_ids_ptr: tl.tensor,  # [num_assignments]
    assignments_ptr: tl.tensor,  # [num_experts, num_rows]; a row chooses an expert at most once
    counts_ptr: tl.tensor,  # [num_experts]
    num_assignments: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """List and count each expert's assignments. Grid: (num_experts,)."""
    expert = tl.program_id(0)
    count = 0
    for block_start in range(0, num_assignments, BLOCK_SIZE):
        assignments = block_start + tl.arange(0, BLOCK_SIZE)
        id_ptrs = topk_ids_ptr + assignments
        expert_ids = tl.load(id_ptrs, mask=assignments < num_assignments, other=-1)
        matches = (expert_ids == expert).to(tl.int32)
        list_end_ptr = assignments_ptr + expert * num_rows + count
        append_ptrs = list_end_ptr + tl.cumsum(matches, 0) - 1
        tl.store(append_ptrs, assignments, mask=matches != 0)
        count += tl.sum(matches)
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["num_rows", "assignments_per_x_row", "num_k_blocks"])
def _moe_matmul_kernel(
    x_ptr: tl.tensor,  # [num_assignments / assignments_per_x_row, K]
    weights_ptr: tl.tensor,  # Matrix.weights, with the experts stacked along N
    scales_ptr: tl.tensor,  # Matrix.scales
    assignments_ptr: tl.tensor,  # [num_experts, num_rows]
    counts_ptr: tl.tensor,  # [num_experts]
    out_ptr: tl.tensor,  # [num_assignments, N]
    num_rows: tl.tensor,
    assignments_per_x_row: tl.tensor,  # top_k for the gate and up projection, 1 for the down projection
    N: tl.tensor,  # of one expert
    K: tl.tensor,
    expert_stride: tl.tensor,  # N, padded to EXPERT_ALIGN
    padded_n: tl.tensor,  # of the whole matrix
    num_k_blocks: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: (M tiles, N tiles, num_experts). M runs over one expert's list, and tiles past its end exit at once."""
    expert = tl.program_id(2)
    start_m = tl.program_id(0) * BLOCK_M
    count = tl.load(counts_ptr + expert)
    if start_m >= count:
        return
    offs_m = start_m + tl.arange(0, BLOCK_M)[None, :]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    assignment_ptrs = assignments_ptr + expert * num_rows + offs_m
    assignments = tl.load(assignment_ptrs, mask=offs_m < count, other=0).to(tl.int64)

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)  # transposed, as in matmul.py
    for k_block in range(num_k_blocks):
        offs_k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]
        x_ptrs = x_ptr + assignments // assignments_per_x_row * K + offs_k
        x = tl.load(x_ptrs, mask=(offs_m < count) & (offs_k < K), other=0.0)  # [BLOCK_K, BLOCK_M]
        tile_offsets = (k_block * padded_n + expert * expert_stride + offs_n).to(tl.int64)
        w = load_weight_tile(weights_ptr, scales_ptr, tile_offsets, BITS, BLOCK_K)  # [BLOCK_N, BLOCK_K]
        acc = tl.dot(w.to(x.dtype), x, acc, input_precision="ieee")
    out_ptrs = out_ptr + assignments * N + offs_n[:, None]
    tl.store(out_ptrs, acc, mask=(offs_m < count) & (offs_n[:, None] < N))


def moe_matmul(x: Tensor, matrix: Matrix, topk_ids: Tensor, out: Tensor) -> None:
    num_rows = len(topk_ids)
    num_assignments, num_outputs = out.shape
    expert_stride = triton.cdiv(num_outputs, EXPERT_ALIGN) * EXPERT_ALIGN
    num_experts = matrix.num_outputs // expert_stride

    assignments = torch.empty(num_experts, num_rows, dtype=torch.int32, device=out.device)
    counts = torch.empty(num_experts, dtype=torch.int32, device=out.device)
    _group_by_expert_kernel[(num_experts,)](
        topk_ids, assignments, counts, num_assignments, num_rows, BLOCK_SIZE=_GROUPING_BLOCK_SIZE
    )

    mean_rows_per_expert = triton.cdiv(num_assignments, num_experts)
    config = select_tile_config(mean_rows_per_expert, matrix)
    _moe_matmul_kernel[triton.cdiv(num_rows, config.block_m), triton.cdiv(num_outputs, config.block_n), num_experts](
        x.to(matrix.dtype),
        matrix.weights,
        matrix.scales,
        assignments,
        counts,
        out,
        num_rows,
        num_assignments // len(x),
        num_outputs,
        matrix.num_inputs,
        expert_stride,
        matrix.padded_n,
        matrix.num_k_blocks,
        BITS=matrix.bits,
        BLOCK_K=matrix.block_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


@triton.jit
def _moe_sum_kernel(
    x_ptr: tl.tensor,  # [num_rows * TOP_K, hidden_size]
    topk_weights_ptr: tl.tensor,  # [num_rows, TOP_K]
    out_ptr: tl.tensor,  # [num_rows, hidden_size], added to
    hidden_size: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (num_rows, blocks of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    out_ptrs = out_ptr + row * hidden_size + columns
    mask = columns < hidden_size
    acc = tl.load(out_ptrs, mask=mask)
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        weight = tl.load(topk_weights_ptr + assignment)
        acc += weight * tl.load(x_ptr + assignment * hidden_size + columns, mask=mask)
    tl.store(out_ptrs, acc, mask=mask)


def moe_sum(x: Tensor, topk_weights: Tensor, out: Tensor) -> None:
    num_rows, hidden_size = out.shape
    _moe_sum_kernel[num_rows, triton.cdiv(hidden_size, _SUM_BLOCK_SIZE)](
        x, topk_weights, out, hidden_size, TOP_K=topk_weights.shape[1], BLOCK_SIZE=_SUM_BLOCK_SIZE
    )
