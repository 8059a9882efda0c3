"""Attention's loop over the keys of one split, for one tile of queries.

An int8 cache's codes are converted to the dtype of the output, which is exact. The keys' scales then multiply the
scores, and the values' scales the probabilities.
"""

import triton
import triton.language as tl

from freetoken.kernels.cuda.attention_splits import KV_CHUNK, empty_state
from freetoken.kv_cache import PAGE_SIZE

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_KV_CHUNK = tl.constexpr(KV_CHUNK)
# A value's scale is raised by this factor until the dot is done, or small probabilities would underflow in float16.
_VALUE_SCALE_BOOST = tl.constexpr(128.0)


@triton.jit
def _num_split_keys_before(position: tl.tensor, split: tl.tensor, NUM_SPLITS: tl.constexpr) -> tl.tensor:
    """How many of the keys at positions below `position` belong to `split`."""
    num_full_chunks = position // (NUM_SPLITS * _KV_CHUNK)
    offset_in_next_chunk = position % (NUM_SPLITS * _KV_CHUNK) - split * _KV_CHUNK
    return num_full_chunks * _KV_CHUNK + tl.minimum(tl.maximum(offset_in_next_chunk, 0), _KV_CHUNK)


@triton.jit
def _load_block(
    cache_ptr: tl.tensor, slots: tl.tensor, slot_mask: tl.tensor, q: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Keys or values, `[BLOCK_N, BLOCK_D]`, in the dtype of `q`."""
    BLOCK_D: tl.constexpr = q.shape[1]
    if cache_ptr.dtype.element_ty == tl.int8:
        # Codes are loaded in pairs. Given 8-bit loads, Triton permutes the inputs of `mma.sync` and not of `wgmma`, so
        # on Hopper the two tiles would sum in different orders.
        pairs = tl.arange(0, BLOCK_D // 2)[None, :]
        pair_ptrs = cache_ptr.to(tl.pointer_type(tl.int16)) + slots[:, None] * (HEAD_DIM // 2) + pairs
        words = tl.load(pair_ptrs, mask=slot_mask[:, None] & (pairs < HEAD_DIM // 2), other=0)
        shifts = (8 - 8 * tl.arange(0, 2)).to(tl.int16)
        codes = (words[:, :, None] << shifts[None, None, :]) >> 8
        block = codes.to(q.dtype).reshape(slots.shape[0], BLOCK_D)
    else:
        dims = tl.arange(0, BLOCK_D)[None, :]
        mask = slot_mask[:, None] & (dims < HEAD_DIM)
        block = tl.load(cache_ptr + (slots[:, None] * HEAD_DIM + dims), mask=mask, other=0.0)
    return block


@triton.jit
def attend_to_split(
    q: tl.tensor,  # [BLOCK_M, BLOCK_D]
    q_positions: tl.tensor,  # [BLOCK_M]
    q_window_ends: tl.tensor,  # [BLOCK_M]
    k_cache_ptr: tl.tensor,  # at this KV head in page 0
    v_cache_ptr: tl.tensor,
    k_scales_ptr: tl.tensor,  # likewise, or None
    v_scales_ptr: tl.tensor,
    pages_ptr: tl.tensor,  # this sequence's row of the page table
    split: tl.tensor,
    first_key: tl.tensor,
    last_key: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    NUM_SPLITS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SKIPS_FIRST_KEY: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The online softmax state over one split's keys, from position `first_key` to `last_key` inclusive.

    That range covers every row of the tile. Masked keys add exactly zero, since `rope_and_cache` keeps every value
    finite, so a tile may read past a row's position without changing its result.

    Blocks start at multiples of BLOCK_N, so a key has the same place in any batch.
    """
    row_max, _, acc = empty_state(q.shape[0], q.shape[1])
    # The order of `tl.sum` depends on the tile and the warps, so the row sum is a dot with ones, in 16 equal columns.
    ones = tl.full([BLOCK_N, 16], 1.0, q.dtype)
    row_sums = tl.zeros([q.shape[0], 16], tl.float32)

    # The loop counts this split's keys only. Adding the other splits' chunks turns that count into a position.
    start = _num_split_keys_before(first_key, split, NUM_SPLITS) // BLOCK_N * BLOCK_N
    end = _num_split_keys_before(last_key + 1, split, NUM_SPLITS)
    # From zero, because with a computed start Triton 3.7 loses the addresses' alignment, and loads single elements.
    for block in range(tl.cdiv(end - start, BLOCK_N)):
        block_start = start + block * BLOCK_N
        num_skipped_chunks = block_start // _KV_CHUNK * (NUM_SPLITS - 1) + split
        k_positions = block_start + num_skipped_chunks * _KV_CHUNK + tl.arange(0, BLOCK_N)
        page_ptrs = pages_ptr + k_positions // _PAGE_SIZE
        k_mask = k_positions <= last_key
        pages = tl.load(page_ptrs, mask=k_mask, other=0).to(tl.int64)
        slots = pages * NUM_KV_HEADS * _PAGE_SIZE + tl.arange(0, BLOCK_N) % _PAGE_SIZE  # a block starts a page

        k = _load_block(k_cache_ptr, slots, k_mask, q, HEAD_DIM)
        scores = tl.dot(q, k.trans(), input_precision="ieee")  # [BLOCK_M, BLOCK_N]
        if k_scales_ptr is not None:
            scores *= tl.load(k_scales_ptr + slots, mask=k_mask, other=0.0)[None, :]
        visible = k_positions[None, :] <= q_positions[:, None]
        if window is not None:
            visible &= k_positions[None, :] > q_window_ends[:, None] - window
        if SKIPS_FIRST_KEY:
            visible &= k_positions[None, :] >= tl.minimum(q_positions, 1)[:, None]
        scores = tl.where(visible, scores * scale, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None]).to(q.dtype)
        rescale = tl.exp2(row_max - new_max)[:, None]
        row_max = new_max
        row_sums = tl.dot(probs, ones, row_sums * rescale, input_precision="ieee")
        if v_scales_ptr is not None:
            v_scales = tl.load(v_scales_ptr + slots, mask=k_mask, other=0.0) * _VALUE_SCALE_BOOST
            probs = tl.where(visible, probs * v_scales[None, :], 0.0).to(q.dtype)  # a masked key's scale may be NaN
        v = _load_block(v_cache_ptr, slots, k_mask, q, HEAD_DIM)
        acc = tl.dot(probs, v, acc * rescale, input_precision="ieee")
    if v_scales_ptr is not None:
        acc *= 1 / _VALUE_SCALE_BOOST
    return row_max, tl.max(row_sums, 1), acc
