"""Runs a decoder on spans of tokens. It owns the fixed input buffers that let a GPU replay a pass as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch, Kernels, KvLayer
from freetoken.kv_cache.sequence import TokenSpan, pages_for
from freetoken.models.decoder import Decoder

# The rows of the input buffer, which is one array so that a pass needs one upload.
_TOKEN_IDS, _POSITIONS, _SEQUENCE_INDICES, _LOGITS_INDICES = range(4)


class _InputBuffer:
    """A fixed int32 tensor on the device, filled through a NumPy array.

    A forward pass evicts everything from the processor's caches, and after that a torch call costs several NumPy ones.
    """

    def __init__(self, kernels: Kernels, *shape: int) -> None:
        self._shares_memory = kernels.device.type == "cpu" and not kernels.asynchronous
        self.array = np.zeros(shape, np.int32)
        self.tensor = torch.from_numpy(self.array).to(kernels.device, copy=not self._shares_memory)

    def upload(self, num_rows: int | None = None, num_columns: int | None = None) -> None:
        """The array is not pinned, so it has been read by the time that this returns, and may be written again."""
        if not self._shares_memory:
            source = torch.from_numpy(self.array[:num_rows, :num_columns])
            self.tensor[:num_rows, :num_columns].copy_(source, non_blocking=True)


class _CapturedForward(NamedTuple):
    run: Callable[[], None]
    hidden_states: Tensor  # [padded rows, hidden_size], where `run` leaves its result


class ModelRunner:
    def __init__(self, decoder: Decoder, kv_cache: list[KvLayer], max_rows: int) -> None:
        self.decoder = decoder
        self.kv_cache = kv_cache
        self.vocab_size = decoder.config.vocab_size
        kernels = decoder.kernels
        max_rows = kernels.padded_num_rows(max_rows)
        self._activations = decoder.new_activations(max_rows)
        self._inputs = _InputBuffer(kernels, 4, max_rows)
        self._page_table = _InputBuffer(kernels, max_rows, pages_for(decoder.max_seq_len))  # a row for each span
        self._captured: dict[int, _CapturedForward] = {}  # by the padded number of rows
        if kernels.asynchronous:
            self._warm_up(max_rows)

    def forward(self, spans: list[TokenSpan]) -> list[Tensor]:
        """One forward pass. Returns `[span.num_logits, vocab_size]` for each span."""
        num_rows, num_logits = self._write_inputs(spans)
        num_padded_rows = self.decoder.kernels.padded_num_rows(num_rows)
        self._pad_and_upload_inputs(num_rows, num_padded_rows)
        self._page_table.upload(len(spans), max(len(span.pages) for span in spans))

        run, hidden_states = self._captured_forward(num_padded_rows)
        run()
        if num_logits < num_rows:
            hidden_states = hidden_states.index_select(0, self._inputs.tensor[_LOGITS_INDICES, :num_logits])
        elif num_rows < num_padded_rows:
            hidden_states = hidden_states[:num_rows]
        logits = self.decoder.compute_logits(hidden_states)
        if len(spans) == 1:
            return [logits]
        return list(logits.split([span.num_logits for span in spans]))

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.kv_cache:
            self.decoder.kernels.copy_page(layer, source, target)

    def free(self, uid: int) -> None:
        """A request has nothing here but its pages, which the scheduler frees."""

    def _write_inputs(self, spans: list[TokenSpan]) -> tuple[int, int]:
        """Flatten the spans into rows. Returns the number of rows, and the number of those that need logits."""
        token_ids, positions, sequence_indices, logits_indices = self._inputs.array
        num_rows = 0
        num_logits = 0
        for span_index, span in enumerate(spans):
            end = num_rows + len(span.token_ids)
            token_ids[num_rows:end] = span.token_ids
            positions[num_rows:end] = range(span.start, span.start + len(span.token_ids))
            sequence_indices[num_rows:end] = span_index
            logits_indices[num_logits : num_logits + span.num_logits] = range(end - span.num_logits, end)
            self._page_table.array[span_index, : len(span.pages)] = span.pages
            num_rows = end
            num_logits += span.num_logits
        return num_rows, num_logits

    def _pad_and_upload_inputs(self, num_rows: int, num_padded_rows: int) -> None:
        if num_rows < num_padded_rows:
            padding = self._inputs.array[:, num_rows:num_padded_rows]
            padding[_TOKEN_IDS] = 0
            padding[_POSITIONS] = -1
            padding[_SEQUENCE_INDICES] = -1
        self._inputs.upload()

    def _warm_up(self, max_rows: int) -> None:
        """Compile and capture every size now, on nothing but padding, so that no request waits for that."""
        self._pad_and_upload_inputs(0, max_rows)
        sizes = {self.decoder.kernels.padded_num_rows(num_rows) for num_rows in range(1, max_rows + 1)}
        for size in sorted(sizes, reverse=True):  # the smaller ones fit in the scratch memory that the largest leaves
            self.decoder.compute_logits(self._captured_forward(size).hidden_states)

    def _captured_forward(self, num_rows: int) -> _CapturedForward:
        if num_rows not in self._captured:
            inputs = self._inputs.tensor[:, :num_rows]
            batch = ForwardBatch(
                inputs[_TOKEN_IDS], inputs[_POSITIONS], inputs[_SEQUENCE_INDICES], self._page_table.tensor
            )
            activations = self._activations.first_rows(num_rows)
            run = self.decoder.kernels.capture(partial(self.decoder.forward, batch, self.kv_cache, activations))
            self._captured[num_rows] = _CapturedForward(run, activations.normed)
        return self._captured[num_rows]
