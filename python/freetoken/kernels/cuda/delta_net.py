"""Gated DeltaNet, a token at a time. A program keeps some columns of one head's state in registers for a whole span.

One compiled kernel serves every batch, and a token takes the same path through it whether its inputs come from the
batch or from the ring. That makes it batch-invariant. FMA fusion is off, because the compiler may copy the loop's body,
as for its first iteration, and could then round each copy differently.

A second kernel then stores the span's inputs and its state's position, since all of the span's programs read the old
ones.
"""

import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import CONV_SIZE, RING_SIZE, DeltaNetWeights, ForwardBatch, RecurrentCache
from freetoken.kernels.recurrent_reference import L2_NORM_EPS

assert CONV_SIZE == 4, "`_advance_convolution` holds the three earlier inputs by name"

# These set the order of the sums over the key dimension, and so the bits. They were not tuned by measurement.
_MAX_BLOCK_V = 32
_NUM_WARPS = 4

_COPY_BLOCK_SIZE = 1024
_SEARCH_BLOCK_SIZE = tl.constexpr(256)
_RING_SIZE = tl.constexpr(RING_SIZE)
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def _find_nth_span(seq_indices_ptr: tl.tensor, span_index: tl.tensor, num_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first row of that span of the batch, and its number of rows, which is 0 if there are fewer spans."""
    num_earlier_spans = 0
    first_row = 0
    num_span_rows = 0
    for block_start in range(0, num_rows, _SEARCH_BLOCK_SIZE):
        rows = block_start + tl.arange(0, _SEARCH_BLOCK_SIZE)
        seqs = tl.load(seq_indices_ptr + rows, mask=rows < num_rows, other=-1)
        previous_seqs = tl.load(seq_indices_ptr + rows - 1, mask=(rows > 0) & (rows < num_rows), other=-1)
        starts_span = ((seqs >= 0) & (seqs != previous_seqs)).to(tl.int32)
        span_indices = num_earlier_spans + tl.cumsum(starts_span, 0) - 1
        first_row += tl.sum(((seqs >= 0) & (span_indices < span_index)).to(tl.int32))
        num_span_rows += tl.sum(((seqs >= 0) & (span_indices == span_index)).to(tl.int32))
        num_earlier_spans += tl.sum(starts_span)
    return first_row, num_span_rows


@triton.jit
def _read_state_positions(
    state_position_ptr: tl.tensor, num_committed_rows: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The stored state's position before the pass, and after it."""
    state_position = tl.where(start == 0, 0, tl.load(state_position_ptr))
    return state_position, tl.maximum(state_position, start + tl.minimum(num_committed_rows, end - start))


@triton.jit
def _load_inputs(source: tl.tuple, position: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Columns of the inputs at a position: zeros before the sequence, the ring's before the span, or the batch's."""
    span_ptr, row_stride, ring_ptr, width, start = source
    from_ring = tl.load(
        ring_ptr + tl.maximum(position, 0) % _RING_SIZE * width + columns,
        mask=mask & (position >= 0) & (position < start),
        other=0.0,
    )
    from_batch = tl.load(
        span_ptr + (position - start) * row_stride + columns, mask=mask & (position >= start), other=0.0
    )
    return tl.where(position < start, from_ring, from_batch)


@triton.jit
def _load_history(source: tl.tuple, position: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        _load_inputs(source, position - 3, columns, mask),
        _load_inputs(source, position - 2, columns, mask),
        _load_inputs(source, position - 1, columns, mask),
    )


@triton.jit
def _store_history(
    ring_ptr: tl.tensor,
    width: tl.tensor,
    position: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    history: tl.tuple,
) -> None:
    """Store what `_load_history` will read from that ring at `position`."""
    for index in tl.static_range(3):
        entry = (position + _RING_SIZE - 3 + index) % _RING_SIZE  # Triton's remainder of a negative number is negative
        tl.store(ring_ptr + entry * width + columns, history[index], mask=mask)


@triton.jit
def _load_taps(
    conv_ptr: tl.tensor, conv_width: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    return (
        tl.load(conv_ptr + columns, mask=mask, other=0.0),
        tl.load(conv_ptr + conv_width + columns, mask=mask, other=0.0),
        tl.load(conv_ptr + 2 * conv_width + columns, mask=mask, other=0.0),
        tl.load(conv_ptr + 3 * conv_width + columns, mask=mask, other=0.0),
    )


@triton.jit
def _advance_convolution(taps: tl.tuple, history: tl.tuple, x: tl.tensor) -> tuple[tl.tensor, tuple[tl.tensor, ...]]:
    """The convolution's output at `x`, after SiLU, and its new history."""
    mixed = taps[0] * history[0] + taps[1] * history[1] + taps[2] * history[2] + taps[3] * x
    return mixed * tl.sigmoid(mixed), (history[1], history[2], x)


@triton.jit
def _l2_normalize(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _L2_NORM_EPS)


# A slice of the runner's inputs is aligned or not by its size, so no pointer to one is specialized.
@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["positions_ptr", "seq_indices_ptr"])
def _delta_rule_kernel(
    inputs_ptr: tl.tensor,  # [num_rows, row_stride]
    conv_ptr: tl.tensor,  # these three are `DeltaNetWeights`
    decay_rates_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    positions_ptr: tl.tensor,  # [num_rows]
    seq_indices_ptr: tl.tensor,  # [num_rows]
    state_table_ptr: tl.tensor,  # [num_seqs, 4]
    states_ptr: tl.tensor,  # these three are a `RecurrentCache`
    state_positions_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [num_rows, NUM_VALUE_HEADS, VALUE_DIM], zeroed
    num_rows: tl.tensor,
    row_stride: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,  # KEY_DIM, padded
    BLOCK_V: tl.constexpr,
) -> None:
    """Grid: (spans, NUM_VALUE_HEADS, blocks of the state's columns)."""
    CONV_WIDTH: tl.constexpr = 2 * NUM_KEY_HEADS * KEY_DIM + NUM_VALUE_HEADS * VALUE_DIM
    WIDTH: tl.constexpr = CONV_WIDTH + 2 * NUM_VALUE_HEADS
    first_row, num_span_rows = _find_nth_span(seq_indices_ptr, tl.program_id(0), num_rows)
    if num_span_rows == 0:
        return
    start = tl.load(positions_ptr + first_row)
    end = start + num_span_rows
    state_span_ptr = state_table_ptr + 4 * tl.load(seq_indices_ptr + first_row)
    slot = tl.load(state_span_ptr).to(tl.int64)
    num_committed_rows = tl.load(state_span_ptr + 1)
    snapshot_position = tl.load(state_span_ptr + 2)
    snapshot_slot = tl.load(state_span_ptr + 3).to(tl.int64)
    state_position, commit_position = _read_state_positions(state_positions_ptr + slot, num_committed_rows, start, end)
    if state_position >= end:  # its history might lie beyond the batch's last row
        return
    source = (inputs_ptr + first_row * row_stride, row_stride, ring_ptr + slot * _RING_SIZE * WIDTH, WIDTH, start)

    head = tl.program_id(1)
    k_dims = tl.arange(0, BLOCK_K)
    v_dims = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    k_mask = k_dims < KEY_DIM
    v_mask = v_dims < VALUE_DIM
    q_columns = head // (NUM_VALUE_HEADS // NUM_KEY_HEADS) * KEY_DIM + k_dims
    k_columns = NUM_KEY_HEADS * KEY_DIM + q_columns
    v_columns = 2 * NUM_KEY_HEADS * KEY_DIM + head * VALUE_DIM + v_dims
    q_taps = _load_taps(conv_ptr, CONV_WIDTH, q_columns, k_mask)
    k_taps = _load_taps(conv_ptr, CONV_WIDTH, k_columns, k_mask)
    v_taps = _load_taps(conv_ptr, CONV_WIDTH, v_columns, v_mask)
    q_history = _load_history(source, state_position, q_columns, k_mask)
    k_history = _load_history(source, state_position, k_columns, k_mask)
    v_history = _load_history(source, state_position, v_columns, v_mask)
    decay_rate = tl.load(decay_rates_ptr + head)
    dt_bias = tl.load(dt_bias_ptr + head)

    SLOT_SIZE: tl.constexpr = NUM_VALUE_HEADS * KEY_DIM * VALUE_DIM
    state_ptrs = states_ptr + (head * KEY_DIM + k_dims[:, None]) * VALUE_DIM + v_dims[None, :]
    state_mask = k_mask[:, None] & v_mask[None, :]
    state = tl.load(state_ptrs + slot * SLOT_SIZE, mask=state_mask & (state_position > 0), other=0.0)
    tl.debug_barrier()  # several threads may hold one element, and all must have read it before one overwrites it
    for position in range(state_position, end):
        query, q_history = _advance_convolution(q_taps, q_history, _load_inputs(source, position, q_columns, k_mask))
        key, k_history = _advance_convolution(k_taps, k_history, _load_inputs(source, position, k_columns, k_mask))
        value, v_history = _advance_convolution(v_taps, v_history, _load_inputs(source, position, v_columns, v_mask))
        key = _l2_normalize(key)[:, None]
        beta = tl.sigmoid(_load_inputs(source, position, CONV_WIDTH + head, True))
        a = _load_inputs(source, position, CONV_WIDTH + NUM_VALUE_HEADS + head, True) + dt_bias

        state *= tl.exp(-decay_rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a))))
        state += key * ((value - tl.sum(state * key, 0)) * beta)[None, :]

        out = tl.sum(state * _l2_normalize(query)[:, None], 0) * KEY_DIM**-0.5
        out_ptrs = out_ptr + ((first_row + position - start) * NUM_VALUE_HEADS + head) * VALUE_DIM + v_dims
        tl.store(out_ptrs, out, mask=v_mask & (position >= start))
        if position + 1 == commit_position:
            tl.store(state_ptrs + slot * SLOT_SIZE, state, mask=state_mask)
        if position + 1 == snapshot_position:
            tl.store(state_ptrs + snapshot_slot * SLOT_SIZE, state, mask=state_mask)
            # Several programs store the same values here, and no program reads a snapshot's slot.
            tl.store(state_positions_ptr + snapshot_slot, snapshot_position)
            snapshot_ring_ptr = ring_ptr + snapshot_slot * _RING_SIZE * WIDTH
            _store_history(snapshot_ring_ptr, WIDTH, snapshot_position, q_columns, k_mask, q_history)
            _store_history(snapshot_ring_ptr, WIDTH, snapshot_position, k_columns, k_mask, k_history)
            _store_history(snapshot_ring_ptr, WIDTH, snapshot_position, v_columns, v_mask, v_history)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["positions_ptr", "seq_indices_ptr"])
def _store_inputs_kernel(
    inputs_ptr: tl.tensor,  # as for `_delta_rule_kernel`
    positions_ptr: tl.tensor,
    seq_indices_ptr: tl.tensor,
    state_table_ptr: tl.tensor,
    state_positions_ptr: tl.tensor,
    ring_ptr: tl.tensor,
    num_rows: tl.tensor,
    row_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store a span's last inputs in its ring, and its state's new position. Grid: (spans, blocks of columns)."""
    first_row, num_span_rows = _find_nth_span(seq_indices_ptr, tl.program_id(0), num_rows)
    if num_span_rows == 0:
        return
    start = tl.load(positions_ptr + first_row)
    end = start + num_span_rows
    state_span_ptr = state_table_ptr + 4 * tl.load(seq_indices_ptr + first_row)
    slot = tl.load(state_span_ptr).to(tl.int64)

    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < WIDTH
    for row in range(tl.maximum(num_span_rows - _RING_SIZE, 0), num_span_rows):
        inputs = tl.load(inputs_ptr + (first_row + row) * row_stride + columns, mask=mask)
        tl.store(ring_ptr + (slot * _RING_SIZE + (start + row) % _RING_SIZE) * WIDTH + columns, inputs, mask=mask)

    if tl.program_id(1) == 0:
        _, commit_position = _read_state_positions(state_positions_ptr + slot, tl.load(state_span_ptr + 1), start, end)
        tl.store(state_positions_ptr + slot, commit_position)


def gated_delta_rule(
    inputs: Tensor,
    weights: DeltaNetWeights,
    batch: ForwardBatch,
    state_table: Tensor,
    cache: RecurrentCache,
    out: Tensor,
) -> None:
    shape = cache.shape
    num_rows = len(inputs)
    max_spans = min(num_rows, len(state_table))
    block_v = min(triton.next_power_of_2(shape.value_dim), _MAX_BLOCK_V)
    out.zero_()  # for padding rows
    _delta_rule_kernel[max_spans, shape.num_value_heads, triton.cdiv(shape.value_dim, block_v)](
        inputs,
        *weights,
        batch.positions,
        batch.sequences,
        state_table,
        *cache,
        out,
        num_rows,
        inputs.stride(0),
        NUM_KEY_HEADS=shape.num_key_heads,
        NUM_VALUE_HEADS=shape.num_value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        BLOCK_K=triton.next_power_of_2(shape.key_dim),
        BLOCK_V=block_v,
        num_warps=_NUM_WARPS,
        enable_fp_fusion=False,
    )
    _store_inputs_kernel[max_spans, triton.cdiv(shape.input_width, _COPY_BLOCK_SIZE)](
        inputs,
        batch.positions,
        batch.sequences,
        state_table,
        cache.positions,
        cache.ring,
        num_rows,
        inputs.stride(0),
        WIDTH=shape.input_width,
        BLOCK_SIZE=_COPY_BLOCK_SIZE,
    )
