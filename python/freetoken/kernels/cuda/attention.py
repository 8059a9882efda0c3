"""Paged flash attention with split-KV: one kernel for prefill, decode and verification.

A sequence's keys are cut into chunks of `KV_CHUNK` positions, and chunk i belongs to split `i % NUM_SPLITS`:

    positions   0..127   128..255   ...   1920..2047   2048..2175   ...
    split       0        1          ...   15           0            ...

Each split is an online softmax of its own, and the splits are merged in order. A small batch runs each split in its
own program, to fill the GPU. A large batch loops over the splits in one program. A key's split depends only on its
absolute position, and merging with an empty state is exact, so both ways give a row the same bits.

A partial is the state that one program leaves for the merge kernel: one split's, or all of them merged. A block is the
keys of one loop iteration, and a tile is the queries of one program.

An online softmax's state is `(row_max, row_sum, acc)`: the highest score so far, the sum of `exp2(score - row_max)`,
and the sum of the values weighted by those terms. Scores are scaled by log2(e), so that exp2 can be used.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch
from freetoken.kv_cache import PAGE_SIZE

# None of these sizes was tuned by measurement. NUM_SPLITS and KV_CHUNK set the order of the sums, and so the bits.
NUM_SPLITS = 16
KV_CHUNK = 128
MAX_ROWS_FOR_PARALLEL_SPLITS = 64  # a larger batch is assumed to fill the GPU by its rows alone
_MAX_KV_BLOCK_BYTES = 16384  # of keys in one iteration; keeps the kernel within a consumer GPU's shared memory
_MERGE_BLOCK_HEADS = 4

# A kernel can read a global only if it is a constexpr.
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_NUM_SPLITS = tl.constexpr(NUM_SPLITS)
_KV_CHUNK = tl.constexpr(KV_CHUNK)
_EMPTY_ROW_MAX = tl.constexpr(-1e30)  # finite, because rescaling an empty state would compute -inf - -inf = NaN


@triton.jit
def _empty_state(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tuple[tl.tensor, ...]:
    row_max = tl.full([BLOCK_M], _EMPTY_ROW_MAX, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    return row_max, row_sum, acc


@triton.jit
def _merge_states(
    row_max: tl.tensor,  # [BLOCK_M]
    row_sum: tl.tensor,  # [BLOCK_M]
    acc: tl.tensor,  # [BLOCK_M, BLOCK_D]
    other_max: tl.tensor,
    other_sum: tl.tensor,
    other_acc: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Combine the online softmax states of two disjoint sets of keys."""
    new_max = tl.maximum(row_max, other_max)
    rescale = tl.exp2(row_max - new_max)
    other_rescale = tl.exp2(other_max - new_max)
    new_sum = row_sum * rescale + other_sum * other_rescale
    new_acc = acc * rescale[:, None] + other_acc * other_rescale[:, None]
    return new_max, new_sum, new_acc


@triton.jit
def _num_split_keys_before(position: tl.tensor, split: tl.tensor) -> tl.tensor:
    """How many of the keys at positions below `position` belong to `split`."""
    num_full_chunks = position // (_NUM_SPLITS * _KV_CHUNK)
    offset_in_next_chunk = position % (_NUM_SPLITS * _KV_CHUNK) - split * _KV_CHUNK
    return num_full_chunks * _KV_CHUNK + tl.minimum(tl.maximum(offset_in_next_chunk, 0), _KV_CHUNK)


@triton.jit
def _attend_to_split(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    q_positions: tl.tensor,  # [BLOCK_M]
    k_cache_ptr: tl.tensor,  # at this KV head in page 0
    v_cache_ptr: tl.tensor,
    pages_ptr: tl.tensor,  # this sequence's row of the page table
    split: tl.tensor,
    first_key: tl.tensor,
    last_key: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The online softmax state over one split's keys, from position `first_key` to `last_key` inclusive.

    That range covers every row of the tile. Masked keys add exactly zero, since `rope_and_cache` keeps every value
    finite, so a tile may read past a row's position without changing its result.

    Blocks start at multiples of BLOCK_N, so a key has the same place in any batch.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    row_max, row_sum, acc = _empty_state(q.shape[0], q.shape[1])

    # The loop counts this split's keys only. Adding the other splits' chunks turns that count into a position.
    start = _num_split_keys_before(first_key, split) // BLOCK_N * BLOCK_N
    end = _num_split_keys_before(last_key + 1, split)
    for block_start in range(start, end, BLOCK_N):
        num_skipped_chunks = block_start // _KV_CHUNK * (_NUM_SPLITS - 1) + split
        k_positions = block_start + num_skipped_chunks * _KV_CHUNK + tl.arange(0, BLOCK_N)
        page_ptrs = pages_ptr + k_positions // _PAGE_SIZE
        k_mask = k_positions <= last_key
        pages = tl.load(page_ptrs, mask=k_mask, other=0).to(tl.int64)
        slots = pages * NUM_KV_HEADS * _PAGE_SIZE + k_positions % _PAGE_SIZE
        kv_offsets = slots[:, None] * HEAD_DIM + dims
        kv_mask = k_mask[:, None] & (dims < HEAD_DIM)

        k = tl.load(k_cache_ptr + kv_offsets, mask=kv_mask, other=0.0)  # [BLOCK_N, BLOCK_D]
        scores = tl.dot(q, k.trans(), input_precision="ieee")  # [BLOCK_M, BLOCK_N]
        distance = q_positions[:, None] - k_positions[None, :]
        visible = (distance >= 0) & (distance < window)
        scores = tl.where(visible, scores * scale, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        v = tl.load(v_cache_ptr + kv_offsets, mask=kv_mask, other=0.0)  # [BLOCK_N, BLOCK_D]
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["num_rows", "num_partials", "page_table_stride", "window"])
def _attention_kernel(
    qkv_ptr: tl.tensor,  # [num_rows, num_heads + 2 * NUM_KV_HEADS, HEAD_DIM]
    positions_ptr: tl.tensor,  # [num_rows]
    seq_indices_ptr: tl.tensor,  # [num_rows]
    page_table_ptr: tl.tensor,  # [num_seqs, page_table_stride]
    k_cache_ptr: tl.tensor,  # [num_pages, NUM_KV_HEADS, PAGE_SIZE, HEAD_DIM]
    v_cache_ptr: tl.tensor,  # as k_cache_ptr
    partial_stats_ptr: tl.tensor,  # [num_partials, num_rows, num_heads, 2]: row max and row sum
    partial_acc_ptr: tl.tensor,  # [num_partials, num_rows, num_heads, HEAD_DIM]
    num_rows: tl.tensor,
    num_partials: tl.tensor,  # programs that share the splits: NUM_SPLITS or 1
    page_table_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,  # queries in a tile: ROWS_PER_TILE rows, times the heads that share a KV head
    BLOCK_D: tl.constexpr,  # HEAD_DIM, padded
    BLOCK_N: tl.constexpr,  # keys in one iteration
) -> None:
    """Grid: (num_rows, NUM_KV_HEADS, num_partials).

    A tile holds consecutive rows of one sequence. It starts at each multiple of ROWS_PER_TILE and at each sequence's
    first row. A CUDA graph needs a grid that is independent of the sequences' lengths, so every row is given programs,
    and those whose row does not start a tile exit at once.
    """
    ROWS_PER_TILE: tl.constexpr = BLOCK_M // QUERIES_PER_KV
    first_row = tl.program_id(0)
    kv_head = tl.program_id(1)
    partial = tl.program_id(2)
    seq = tl.load(seq_indices_ptr + first_row)
    previous_seq_ptr = seq_indices_ptr + first_row - 1
    previous_seq = tl.load(previous_seq_ptr, mask=first_row % ROWS_PER_TILE != 0, other=-1)
    if seq < 0 or seq == previous_seq:  # a padding row, or a row inside a tile
        return

    rows = first_row + tl.arange(0, BLOCK_M) // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M) % QUERIES_PER_KV
    row_seq_ptrs = seq_indices_ptr + rows
    before_next_tile = (rows < num_rows) & (rows // ROWS_PER_TILE == first_row // ROWS_PER_TILE)
    row_mask = tl.load(row_seq_ptrs, mask=before_next_tile, other=-1) == seq
    q_positions = tl.load(positions_ptr + rows, mask=row_mask, other=-1)
    first_key = tl.maximum(tl.load(positions_ptr + first_row) + 1 - window, 0)
    last_key = tl.max(q_positions)

    # A short sequence does not reach the later splits. The merge kernel does not read their partial states.
    start_split = partial * _NUM_SPLITS // num_partials
    end_split = tl.minimum((partial + 1) * _NUM_SPLITS // num_partials, last_key // _KV_CHUNK + 1)
    if start_split >= end_split:
        return

    dims = tl.arange(0, BLOCK_D)[None, :]
    q_mask = row_mask[:, None] & (dims < HEAD_DIM)
    heads_per_row = (QUERIES_PER_KV + 2) * NUM_KV_HEADS  # each KV head has its queries, one key and one value
    q_indices = rows * heads_per_row + heads
    q = tl.load(qkv_ptr + q_indices[:, None] * HEAD_DIM + dims, mask=q_mask, other=0.0)
    q = q.to(k_cache_ptr.dtype.element_ty)
    pages_ptr = page_table_ptr + seq * page_table_stride
    k_cache_ptr += kv_head * _PAGE_SIZE * HEAD_DIM
    v_cache_ptr += kv_head * _PAGE_SIZE * HEAD_DIM

    row_max, row_sum, acc = _empty_state(BLOCK_M, BLOCK_D)
    for split in range(start_split, end_split):
        split_max, split_sum, split_acc = _attend_to_split(
            q,
            q_positions,
            k_cache_ptr,
            v_cache_ptr,
            pages_ptr,
            split,
            first_key,
            last_key,
            window,
            scale,
            NUM_KV_HEADS,
            HEAD_DIM,
            BLOCK_N,
        )
        row_max, row_sum, acc = _merge_states(row_max, row_sum, acc, split_max, split_sum, split_acc)

    state_indices = (partial * num_rows + rows) * QUERIES_PER_KV * NUM_KV_HEADS + heads
    tl.store(partial_stats_ptr + 2 * state_indices, row_max, mask=row_mask)
    tl.store(partial_stats_ptr + 2 * state_indices + 1, row_sum, mask=row_mask)
    tl.store(partial_acc_ptr + state_indices[:, None] * HEAD_DIM + dims, acc, mask=q_mask)


@triton.jit(do_not_specialize=["num_rows", "num_partials"])
def _merge_partials_kernel(
    positions_ptr: tl.tensor,  # [num_rows]
    partial_stats_ptr: tl.tensor,  # [num_partials, num_rows, num_heads, 2]
    partial_acc_ptr: tl.tensor,  # [num_partials, num_rows, num_heads, HEAD_DIM]
    out_ptr: tl.tensor,  # [num_rows, num_heads, HEAD_DIM]
    num_rows: tl.tensor,
    num_partials: tl.tensor,
    num_heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    """Merge a row's partial states in order, and normalize. Grid: (num_rows, blocks of heads)."""
    row = tl.program_id(0)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_D)[None, :]
    num_chunks = (tl.load(positions_ptr + row) + _KV_CHUNK) // _KV_CHUNK  # 0 for a padding row, at position -1
    num_written = tl.minimum(num_chunks, num_partials)
    head_mask = heads < num_heads

    row_max, row_sum, acc = _empty_state(BLOCK_HEADS, BLOCK_D)
    for partial in tl.range(num_written, loop_unroll_factor=4):
        state_indices = (partial * num_rows + row) * num_heads + heads
        partial_max = tl.load(partial_stats_ptr + 2 * state_indices, mask=head_mask, other=_EMPTY_ROW_MAX)
        partial_sum = tl.load(partial_stats_ptr + 2 * state_indices + 1, mask=head_mask, other=0.0)
        acc_ptrs = partial_acc_ptr + state_indices[:, None] * HEAD_DIM + dims
        partial_acc = tl.load(acc_ptrs, mask=head_mask[:, None] & (dims < HEAD_DIM), other=0.0)
        row_max, row_sum, acc = _merge_states(row_max, row_sum, acc, partial_max, partial_sum, partial_acc)

    acc /= tl.where(row_sum == 0, 1.0, row_sum)[:, None]  # a padding row has no keys, and its output is zero
    out_ptrs = out_ptr + (row * num_heads + heads)[:, None] * HEAD_DIM + dims
    tl.store(out_ptrs, acc, mask=head_mask[:, None] & (dims < HEAD_DIM))


def _block_sizes(head_dim: int, queries_per_kv: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """BLOCK_M, BLOCK_N and BLOCK_D. They depend on the model and never on the batch. 16 is tl.dot's smallest size."""
    block_d = max(16, triton.next_power_of_2(head_dim))
    key_bytes = block_d * dtype.itemsize
    block_n = min(64, max(16, _MAX_KV_BLOCK_BYTES // key_bytes))
    # float32 and very wide heads take the smallest query tile, since they need more registers for each query.
    block_m = 64 if dtype.itemsize == 2 and key_bytes <= 512 else 16
    block_m = max(block_m, triton.next_power_of_2(queries_per_kv))
    return block_m, block_n, block_d


def attention(
    qkv: Tensor, batch: ForwardBatch, k_cache: Tensor, v_cache: Tensor, scale: float, out: Tensor, window: int
) -> None:
    num_rows = len(qkv)
    _, num_kv_heads, _, head_dim = k_cache.shape
    num_heads = out.shape[1] // head_dim
    queries_per_kv = num_heads // num_kv_heads
    block_m, block_n, block_d = _block_sizes(head_dim, queries_per_kv, k_cache.dtype)

    num_partials = NUM_SPLITS if num_rows <= MAX_ROWS_FOR_PARALLEL_SPLITS else 1
    partial_stats = torch.empty(num_partials, num_rows, num_heads, 2, dtype=torch.float32, device=out.device)
    partial_acc = torch.empty(num_partials, num_rows, num_heads, head_dim, dtype=torch.float32, device=out.device)

    # Both kernels merge states. With FMA fusion on, the compiler could round that differently in each of them.
    _attention_kernel[num_rows, num_kv_heads, num_partials](
        qkv,
        batch.positions,
        batch.sequences,
        batch.page_table,
        k_cache,
        v_cache,
        partial_stats,
        partial_acc,
        num_rows,
        num_partials,
        batch.page_table.shape[1],
        window,
        scale * math.log2(math.e),
        QUERIES_PER_KV=queries_per_kv,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        num_stages=2,
        enable_fp_fusion=False,
    )
    _merge_partials_kernel[num_rows, triton.cdiv(num_heads, _MERGE_BLOCK_HEADS)](
        batch.positions,
        partial_stats,
        partial_acc,
        out,
        num_rows,
        num_partials,
        num_heads,
        HEAD_DIM=head_dim,
        BLOCK_D=block_d,
        BLOCK_HEADS=_MERGE_BLOCK_HEADS,
        enable_fp_fusion=False,
    )
