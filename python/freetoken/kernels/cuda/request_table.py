"""Kernels that read and update a `RequestTable`: a pass's inputs, storing drafts, and acceptance.

No argument is specialized on, here or in the other step kernels. So the self-test at start-up compiles the only variant
of each, and no request waits for the compiler.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels import step
from freetoken.kernels.step import RequestTable, SamplingRow, SlotParams

_BLOCK_SIZE = tl.constexpr(128)  # not tuned by measurement

# A kernel can read a global only if it is a constexpr.
COUNT_UNIT = tl.constexpr(step.COUNT_UNIT)
NUM_PARAMS = tl.constexpr(len(SlotParams._fields))
NUM_ROW_COLUMNS = tl.constexpr(len(SamplingRow._fields))


def param_column(name: str) -> tl.constexpr:
    return tl.constexpr(SlotParams._fields.index(name))


def row_column(name: str) -> tl.constexpr:
    return tl.constexpr(SamplingRow._fields.index(name))


_SLOT = row_column("slot")
_OFFSET = row_column("offset")
_NUM_PROMPT_TOKENS = param_column("num_prompt_tokens")


@triton.jit
def load_row(
    rows_ptr: tl.tensor, all_params_ptr: tl.tensor, num_tokens_ptr: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, ...]:
    """A sampling row's slot, its offset, its slot's parameters, and the index in the output of the token it samples."""
    slot = tl.load(rows_ptr + row * NUM_ROW_COLUMNS + _SLOT).to(tl.int64)
    offset = tl.load(rows_ptr + row * NUM_ROW_COLUMNS + _OFFSET)
    params_ptr = all_params_ptr + slot * NUM_PARAMS
    output_index = tl.load(num_tokens_ptr + slot) - tl.load(params_ptr + _NUM_PROMPT_TOKENS).to(tl.int32) + offset
    return slot, offset, params_ptr, output_index


@triton.jit(do_not_specialize=["slots_ptr", "input_ids_ptr", "positions_ptr", "num_rows", "max_len", "vocab_size"])
def _resolve_inputs_kernel(
    num_tokens_ptr: tl.tensor,  # [num_slots]
    token_ids_ptr: tl.tensor,  # [num_slots, max_len]
    slots_ptr: tl.tensor,  # [num_rows]
    input_ids_ptr: tl.tensor,  # [num_rows], updated in place
    positions_ptr: tl.tensor,  # [num_rows], updated in place
    num_rows: tl.tensor,
    max_len: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """Grid: (blocks of rows,)."""
    rows = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    mask = rows < num_rows
    slots = tl.load(slots_ptr + rows, mask=mask, other=-1).to(tl.int64)
    input_ids = tl.load(input_ids_ptr + rows, mask=mask, other=0)
    positions = tl.load(positions_ptr + rows, mask=mask, other=0)

    is_relative = slots >= 0
    last_positions = tl.load(num_tokens_ptr + slots, mask=is_relative, other=1) - 1
    stored_ids = tl.load(token_ids_ptr + slots * max_len + last_positions + input_ids, mask=is_relative, other=0)
    input_ids = tl.where(is_relative, stored_ids, input_ids)
    tl.debug_barrier()  # several threads may hold one element, and all must have read it before one overwrites it
    tl.store(input_ids_ptr + rows, tl.where(input_ids < vocab_size, input_ids, 0), mask=mask)
    tl.store(positions_ptr + rows, positions + last_positions, mask=mask)


def resolve_inputs(table: RequestTable, slots: Tensor, token_ids: Tensor, positions: Tensor, vocab_size: int) -> None:
    num_rows = len(slots)
    _resolve_inputs_kernel[(triton.cdiv(num_rows, _BLOCK_SIZE.value),)](
        table.num_tokens, table.token_ids, slots, token_ids, positions, num_rows, table.token_ids.shape[1], vocab_size
    )


@triton.jit(do_not_specialize=["num_rows", "max_len"])
def _store_drafts_kernel(
    num_tokens_ptr: tl.tensor,  # [num_slots]
    token_ids_ptr: tl.tensor,  # [num_slots, max_len]
    rows_ptr: tl.tensor,  # [num_rows, NUM_ROW_COLUMNS]
    draft_ids_ptr: tl.tensor,  # [num_rows]
    num_rows: tl.tensor,
    max_len: tl.tensor,
) -> None:
    """Grid: (blocks of rows,)."""
    rows = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    mask = rows < num_rows
    slots = tl.load(rows_ptr + rows * NUM_ROW_COLUMNS + _SLOT, mask=mask, other=0).to(tl.int64)
    offsets = tl.load(rows_ptr + rows * NUM_ROW_COLUMNS + _OFFSET, mask=mask, other=0)
    draft_ids = tl.load(draft_ids_ptr + rows, mask=mask, other=0)
    draft_ptrs = token_ids_ptr + slots * max_len + tl.load(num_tokens_ptr + slots) + offsets
    tl.store(draft_ptrs, tl.maximum(draft_ids, 0), mask=mask)


def store_drafts(table: RequestTable, rows: Tensor, token_ids: Tensor) -> None:
    _store_drafts_kernel[(triton.cdiv(len(rows), _BLOCK_SIZE.value),)](
        table.num_tokens, table.token_ids, rows, token_ids, len(rows), table.token_ids.shape[1]
    )


@triton.jit(do_not_specialize=["max_len", "vocab_size"])
def _accept_kernel(
    num_tokens_ptr: tl.tensor,  # [num_slots]
    token_ids_ptr: tl.tensor,  # [num_slots, max_len]
    token_stats_ptr: tl.tensor,  # [num_slots, vocab_size]
    rows_ptr: tl.tensor,  # [num_rows, NUM_ROW_COLUMNS]
    sampled_ids_ptr: tl.tensor,  # [num_rows]
    row_starts_ptr: tl.tensor,  # [num_requests + 1]
    out_ptr: tl.tensor,  # [num_requests]
    max_len: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """Grid: (num_requests,). A request has at most _BLOCK_SIZE rows."""
    request = tl.program_id(0)
    start = tl.load(row_starts_ptr + request)
    num_drafts = tl.load(row_starts_ptr + request + 1) - start - 1
    slot = tl.load(rows_ptr + start * NUM_ROW_COLUMNS + _SLOT).to(tl.int64)
    num_tokens = tl.load(num_tokens_ptr + slot)

    offsets = tl.arange(0, _BLOCK_SIZE)
    new_token_ptrs = token_ids_ptr + slot * max_len + num_tokens + offsets
    sampled_ids = tl.load(sampled_ids_ptr + start + offsets, mask=offsets <= num_drafts, other=0)
    draft_ids = tl.load(new_token_ptrs, mask=offsets < num_drafts, other=0)
    num_accepted = tl.min(tl.where((offsets < num_drafts) & (sampled_ids == draft_ids), num_drafts, offsets))

    new_ids = tl.maximum(sampled_ids, 0)
    tl.debug_barrier()  # every thread has read the old count and the drafts
    tl.store(new_token_ptrs, new_ids, mask=offsets == num_accepted)
    # The add is atomic because a token may occur twice among the new ones.
    tl.atomic_add(token_stats_ptr + slot * vocab_size + new_ids, COUNT_UNIT, mask=offsets <= num_accepted)
    tl.store(num_tokens_ptr + slot, num_tokens + num_accepted + 1)
    tl.store(out_ptr + request, num_accepted + 1)


def accept(table: RequestTable, rows: Tensor, token_ids: Tensor, row_starts: Tensor) -> Tensor:
    num_new_tokens = torch.empty(len(row_starts) - 1, dtype=torch.int32, device=rows.device)
    _accept_kernel[(len(num_new_tokens),)](
        table.num_tokens,
        table.token_ids,
        table.token_stats,
        rows,
        token_ids,
        row_starts,
        num_new_tokens,
        table.token_ids.shape[1],
        table.token_stats.shape[1],
    )
    return num_new_tokens
