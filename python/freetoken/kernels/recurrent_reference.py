"""The reference for `Kernels.gated_delta_rule`, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.interface import CONV_SIZE, RING_SIZE, DeltaNetWeights, ForwardBatch, RecurrentCache
from freetoken.kv_cache.sequence import StateSpan

L2_NORM_EPS = 1e-6


def gated_delta_rule(
    inputs: Tensor,
    weights: DeltaNetWeights,
    batch: ForwardBatch,
    state_table: Tensor,
    cache: RecurrentCache,
    out: Tensor,
) -> None:
    out.zero_()
    for sequence in batch.sequences[batch.sequences >= 0].unique().tolist():
        first_row, *later_rows = (batch.sequences == sequence).nonzero().flatten().tolist()
        rows = slice(first_row, first_row + 1 + len(later_rows))
        span = StateSpan._make(state_table[sequence].tolist())
        _run_span(inputs[rows], int(batch.positions[first_row]), span, weights, cache, out[rows])


def _run_span(
    inputs: Tensor, start: int, span: StateSpan, weights: DeltaNetWeights, cache: RecurrentCache, out: Tensor
) -> None:
    shape = cache.shape
    end = start + len(inputs)
    state_position = int(cache.positions[span.slot]) if start else 0
    commit_position = max(state_position, start + min(span.num_committed_rows, len(inputs)))

    def inputs_at(position: int) -> Tensor:
        if position < 0:
            return torch.zeros_like(inputs[0])
        return cache.ring[span.slot, position % RING_SIZE] if position < start else inputs[position - start]

    state = cache.states[span.slot] if state_position else torch.zeros_like(cache.states[0])
    for position in range(state_position, end):
        window = torch.stack([inputs_at(each) for each in range(position + 1 - CONV_SIZE, position + 1)])
        mixed = F.silu((window[:, : shape.conv_width] * weights.conv).sum(0))
        num_key_elements = 2 * shape.num_key_heads * shape.key_dim
        heads = mixed[:num_key_elements].view(2, shape.num_key_heads, shape.key_dim, 1)
        heads = heads * torch.rsqrt(heads.square().sum(2, keepdim=True) + L2_NORM_EPS)
        query, key = heads.repeat_interleave(shape.num_value_heads // shape.num_key_heads, dim=1)
        value = mixed[num_key_elements:].view(shape.num_value_heads, 1, shape.value_dim)
        b, a = window[-1, shape.conv_width :].chunk(2)

        state = state * torch.exp(-weights.decay_rates * F.softplus(a + weights.dt_bias))[:, None, None]
        state = state + key * (value - (state * key).sum(1, keepdim=True)) * b.sigmoid()[:, None, None]

        if position >= start:
            out[position - start] = (state * query).sum(1).flatten() * shape.key_dim**-0.5
        if position + 1 == commit_position:
            cache.states[span.slot] = state
        if position + 1 == span.snapshot_position:
            cache.states[span.snapshot_slot] = state
            cache.positions[span.snapshot_slot] = position + 1
            for earlier, earlier_inputs in enumerate(window[1:], position + 2 - CONV_SIZE):
                cache.ring[span.snapshot_slot, earlier % RING_SIZE] = earlier_inputs

    cache.positions[span.slot] = commit_position
    for position in range(max(start, end - RING_SIZE), end):
        cache.ring[span.slot, position % RING_SIZE] = inputs[position - start]
