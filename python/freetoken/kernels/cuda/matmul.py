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

from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.mainloop import quantized_mainloop, unquantized_mainloop
from freetoken.kernels.cuda.matrix import Matrix
from freetoken.kernels.cuda.tiles import select_tile_config

# These set the number of splits, and so the bits. At 4 bits they reproduce the best splits that were measured on an
# H100 with a prototype of this kernel: 8, 8, 1 and 4 for the four matrices of an 8B Llama. At 8 bits they are untuned.
_OUTPUTS_PER_PROGRAM = 64  # in a batch of one row
_TARGET_NUM_PROGRAMS = 256  # about two for each of an H100's 132 SMs
_MIN_K_BLOCKS_PER_SPLIT = 4
_MAX_SPLITS = 8
_SHORT_INT4_SPLIT_K_BLOCKS = 16  # programs shorter than this are bound by latency, so the target doubles for them

# Not tuned by measurement. By `Matrix.bits`: above this many rows, partial sums would cost more than they gain.
MAX_ROWS_FOR_PARALLEL_SPLITS = {8: 256, 4: 64}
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
        out_ptrs = out_ptr + offs_m[:, None] * N + columns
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
    padded_n: tl.tensor,
    num_k_blocks: tl.tensor,
    k_blocks_per_split: tl.tensor,
    k_blocks_per_program: tl.tensor,  # one split's, or all of them
    accumulate: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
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
            BITS,
            BLOCK_K,
            USE_ASSEMBLY,
        )
    out_ptrs = out_ptr + (partial * M + offs_m[None, :]).to(tl.int64) * N + offs_n[:, None]
    _store_tile(out_ptrs, acc, (offs_m[None, :] < M) & (offs_n[:, None] < N), accumulate)


@triton.jit
def _reduce_splits_kernel(
    partials_ptr: tl.tensor,  # [NUM_SPLITS, num_elements]
    out_ptr: tl.tensor,  # [num_elements]
    num_elements: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Add the splits and then `out`, in the order that `_quantized_matmul_kernel` uses when it runs them all."""
    offsets = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    acc = tl.zeros([BLOCK_SIZE], tl.float32)
    for split in tl.static_range(NUM_SPLITS):
        split_ptrs = partials_ptr + split * num_elements + offsets
        acc += tl.load(split_ptrs, mask=offsets < num_elements)
    if ACCUMULATE:
        acc += tl.load(out_ptr + offsets, mask=offsets < num_elements)
    tl.store(out_ptr + offsets, acc, mask=offsets < num_elements)


def k_blocks_per_split(matrix: Matrix) -> int:
    """Split K until a batch of one row has enough programs. The batch size must play no part in this."""
    wanted_splits = math.ceil(_TARGET_NUM_PROGRAMS / (matrix.padded_n // _OUTPUTS_PER_PROGRAM))
    if matrix.bits == 4 and wanted_splits > 1 and matrix.num_k_blocks < wanted_splits * _SHORT_INT4_SPLIT_K_BLOCKS:
        wanted_splits = 2 * triton.next_power_of_2(wanted_splits)
    allowed_splits = min(_MAX_SPLITS, matrix.num_k_blocks // _MIN_K_BLOCKS_PER_SPLIT)
    num_splits = max(1, min(wanted_splits, allowed_splits))
    return math.ceil(matrix.num_k_blocks / num_splits)


def matmul(x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool, gpu: Gpu) -> None:
    if len(x) == 0:
        return
    launch = _quantized_matmul if matrix.bits else _unquantized_matmul
    launch(x.to(matrix.dtype), matrix, out, accumulate, gpu)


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

    parallel_splits = num_splits > 1 and num_rows <= MAX_ROWS_FOR_PARALLEL_SPLITS[matrix.bits]
    if parallel_splits:
        num_partials = num_splits
        k_blocks_per_program = split_size
        partials = torch.empty(num_splits, *out.shape, dtype=torch.float32, device=out.device)
    else:
        num_partials = 1
        k_blocks_per_program = matrix.num_k_blocks
        partials = out

    config = select_tile_config(num_rows, num_partials, matrix, gpu)
    _quantized_matmul_kernel[triton.cdiv(num_rows, config.block_m), matrix.padded_n // config.block_n, num_partials](
        x,
        matrix.weights,
        matrix.scales,
        partials,
        num_rows,
        matrix.num_outputs,
        matrix.num_inputs,
        matrix.padded_n,
        matrix.num_k_blocks,
        split_size,
        k_blocks_per_program,
        int(accumulate and not parallel_splits),
        BITS=matrix.bits,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        USE_ASSEMBLY=gpu.use_assembly,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
    )
    if parallel_splits:
        _reduce_splits_kernel[(triton.cdiv(out.numel(), _REDUCE_BLOCK_SIZE),)](
            partials, out, out.numel(), NUM_SPLITS=num_splits, ACCUMULATE=accumulate, BLOCK_SIZE=_REDUCE_BLOCK_SIZE
        )
