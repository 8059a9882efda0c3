"""A batch-invariant matmul: `out[M, N] = x[M, K] @ weights[N, K].T`, for any number of rows M.

Unquantized weights are summed over all of K in one program. Even 64 such programs nearly saturate an H100's memory.

A program has fewer bytes of quantized weights in flight, so a quantized matrix with few outputs is split along K. The
number of splits depends only on its shape. A small batch runs each split in its own program, to fill the GPU. A large
batch loops over the splits in one program. Either way each split is summed from zero and the splits are added in order,
so both give a row the same bits.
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
from freetoken.kernels.cuda.tiles import select_tile_config

# These set the number of splits, and so the bits. At 4 bits they reproduce the best splits that were measured on an
# H100 with a prototype of this kernel: 8, 8, 1 and 4 for the four matrices of an 8B Llama. At others they are untuned.
_OUTPUTS_PER_PROGRAM = 64  # in a batch of one row
_TARGET_NUM_PROGRAMS = 256  # about two for each of an H100's 132 SMs
_MIN_K_BLOCKS_PER_SPLIT = 4
_MAX_SPLITS = 8
_SHORT_SPLIT_K_BLOCKS = 16  # below 8 bits, shorter programs are bound by latency, so the target doubles for them

# Not tuned by measurement. Above this many rows, partial sums would cost more than they gain.
MAX_ROWS_FOR_PARALLEL_SPLITS = 64
_REDUCE_BLOCK_SIZE = 512


@triton.jit
def _store_tile(out_ptrs: tl.tensor, acc: tl.tensor, mask: tl.tensor, accumulate: tl.tensor) -> None:
    if accumulate:
        acc += tl.load(out_ptrs, mask=mask)
    tl.store(out_ptrs, acc, mask=mask)


@triton.jit(do_not_specialize=["M", "accumulate"])
def _matmul_kernel(
    x_ptr: tl.tensor,  # [M, K]
    weights_ptr: tl.tensor,  # [N, K]
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    out_stride: tl.tensor,
    accumulate: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Grid: (M tiles, N tiles). M varies fastest, so neighbouring programs read the same weights."""
    offs_m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = unquantized_mainloop(x_ptr + offs_m * K, offs_m < M, weights_ptr, offs_n, N, K, BLOCK_K)

    # Half of the columns at a time, since the largest tile and its part of `out` would spill registers together.
    halves = acc.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
    for half in tl.static_range(2):
        columns = tl.program_id(1) * BLOCK_N + half * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        out_ptrs = out_ptr + offs_m[:, None] * out_stride + columns
        _store_tile(out_ptrs, halves[half], (offs_m[:, None] < M) & (columns < N), accumulate)


@triton.jit(do_not_specialize=["M", "num_k_blocks", "k_blocks_per_split", "k_blocks_per_program", "accumulate"])
def _quantized_matmul_kernel(
    x_ptr: tl.tensor,  # [M, K]
    weights_ptr: tl.tensor,  # Matrix.weights
    scales_ptr: tl.tensor,  # Matrix.scales
    out_ptr: tl.tensor,  # [num_partials, M, N]
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    out_stride: tl.tensor,
    padded_n: tl.tensor,
    num_k_blocks: tl.tensor,
    k_blocks_per_split: tl.tensor,
    k_blocks_per_program: tl.tensor,  # one split's, or all of them
    accumulate: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_ASSEMBLY: tl.constexpr,
) -> None:
    """Grid: (M tiles, N tiles, num_partials)."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    partial = tl.program_id(2)
    start_k_block = partial * k_blocks_per_program
    end_k_block = tl.minimum(start_k_block + k_blocks_per_program, num_k_blocks)

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for split_start in range(start_k_block, end_k_block, k_blocks_per_split):
        split_end = tl.minimum(split_start + k_blocks_per_split, num_k_blocks)
        acc += quantized_mainloop(
            x_ptr + offs_m * K,
            offs_m < M,
            weights_ptr,
            scales_ptr,
            offs_n,
            padded_n,
            K,
            split_start,
            split_end,
            LAYOUT,
            USE_ASSEMBLY,
        )
    out_ptrs = out_ptr + (partial * M + offs_m[None, :]).to(tl.int64) * out_stride + offs_n[:, None]
    _store_tile(out_ptrs, acc, (offs_m[None, :] < M) & (offs_n[:, None] < N), accumulate)


@triton.jit(do_not_specialize=["M"])
def _reduce_splits_kernel(
    partials_ptr: tl.tensor,  # [NUM_SPLITS, M, N]
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    N: tl.tensor,
    out_stride: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Add the splits and then `out`, in the order that `_quantized_matmul_kernel` uses when it runs them all.

    Grid: (M, blocks of columns).
    """
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    acc = tl.zeros([BLOCK_SIZE], tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        acc += tl.load(partials_ptr + (split * M + row) * N + columns, mask=columns < N)
    _store_tile(out_ptr + row * out_stride + columns, acc, columns < N, ACCUMULATE)


def k_blocks_per_split(matrix: Matrix) -> int:
    """Split K until a batch of one row has enough programs. The batch size must play no part in this."""
    assert matrix.layout is not None
    wanted_splits = math.ceil(_TARGET_NUM_PROGRAMS / math.ceil(matrix.num_outputs / _OUTPUTS_PER_PROGRAM))
    if matrix.layout.bits < 8 and wanted_splits > 1 and matrix.num_k_blocks < wanted_splits * _SHORT_SPLIT_K_BLOCKS:
        wanted_splits = 2 * triton.next_power_of_2(wanted_splits)
    allowed_splits = min(_MAX_SPLITS, matrix.num_k_blocks // _MIN_K_BLOCKS_PER_SPLIT)
    num_splits = max(1, min(wanted_splits, allowed_splits))
    return math.ceil(matrix.num_k_blocks / num_splits)


def matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool, gpu: Gpu) -> None:
    if len(x) == 0:
        return
    launch = _quantized_matmul if matrix.layout else _unquantized_matmul
    launch(matmul_inputs(x, matrix), matrix, out, accumulate, gpu)


def _unquantized_matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool, gpu: Gpu) -> None:
    num_rows = len(x)
    config = select_tile_config(num_rows, 1, matrix, gpu)
    _matmul_kernel[triton.cdiv(num_rows, config.block_m), triton.cdiv(matrix.num_outputs, config.block_n)](
        x,
        matrix.weights,
        out,
        num_rows,
        matrix.num_outputs,
        matrix.num_inputs,
        out.stride(0),
        int(accumulate),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )


def _quantized_matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool, gpu: Gpu) -> None:
    num_rows = len(x)
    split_size = k_blocks_per_split(matrix)
    num_splits = triton.cdiv(matrix.num_k_blocks, split_size)

    parallel_splits = num_splits > 1 and num_rows <= MAX_ROWS_FOR_PARALLEL_SPLITS
    if parallel_splits:
        num_partials = num_splits
        k_blocks_per_program = split_size
        partials = torch.empty(num_splits, *out.shape, dtype=torch.float32, device=out.device)
    else:
        num_partials = 1
        k_blocks_per_program = matrix.num_k_blocks
        partials = out

    config = select_tile_config(num_rows, num_partials, matrix, gpu)
    grid = (triton.cdiv(num_rows, config.block_m), triton.cdiv(matrix.num_outputs, config.block_n), num_partials)
    _quantized_matmul_kernel[grid](
        x,
        matrix.weights,
        matrix.scales,
        partials,
        num_rows,
        matrix.num_outputs,
        matrix.num_inputs,
        partials.stride(-2),
        matrix.padded_n,
        matrix.num_k_blocks,
        split_size,
        k_blocks_per_program,
        int(accumulate and not parallel_splits),
        LAYOUT=matrix.layout,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        USE_ASSEMBLY=gpu.use_assembly,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if parallel_splits:
        _reduce_splits_kernel[num_rows, triton.cdiv(matrix.num_outputs, _REDUCE_BLOCK_SIZE)](
            partials,
            out,
            num_rows,
            matrix.num_outputs,
            out.stride(0),
            NUM_SPLITS=num_splits,
            ACCUMULATE=accumulate,
            BLOCK_SIZE=_REDUCE_BLOCK_SIZE,
        )
