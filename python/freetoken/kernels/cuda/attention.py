"""Paged flash attention with split-KV: one kernel, with a small tile for decode and a large one for prefill.

`attention_splits.py` describes the splits, and `attention_mainloop.py` has the loop over one split's keys.

A span is one sequence's rows in the batch. A CUDA graph is replayed for any spans, so each tile has a launch of its
own, and a program finds out on the device whether its span is of the length that its launch serves.

A block is the keys of one loop iteration, and a tile is the queries of one program.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.cuda.attention_mainloop import attend_to_split
from freetoken.kernels.cuda.attention_splits import KV_CHUNK, empty_state, merge_splits, merge_states, normalize
from freetoken.kernels.cuda.gpu import Gpu
from freetoken.kernels.cuda.kv_cache import KvLayer
from freetoken.kernels.cuda.pointwise import transform_queries
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch
from freetoken.kv_cache import PAGE_SIZE

# These set the order of the sums, and so the bits. The block of 64 keys was tuned for decode on an H100 with a
# prototype of this kernel. The number of splits was not tuned.
_MAX_KV_BLOCK_SIZE = 64
_MAX_KV_BLOCK_BYTES = 16384  # keeps the kernel within a consumer GPU's shared memory
_TARGET_NUM_PROGRAMS = 256  # for one long sequence: about two for each of an H100's 132 SMs
_MAX_SPLITS = 64

# These do not affect the bits. Only the decode tile's 16 queries were tuned by measurement, with that prototype.
MAX_ROWS_FOR_PARALLEL_SPLITS = 256  # a larger batch is assumed to fill the GPU by its rows alone
_MAX_PARTIAL_BYTES = 256 << 20  # and so is one whose splits' states could take more memory than this
_DECODE_BLOCK_M = 16
_MIN_PREFILL_ROWS = 9
_MAX_PIPELINED_HEAD_BYTES = 1024  # blocks of wider heads would not fit in shared memory more than once

_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# A kernel can read a global only if it is a constexpr.
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_KV_CHUNK = tl.constexpr(KV_CHUNK)


@triton.jit
def _find_span(
    seq_indices_ptr: tl.tensor, row: tl.tensor, num_rows: tl.tensor, radius: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The start and the end of the span that holds `row`, as far as it lies within `radius` rows on either side."""
    seq = tl.load(seq_indices_ptr + row)
    search_end = tl.minimum(row + radius + 1, num_rows)
    rows_before = tl.zeros([BLOCK_SIZE], tl.int32)
    rows_in_span = tl.zeros([BLOCK_SIZE], tl.int32)
    for block_start in range(tl.maximum(row - radius, 0), search_end, BLOCK_SIZE):
        rows = block_start + tl.arange(0, BLOCK_SIZE)
        in_span = tl.load(seq_indices_ptr + rows, mask=rows < search_end, other=-1) == seq
        rows_before += (in_span & (rows < row)).to(tl.int32)
        rows_in_span += in_span.to(tl.int32)
    start = row - tl.sum(rows_before)
    return start, start + tl.sum(rows_in_span)


@triton.jit(
    do_not_specialize=[
        "num_rows",
        "heads_per_row",
        "min_span_rows",
        "max_span_rows",
        "anchor_stride",
        "page_table_stride",
        "window",
    ]
)
def _attention_kernel(
    qkv_ptr: tl.tensor,  # [num_rows, heads_per_row, HEAD_DIM], with the queries first
    sinks_ptr: tl.tensor,  # [num_heads], or None
    positions_ptr: tl.tensor,  # [num_rows]
    window_ends_ptr: tl.tensor,  # [num_rows], or None for the positions
    seq_indices_ptr: tl.tensor,  # [num_rows]
    page_table_ptr: tl.tensor,  # [num_seqs, page_table_stride]
    k_cache_ptr: tl.tensor,  # [num_pages, NUM_KV_HEADS, PAGE_SIZE, HEAD_DIM]
    v_cache_ptr: tl.tensor,  # as k_cache_ptr
    k_scales_ptr: tl.tensor,  # [num_pages, NUM_KV_HEADS, PAGE_SIZE], or None unless the cache is int8
    v_scales_ptr: tl.tensor,  # as k_scales_ptr
    partial_stats_ptr: tl.tensor,  # [splits, num_rows, num_heads, 2]: row max and row sum; None to merge here
    out_ptr: tl.tensor,  # [splits, num_rows, num_heads, HEAD_DIM]: each split's acc; or the result, if merged here
    num_rows: tl.tensor,
    heads_per_row: tl.tensor,
    min_span_rows: tl.tensor,  # this launch serves the spans of this many rows,
    max_span_rows: tl.tensor,  # up to this many
    anchor_stride: tl.tensor,
    page_table_stride: tl.tensor,
    window: tl.tensor,  # None for full attention, which saves a tenth of the prefill loop's instructions
    scale: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DTYPE: tl.constexpr,  # of the dots' operands
    BLOCK_M: tl.constexpr,  # queries in a tile: ROWS_PER_TILE rows, times the heads that share a KV head
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    BLOCK_N: tl.constexpr,  # keys in one iteration
    SKIPS_FIRST_KEY: tl.constexpr,
) -> None:
    """Grid: (anchors * NUM_KV_HEADS, programs that share a tile's splits).

    Every `anchor_stride`-th row is an anchor. The i-th anchor within a span computes the span's i-th tile, and exits at
    once if there is none. The last rows come first, since in prefill they have the most keys.
    """
    ROWS_PER_TILE: tl.constexpr = BLOCK_M // QUERIES_PER_KV
    anchor = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_KV_HEADS * anchor_stride
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    heads = kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M) % QUERIES_PER_KV
    rows_in_tile = tl.arange(0, BLOCK_M) // QUERIES_PER_KV
    dims = tl.arange(0, BLOCK_D)[None, :]
    num_heads = QUERIES_PER_KV * NUM_KV_HEADS

    seq = tl.load(seq_indices_ptr + anchor)
    if seq < 0:  # a padding row, whose output is zero; in the decode launch every row is an anchor
        if partial_stats_ptr is None:
            padding_ptrs = out_ptr + (anchor * num_heads + heads)[:, None] * HEAD_DIM + dims
            tl.store(padding_ptrs, 0.0, mask=(rows_in_tile == 0)[:, None] & (dims < HEAD_DIM))
        return
    # No row of a span is further on than its last, so this bound rules out most programs of a short sequence early.
    if tl.load(positions_ptr + anchor) + max_span_rows <= tl.program_id(1) * _KV_CHUNK:
        return
    span_start, span_end = _find_span(seq_indices_ptr, anchor, num_rows, max_span_rows, 8 * BLOCK_M)
    span_rows = span_end - span_start
    first_row = span_start + (anchor - span_start) // anchor_stride * ROWS_PER_TILE
    if (span_rows < min_span_rows) | (span_rows > max_span_rows) | (first_row >= span_end):
        return

    end_row = tl.minimum(first_row + ROWS_PER_TILE, span_end)
    rows = first_row + rows_in_tile
    row_mask = rows < end_row
    q_positions = tl.load(positions_ptr + rows, mask=row_mask, other=-1)
    q_window_ends = q_positions
    first_window_end = tl.load(positions_ptr + first_row)
    if window_ends_ptr is not None:
        q_window_ends = tl.load(window_ends_ptr + rows, mask=row_mask, other=-1)
        first_window_end = tl.load(window_ends_ptr + first_row)
    first_key = 0 if window is None else tl.maximum(first_window_end + 1 - window, 0)
    last_key = tl.load(positions_ptr + end_row - 1)

    q_mask = row_mask[:, None] & (dims < HEAD_DIM)
    q_indices = rows * heads_per_row + heads
    q = tl.load(qkv_ptr + q_indices[:, None] * HEAD_DIM + dims, mask=q_mask, other=0.0)
    q = q.to(DTYPE)
    pages_ptr = page_table_ptr + seq * page_table_stride
    k_cache_ptr += kv_head * _PAGE_SIZE * HEAD_DIM
    v_cache_ptr += kv_head * _PAGE_SIZE * HEAD_DIM
    if k_scales_ptr is not None:
        k_scales_ptr += kv_head * _PAGE_SIZE
        v_scales_ptr += kv_head * _PAGE_SIZE

    # A short sequence does not reach the later splits, and the merge kernel does not read their states.
    end_split = tl.minimum(last_key // _KV_CHUNK + 1, NUM_SPLITS)
    row_max, row_sum, acc = empty_state(BLOCK_M, BLOCK_D)
    for split in range(tl.program_id(1), end_split, tl.num_programs(1)):
        split_max, split_sum, split_acc = attend_to_split(
            q,
            q_positions,
            q_window_ends,
            k_cache_ptr,
            v_cache_ptr,
            k_scales_ptr,
            v_scales_ptr,
            pages_ptr,
            split,
            first_key,
            last_key,
            window,
            scale,
            NUM_SPLITS,
            NUM_KV_HEADS,
            HEAD_DIM,
            BLOCK_N,
            SKIPS_FIRST_KEY,
        )
        if partial_stats_ptr is None:
            row_max, row_sum, acc = merge_states(row_max, row_sum, acc, split_max, split_sum, split_acc)
        else:
            state_indices = (split * num_rows + rows) * num_heads + heads
            tl.store(partial_stats_ptr + 2 * state_indices, split_max, mask=row_mask)
            tl.store(partial_stats_ptr + 2 * state_indices + 1, split_sum, mask=row_mask)
            tl.store(out_ptr + state_indices[:, None] * HEAD_DIM + dims, split_acc, mask=q_mask)
    if partial_stats_ptr is None:
        out_ptrs = out_ptr + (rows * num_heads + heads)[:, None] * HEAD_DIM + dims
        tl.store(out_ptrs, normalize(row_max, row_sum, acc, sinks_ptr, heads), mask=q_mask)


class _Launch(NamedTuple):
    """One launch of `_attention_kernel`: its tile, and the spans that it serves."""

    block_m: int
    num_warps: int
    num_stages: int  # Triton spends half of them on the page table, so 5 keep two blocks of keys in flight
    min_span_rows: int
    max_span_rows: int
    anchor_stride: int
    programs_per_sm: int  # splits are shared out only up to this, since even an idle program takes a moment


def _plan_launches(num_rows: int, queries_per_kv: int, block_d: int, dtype: torch.dtype) -> list[_Launch]:
    """The decode launch, and the prefill launch too if the batch has room for a long span.

    The warps, the stages and the prefill tile were chosen by their registers and shared memory, and were not timed.
    """
    min_block_m = triton.next_power_of_2(queries_per_kv)
    decode_block_m = max(_DECODE_BLOCK_M, min_block_m)
    # A span of several decode tiles reads its keys several times, but that beats a mostly empty prefill tile.
    min_prefill_rows = max(_MIN_PREFILL_ROWS, 2 * (decode_block_m // queries_per_kv) + 1)
    decode = _Launch(
        decode_block_m,
        num_warps=4,
        num_stages=5 if block_d * dtype.itemsize <= _MAX_PIPELINED_HEAD_BYTES else 1,
        min_span_rows=1,
        max_span_rows=min_prefill_rows - 1,
        anchor_stride=1,
        programs_per_sm=16,
    )
    if num_rows < min_prefill_rows:
        return [decode]

    # float32 and very wide heads take a smaller tile, since they need more registers for each query.
    block_m, num_warps = (128, 8) if dtype.itemsize == 2 and block_d <= 128 else (32, 4)
    block_m = max(block_m if block_d <= 256 else _DECODE_BLOCK_M, min_block_m)
    prefill = _Launch(
        block_m,
        num_warps,
        num_stages=3 if block_d * dtype.itemsize <= _MAX_PIPELINED_HEAD_BYTES else 1,
        min_span_rows=min_prefill_rows,
        max_span_rows=num_rows,
        # With this stride, every span that the launch serves holds at least as many anchors as it has tiles.
        anchor_stride=max(1, min(min_prefill_rows, block_m // queries_per_kv // 2)),
        programs_per_sm=2,
    )
    return [decode, prefill]


def num_kv_splits(num_kv_heads: int) -> int:
    """Enough for one long sequence to fill the GPU. The batch must play no part in this."""
    return min(math.ceil(_TARGET_NUM_PROGRAMS / num_kv_heads), _MAX_SPLITS)


def attention(
    qkv: Tensor,
    batch: ForwardBatch,
    cache: KvLayer,
    scale: float,
    out: Tensor,
    window: int,
    sinks: Tensor | None,
    skips_first_key: bool,
    window_ends: Tensor | None,
    gpu: Gpu,
) -> None:
    num_rows = len(qkv)
    _, num_kv_heads, _, head_dim = cache.keys.shape
    num_heads = out.shape[1] // head_dim
    dtype = cache.keys.dtype
    if dtype == torch.int8:
        dtype = out.dtype
        qkv = transform_queries(qkv, num_heads, head_dim)
    queries_per_kv = num_heads // num_kv_heads
    max_pages = batch.page_table.shape[1]
    block_d = max(16, triton.next_power_of_2(head_dim))  # 16 is the least depth of a tl.dot
    block_n = min(_MAX_KV_BLOCK_SIZE, max(16, _MAX_KV_BLOCK_BYTES // (block_d * dtype.itemsize)))

    num_splits = num_kv_splits(num_kv_heads)
    num_reachable_splits = min(num_splits, triton.cdiv(max_pages * PAGE_SIZE, KV_CHUNK))
    partial_shape = (num_reachable_splits, num_rows, num_heads)
    partial_bytes = math.prod(partial_shape) * head_dim * torch.float32.itemsize
    parallel_splits = num_rows <= MAX_ROWS_FOR_PARALLEL_SPLITS and partial_bytes <= _MAX_PARTIAL_BYTES
    if parallel_splits:
        partial_stats = torch.empty(*partial_shape, 2, dtype=torch.float32, device=out.device)
        partial_acc = torch.empty(*partial_shape, head_dim, dtype=torch.float32, device=out.device)
    else:
        partial_stats = None
        partial_acc = out

    # Both kernels merge states. With FMA fusion on, the compiler could round that differently in each of them.
    for launch in _plan_launches(num_rows, queries_per_kv, block_d, dtype):
        num_programs = triton.cdiv(num_rows, launch.anchor_stride) * num_kv_heads
        wanted_programs_per_tile = triton.cdiv(launch.programs_per_sm * gpu.num_sms, num_programs)
        programs_per_tile = min(wanted_programs_per_tile, num_reachable_splits) if parallel_splits else 1
        _attention_kernel[num_programs, programs_per_tile](
            qkv,
            sinks,
            batch.positions,
            window_ends,
            batch.sequences,
            batch.page_table,
            *cache,
            partial_stats,
            partial_acc,
            num_rows,
            qkv.shape[1] // head_dim,
            launch.min_span_rows,
            launch.max_span_rows,
            launch.anchor_stride,
            max_pages,
            None if window == NO_WINDOW else window,
            scale * math.log2(math.e),
            NUM_SPLITS=num_splits,
            QUERIES_PER_KV=queries_per_kv,
            NUM_KV_HEADS=num_kv_heads,
            HEAD_DIM=head_dim,
            DTYPE=_TRITON_DTYPES[dtype],
            BLOCK_M=launch.block_m,
            BLOCK_D=block_d,
            BLOCK_N=block_n,
            SKIPS_FIRST_KEY=skips_first_key,
            num_warps=launch.num_warps,
            num_stages=launch.num_stages,
            enable_fp_fusion=False,
        )
    if partial_stats is not None:
        merge_splits(batch.positions, sinks, partial_stats, partial_acc, out, block_d)
