"""One paged attention for prefill, decoding and verification.

Keys are dealt out to a fixed number of splits, a stretch at a time, by their absolute positions. Each split is a
softmax of its own, and they are merged in order. Few rows spread the splits over the card, and many rows go through
them in one program. Merging with a split that holds nothing changes no bit, so the two ways agree.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch
from freetoken.kv_cache import PAGE_SIZE

SPLITS, STRETCH = 16, 128
SPREAD_ROWS = 64  # past this, the rows alone fill the card
_QUERIES = 64  # in a tile: some rows, times the heads that share a key

_PAGE, _SPLITS, _STRETCH = tl.constexpr(PAGE_SIZE), tl.constexpr(SPLITS), tl.constexpr(STRETCH)
_NOTHING = tl.constexpr(-1e30)  # the highest of no scores; -inf would make NaN when subtracted from itself


@triton.jit
def _merge(
    top: tl.tensor, mass: tl.tensor, mix: tl.tensor, other_top: tl.tensor, other_mass: tl.tensor, other_mix: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A softmax under way is its highest score, its weights' sum and its weighted values, the last two over 2**top."""
    highest = tl.maximum(top, other_top)
    own, other = tl.exp2(top - highest), tl.exp2(other_top - highest)
    return highest, mass * own + other_mass * other, mix * own[:, None] + other_mix * other[:, None]


@triton.jit
def _empty(QUERIES: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, ...]:
    top = tl.full([QUERIES], _NOTHING, tl.float32)
    return top, tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIMS], tl.float32)


@triton.jit
def _keys_before(position: tl.tensor, split: tl.tensor) -> tl.tensor:
    whole, rest = position // (_SPLITS * _STRETCH), position % (_SPLITS * _STRETCH) - split * _STRETCH
    return whole * _STRETCH + tl.minimum(tl.maximum(rest, 0), _STRETCH)


@triton.jit
def _attend_split(
    queries: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    split: tl.tensor,
    oldest: tl.tensor,
    last: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Over the split's keys from position `oldest` to `last`, `KEYS` at a time. Unseen ones change no bit."""
    dim = tl.arange(0, queries.shape[1])[None, :]
    top, mass, mix = _empty(queries.shape[0], queries.shape[1])
    for done in range(_keys_before(oldest, split) // KEYS * KEYS, _keys_before(last + 1, split), KEYS):
        key = done + (done // _STRETCH * (_SPLITS - 1) + split) * _STRETCH + tl.arange(0, KEYS)
        page = tl.load(pages + key // _PAGE, key <= last, other=0).to(tl.int64)
        slots = (page * KV_HEADS * _PAGE + key % _PAGE)[:, None] * HEAD_DIM + dim
        written = (key <= last)[:, None] & (dim < HEAD_DIM)
        scores = tl.dot(queries, tl.load(keys + slots, written, other=0.0).trans(), input_precision="ieee")
        ago = position[:, None] - key[None, :]
        scores = tl.where((ago >= 0) & (ago < window), scores * scale, float("-inf"))
        highest = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - highest[:, None]), tl.exp2(top - highest)
        top, mass = highest, mass * fade + tl.sum(weights, 1)
        seen = tl.load(values + slots, written, other=0.0)
        mix = tl.dot(weights.to(seen.dtype), seen, mix * fade[:, None], input_precision="ieee")
    return top, mass, mix


@triton.jit(do_not_specialize=["rows", "spread", "table_width", "window"])
def _attend(
    qkv: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    page_table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    totals: tl.tensor,
    mixes: tl.tensor,
    rows: tl.tensor,
    spread: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Every row has programs, so that the grid is the same for any batch. Those at the start of a tile do its work."""
    ROWS: tl.constexpr = QUERIES // GROUP
    first, kv_head, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence, before = tl.load(sequences + first), tl.load(sequences + first - 1, first % ROWS != 0, other=-1)
    if sequence < 0 or sequence == before:
        return
    row, head = first + tl.arange(0, QUERIES) // GROUP, kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    live = tl.load(sequences + row, (row < rows) & (row // ROWS == first // ROWS), other=-1) == sequence
    position = tl.load(positions + row, live, other=-1)
    oldest, last = tl.maximum(tl.load(positions + first) + 1 - window, 0), tl.max(position)
    begin, end = share * _SPLITS // spread, tl.minimum((share + 1) * _SPLITS // spread, last // _STRETCH + 1)
    if begin >= end:
        return

    dim = tl.arange(0, DIMS)[None, :]
    inside = live[:, None] & (dim < HEAD_DIM)
    queries = tl.load(qkv + (row * (GROUP + 2) * KV_HEADS + head)[:, None] * HEAD_DIM + dim, inside, other=0.0)
    queries = queries.to(keys.dtype.element_ty)
    pages = page_table + sequence * table_width
    keys, values = keys + kv_head * _PAGE * HEAD_DIM, values + kv_head * _PAGE * HEAD_DIM
    top, mass, mix = _empty(QUERIES, DIMS)
    for split in range(begin, end):
        split_top, split_mass, split_mix = _attend_split(
            queries, position, keys, values, pages, split, oldest, last, window, scale, KV_HEADS, HEAD_DIM, KEYS
        )
        top, mass, mix = _merge(top, mass, mix, split_top, split_mass, split_mix)
    index = (share * rows + row) * GROUP * KV_HEADS + head
    tl.store(totals + 2 * index, top, live)
    tl.store(totals + 2 * index + 1, mass, live)
    tl.store(mixes + index[:, None] * HEAD_DIM + dim, mix, inside)


@triton.jit(do_not_specialize=["rows", "spread"])
def _finish(
    positions: tl.tensor,
    totals: tl.tensor,
    mixes: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    spread: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row, head, dim = tl.program_id(0), tl.program_id(1) * 4 + tl.arange(0, 4), tl.arange(0, DIMS)[None, :]
    shares, used = tl.minimum((tl.load(positions + row) + _STRETCH) // _STRETCH, spread), head < heads
    top, mass, mix = _empty(4, DIMS)
    for share in tl.range(shares, loop_unroll_factor=4):
        index = (share * rows + row) * heads + head
        share_top = tl.load(totals + 2 * index, used, other=_NOTHING)
        share_mass = tl.load(totals + 2 * index + 1, used, other=0.0)
        share_mix = tl.load(mixes + index[:, None] * HEAD_DIM + dim, used[:, None] & (dim < HEAD_DIM), other=0.0)
        top, mass, mix = _merge(top, mass, mix, share_top, share_mass, share_mix)
    mix /= tl.where(mass == 0, 1.0, mass)[:, None]  # padding has no keys
    tl.store(out + (row * heads + head)[:, None] * HEAD_DIM + dim, mix, used[:, None] & (dim < HEAD_DIM))


def attention(
    qkv: Tensor, batch: ForwardBatch, keys: Tensor, values: Tensor, scale: float, out: Tensor, window: int
) -> None:
    rows, (_, kv_heads, _, head_dim) = len(qkv), keys.shape
    heads, dims = out.shape[1] // head_dim, max(16, triton.next_power_of_2(head_dim))
    group, spread = heads // kv_heads, SPLITS if rows <= SPREAD_ROWS else 1
    totals = torch.empty(spread, rows, heads, 2, dtype=torch.float32, device=out.device)
    mixes = torch.empty(spread, rows, heads, head_dim, dtype=torch.float32, device=out.device)
    key_bytes = dims * keys.dtype.itemsize
    queries = max(_QUERIES if key_bytes <= 512 and keys.dtype.itemsize == 2 else 16, triton.next_power_of_2(group))
    # Without fusion, the compiler cannot round a merge one way in one kernel and another way in the other.
    _attend[rows, kv_heads, spread](
        *(qkv, batch.positions, batch.sequences, batch.page_table, keys, values, totals, mixes),
        *(rows, spread, batch.page_table.shape[1], window, scale * math.log2(math.e)),
        *(group, kv_heads, head_dim, queries, dims, min(64, max(16, 16384 // key_bytes))),
        num_stages=2,
        enable_fp_fusion=False,
    )
    _finish[rows, triton.cdiv(heads, 4)](
        batch.positions, totals, mixes, out, rows, spread, heads, head_dim, dims, enable_fp_fusion=False
    )
