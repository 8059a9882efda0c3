"""The reference for `AsyncKernels`' step kernels: a row at a time, on the host, with a synchronous back end's sums."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels.interface import (
    LOWEST_FINITE_LOGIT,
    SYNTHID_MULTIPLIER,
    RowSamplingParams,
    RowToSample,
    SyncKernels,
)
from freetoken.kernels.reference import fmix32
from freetoken.kernels.step import (
    COUNT_UNIT,
    IN_PROMPT,
    IS_STOP_TOKEN,
    DeviceWatermark,
    RequestTable,
    SamplingRow,
    SlotParams,
)

GOLDEN_RATIO_32 = 0x9E3779B9  # odd, so that multiplying by it permutes 32-bit integers


def device_noise_key(seed_low: int, seed_high: int, output_index: int) -> int:
    """The 64-bit key of one output token's noise. It takes 32-bit arithmetic alone, which a GPU has."""
    key_low = fmix32((seed_low + output_index * GOLDEN_RATIO_32) % 2**32)
    key_high = fmix32(seed_high ^ key_low)
    return key_high << 32 | key_low


class _HostEvent(NamedTuple):
    moment: float

    def seconds_since(self, earlier: "_HostEvent") -> float:
        return self.moment - earlier.moment


class HostStream:
    """Copies and events for tensors on the host, where work has ended when its call returns."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array.copy())

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        arrays = [tensor.numpy().copy() for tensor in tensors]
        return lambda: arrays

    def record_event(self) -> _HostEvent:
        return _HostEvent(time.perf_counter())


class _RowState(NamedTuple):
    """What a row sees of its slot."""

    row: SamplingRow
    params: SlotParams
    output_ids: list[int]  # with the drafts up to the row's input

    @property
    def truncation(self) -> RowSamplingParams:
        return RowSamplingParams(self.params.temperature, int(self.params.top_k), self.params.top_p, self.params.min_p)


def _row_states(table: RequestTable, rows: Tensor) -> list[_RowState]:
    states = []
    for row in map(SamplingRow._make, rows.tolist()):
        params = SlotParams._make(table.params[row.slot].tolist())
        end = int(table.num_tokens[row.slot]) + row.offset
        states.append(_RowState(row, params, table.token_ids[row.slot, int(params.num_prompt_tokens) : end].tolist()))
    return states


class ReferenceStepKernels(HostStream):
    def __init__(self, row_kernels: SyncKernels) -> None:
        self._row_kernels = row_kernels

    def resolve_inputs(
        self, table: RequestTable, slots: Tensor, token_ids: Tensor, positions: Tensor, vocab_size: int
    ) -> None:
        is_relative = slots >= 0
        last_positions = table.num_tokens[slots[is_relative]] - 1
        token_ids[is_relative] = table.token_ids[slots[is_relative], last_positions + token_ids[is_relative]]
        positions[is_relative] += last_positions
        token_ids[token_ids >= vocab_size] = 0

    def process_logits(self, table: RequestTable, rows: Tensor, logits: Tensor, masks: Tensor) -> Tensor:
        processed = []
        for state in _row_states(table, rows):
            row = state.row
            scores = logits[row.logits_row]
            if row.unconditional_row >= 0:
                baseline = self._row_kernels.log_softmax(logits[row.unconditional_row])
                scores = state.params.guidance_scale * (self._row_kernels.log_softmax(scores) - baseline) + baseline
            if state.params.has_bias:
                scores = scores + table.bias[row.slot]
            if state.params.has_token_stats:
                scores = _penalize(scores, table.token_stats[row.slot], state)
            if row.mask_row >= 0:
                allowed = np.unpackbits(masks[row.mask_row].numpy(), count=len(scores), bitorder="little")
                scores = scores.clamp(min=LOWEST_FINITE_LOGIT)
                scores = scores.masked_fill(torch.from_numpy(allowed == 0) & ~scores.isnan(), -math.inf)
            processed.append(scores)
        return torch.stack(processed)

    def apply_watermark(self, table: RequestTable, rows: Tensor, logits: Tensor, watermark: DeviceWatermark) -> None:
        for scores, state in zip(logits, _row_states(table, rows), strict=True):
            scores.copy_(state.truncation.apply(scores, self._row_kernels.truncate))
            padded_ids = [0] * watermark.context_len + state.output_ids
            index = len(state.output_ids)
            context = padded_ids[index:]
            earlier = range(max(watermark.first_marked, index - watermark.history_size), index)
            was_seen = any(padded_ids[start : start + watermark.context_len] == context for start in earlier)
            if index < watermark.first_marked or was_seen:
                continue
            hashes = torch.ones(1, 1, dtype=torch.int64)
            for values in (*torch.tensor(context), torch.arange(len(scores)), watermark.keys[:, None]):
                hashes = (hashes + values) * SYNTHID_MULTIPLIER + 1
            g_values = watermark.g_table[hashes % len(watermark.g_table)]
            scores.copy_(self._row_kernels.synthid_tournament(scores, g_values))

    def sample_rows(self, table: RequestTable, rows: Tensor, logits: Tensor, is_truncated: bool) -> Tensor:
        token_ids = []
        for scores, state in zip(logits, _row_states(table, rows), strict=True):
            params = state.params
            key = device_noise_key(int(params.seed_low), int(params.seed_high), len(state.output_ids))
            truncation = RowSamplingParams() if is_truncated else state.truncation
            row = RowToSample(scores, key if params.has_noise else None, truncation)
            token_ids.append(self._row_kernels.sample(row).token)
        return torch.tensor(token_ids, dtype=torch.int32)

    def store_drafts(self, table: RequestTable, rows: Tensor, token_ids: Tensor) -> None:
        slots, offsets, *_ = rows.T
        table.token_ids[slots, table.num_tokens[slots] + offsets] = token_ids.clamp(min=0)

    def accept(self, table: RequestTable, rows: Tensor, token_ids: Tensor, row_starts: Tensor) -> Tensor:
        num_new_tokens = []
        slots = rows[:, 0].tolist()
        sampled_ids = token_ids.tolist()
        for start, end in zip(row_starts[:-1].tolist(), row_starts[1:].tolist(), strict=True):
            slot = slots[start]
            num_tokens = int(table.num_tokens[slot])
            draft_ids = table.token_ids[slot, num_tokens : num_tokens + end - start - 1].tolist()
            new_ids = []
            for token, draft_id in zip(sampled_ids[start:end], [*draft_ids, None], strict=True):
                new_ids.append(max(token, 0))
                table.token_stats[slot, new_ids[-1]] += COUNT_UNIT
                if token != draft_id:
                    break
            table.token_ids[slot, num_tokens + len(new_ids) - 1] = new_ids[-1]
            table.num_tokens[slot] += len(new_ids)
            num_new_tokens.append(len(new_ids))
        return torch.tensor(num_new_tokens, dtype=torch.int32)

    def logprobs(self, logits: Tensor, queries: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        values = []
        top_ids = []
        for row, index in queries.tolist():
            top_ids.append(self._row_kernels.top_tokens(logits[row], num_top))
            values.append(self._row_kernels.log_softmax(logits[row])[[int(token_ids[index]), *top_ids[-1]]])
        return torch.stack(values), torch.tensor(top_ids, dtype=torch.int32)


def _penalize(scores: Tensor, token_stats: Tensor, state: _RowState) -> Tensor:
    params = state.params
    draft_ids = torch.tensor(state.output_ids[len(state.output_ids) - state.row.offset :], dtype=torch.int64)
    counts = token_stats // COUNT_UNIT + draft_ids.bincount(minlength=len(scores))
    repeated = torch.where(scores < 0, scores * params.repetition_penalty, scores / params.repetition_penalty)
    scores = torch.where((counts > 0) | (token_stats & IN_PROMPT != 0), repeated, scores)
    penalties = (-params.presence_penalty - params.frequency_penalty * counts.double()).float()
    scores = torch.where(counts > 0, scores + penalties, scores)
    if len(state.output_ids) < params.min_tokens:
        scores = torch.where(token_stats & IS_STOP_TOKEN != 0, scores - math.inf, scores)
    return scores
