"""Mixture-of-experts kernels: top-k routing, a grouped matmul, and the weighted sum of the experts' outputs.

An assignment is one (row, expert) pair, numbered `row * top_k + rank`. Grids are sized for the worst routing and the
host never reads the routing, so a CUDA graph can replay these kernels. An assignment's sums run in one order whichever
other rows chose its expert, so they are batch-invariant.

A large batch groups its assignments by expert, so that an expert's weights are read once. In a small batch few rows
share an expert, so each assignment gets programs of its own, which saves the launch that groups them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.gather import matmul_inputs
from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.mainloop import quantized_mainloop, unquantized_mainloop
from freetoken.kernels.cuda.matrix import Matrix
from freetoken.kernels.cuda.scores import nan_to_inf
from freetoken.kernels.cuda.tiles import tile_configs, tiles_for_rows
from freetoken.kernels.interface import EXPERT_ALIGN

# Not tuned by measurement. None affects the results.
_MAX_UNGROUPED_ROWS_PER_EXPERT = 1 / 4  # with even routing, about a tenth of the assignments then repeat an expert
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
    topk_ids_ptr: tl.tensor,  # [num_assignments]
    assignments_ptr: tl.tensor,  # [num_experts, num_rows], or None if the assignments are not grouped
    counts_ptr: tl.tensor,  # [num_experts], or None likewise
    out_ptr: tl.tensor,  # [num_assignments, N]
    num_rows: tl.tensor,
    assignments_per_x_row: tl.tensor,  # top_k for the gate and up projection, 1 for the down projection
    N: tl.tensor,  # of one expert
    K: tl.tensor,
    out_stride: tl.tensor,
    expert_stride: tl.tensor,  # N, padded to EXPERT_ALIGN
    padded_n: tl.tensor,  # of the whole matrix
    num_k_blocks: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_ASSEMBLY: tl.constexpr,
) -> None:
    """Grid: (M tiles, N tiles, num_experts). M runs over one expert's list, and tiles past its end exit at once.

    Without the lists the grid is (1, N tiles, num_assignments), and a tile has a single row.
    """
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    if assignments_ptr is None:
        expert = tl.load(topk_ids_ptr + tl.program_id(2))
        row_mask = offs_m == 0
        assignments = tl.full([BLOCK_M], tl.program_id(2), tl.int64)
    else:
        expert = tl.program_id(2)
        count = tl.load(counts_ptr + expert)
        if tl.program_id(0) * BLOCK_M >= count:
            return
        row_mask = offs_m < count
        assignments = tl.load(assignments_ptr + expert * num_rows + offs_m, mask=row_mask, other=0).to(tl.int64)

    x_row_ptrs = x_ptr + assignments // assignments_per_x_row * K
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    stacked_offs_n = expert * expert_stride + offs_n
    if LAYOUT is None:
        acc = unquantized_mainloop(x_row_ptrs, row_mask, weights_ptr, stacked_offs_n, padded_n, K, BLOCK_K)
    else:
        acc = quantized_mainloop(
            x_row_ptrs,
            row_mask,
            weights_ptr,
            scales_ptr,
            stacked_offs_n,
            padded_n,
            K,
            0,
            num_k_blocks,
            LAYOUT,
            USE_ASSEMBLY,
        ).trans()
    out_ptrs = out_ptr + assignments[:, None] * out_stride + offs_n[None, :]
    tl.store(out_ptrs, acc, mask=row_mask[:, None] & (offs_n[None, :] < N))


def _group_by_expert(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Each expert's list of assignments, and its length."""
    num_rows = len(topk_ids)
    assignments = torch.empty(num_experts, num_rows, dtype=torch.int32, device=topk_ids.device)
    counts = torch.empty(num_experts, dtype=torch.int32, device=topk_ids.device)
    _group_by_expert_kernel[(num_experts,)](
        topk_ids, assignments, counts, topk_ids.numel(), num_rows, BLOCK_SIZE=_GROUPING_BLOCK_SIZE
    )
    return assignments, counts


def moe_matmul(x: Tensor, matrix: Matrix, topk_ids: Tensor, out: Tensor, gpu: Gpu) -> None:
    num_rows = len(topk_ids)
    num_assignments, num_outputs = out.shape
    expert_stride = triton.cdiv(num_outputs, EXPERT_ALIGN) * EXPERT_ALIGN
    num_experts = matrix.num_outputs // expert_stride

    # The experts give enough programs for any tile, so this takes the largest that stays within one expert's outputs.
    mean_rows_per_expert = num_assignments / num_experts
    configs = tiles_for_rows(tile_configs(matrix, gpu), math.ceil(mean_rows_per_expert))
    config = next(config for config in configs if config.block_n <= EXPERT_ALIGN)
    num_n_tiles = triton.cdiv(num_outputs, config.block_n)

    if num_rows == 1 or mean_rows_per_expert <= _MAX_UNGROUPED_ROWS_PER_EXPERT:
        assignments, counts = None, None
        grid = (1, num_n_tiles, num_assignments)
    else:
        assignments, counts = _group_by_expert(topk_ids, num_experts)
        grid = (triton.cdiv(num_rows, config.block_m), num_n_tiles, num_experts)
    x = matmul_inputs(x, matrix, topk_ids)
    _moe_matmul_kernel[grid](
        x,
        matrix.weights,
        matrix.scales,
        topk_ids,
        assignments,
        counts,
        out,
        num_rows,
        num_assignments // len(x),
        num_outputs,
        matrix.num_inputs,
        out.stride(0),
        expert_stride,
        matrix.padded_n,
        matrix.num_k_blocks,
        LAYOUT=matrix.layout,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        USE_ASSEMBLY=gpu.use_assembly,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


@triton.jit
def _moe_sum_kernel(
    x_ptr: tl.tensor,  # [num_rows * TOP_K, hidden_size]
    topk_weights_ptr: tl.tensor,  # [num_rows, TOP_K]
    out_ptr: tl.tensor,  # [num_rows, hidden_size]
    hidden_size: tl.tensor,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Grid: (num_rows, blocks of columns)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    out_ptrs = out_ptr + row * hidden_size + columns
    mask = columns < hidden_size
    acc = tl.load(out_ptrs, mask=mask) if ACCUMULATE else tl.zeros([BLOCK_SIZE], tl.float32)
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        weight = tl.load(topk_weights_ptr + assignment)
        acc += weight * tl.load(x_ptr + assignment * hidden_size + columns, mask=mask)
    tl.store(out_ptrs, acc, mask=mask)


def moe_sum(x: Tensor, topk_weights: Tensor, out: Tensor, accumulate: bool = True) -> None:
    num_rows, hidden_size = out.shape
    _moe_sum_kernel[num_rows, triton.cdiv(hidden_size, _SUM_BLOCK_SIZE)](
        x,
        topk_weights,
        out,
        hidden_size,
        TOP_K=topk_weights.shape[1],
        ACCUMULATE=accumulate,
        BLOCK_SIZE=_SUM_BLOCK_SIZE,
    )
