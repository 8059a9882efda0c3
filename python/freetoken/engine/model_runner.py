"""Runs a decoder on spans of tokens. It owns the fixed input buffers that let a GPU replay a pass as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch
from freetoken.kernels.step import AsyncKernels, RequestTable
from freetoken.kv_cache.sequence import CacheGroupName, RelativeSpan, StateSpan, TokenSpan, pages_for
from freetoken.models.layers.base import Buffers, ForwardContext
from freetoken.models.model import Model

# The rows of the input buffer, which is one array so that a pass needs one upload.
_TOKEN_IDS, _POSITIONS, _SEQUENCE_INDICES, _LOGITS_INDICES, _SLOTS = range(5)


# Is called once a pass's inputs are in place. A draft head sets those that are not tokens in this way.
BeforePass: TypeAlias = Callable[[ForwardContext], None]


class _CapturedForward(NamedTuple):
    context: ForwardContext
    run: Callable[[], None]
    run_tail: Callable[[], None] | None  # for a decoder that has one
    tail_inputs: list[Tensor]
    hidden_states: Tensor  # [padded rows, hidden_size], where they leave their result


class _Table:
    """An int32 input with a row for each span, on the host and on the device."""

    def __init__(self, max_spans: int, width: int, device: torch.device, copy: bool) -> None:
        self.array = np.zeros((max_spans, width), np.int32)
        self.tensor = torch.from_numpy(self.array).to(device, copy=copy)


class _BaseRunner:
    """Inputs are written to NumPy arrays, which on a CPU are the tensors' own memory.

    A forward pass evicts everything from the processor's caches, and after that a torch call costs several NumPy ones.
    """

    def __init__(self, decoder: Model, kv_cache: list[Any], max_rows: int, max_spans: int, copy: bool) -> None:
        self.decoder = decoder
        self.kv_cache = kv_cache
        self.vocab_size = decoder.config.vocab_size
        self._max_rows = decoder.kernels.padded_num_rows(max_rows)
        device = decoder.kernels.device
        self._buffers = Buffers(self._max_rows, device)
        self._host_inputs = np.zeros((5, self._max_rows), np.int32)
        self._inputs = torch.from_numpy(self._host_inputs).to(device, copy=copy)
        max_pages = pages_for(decoder.max_seq_len)
        self._page_table = _Table(max_spans, max_pages, device, copy)
        self._window_page_table = _Table(max_spans, max_pages, device, copy) if decoder.config.sliding_window else None
        self._has_states = bool(decoder.config.recurrent_layers)
        self._state_table = _Table(max_spans, len(StateSpan._fields), device, copy)
        self._captured: dict[int, _CapturedForward] = {}  # by the padded number of rows
        self._last_context: ForwardContext | None = None  # of the rows that reached the last pass's final norm

    def copy_page(self, source: int, target: int, group: CacheGroupName) -> None:
        self.decoder.copy_page(self.kv_cache, source, target, group)

    def _write_tables(self, spans: Sequence[RelativeSpan | TokenSpan]) -> list[tuple[_Table, int]]:
        """Returns the tables that the model reads, each with the number of its columns that are in use."""
        num_pages = 0
        for index, span in enumerate(spans):
            self._page_table.array[index, : len(span.pages)] = span.pages
            num_pages = max(num_pages, len(span.pages))
        tables = [(self._page_table, num_pages)]
        if self._window_page_table:
            for index, span in enumerate(spans):
                pages = span.window_pages or span.pages
                self._window_page_table.array[index, : len(pages)] = pages
            tables.append((self._window_page_table, num_pages))
        if self._has_states:
            self._state_table.array[: len(spans)] = [span.state for span in spans]
            tables.append((self._state_table, len(StateSpan._fields)))
        return tables

    def _write_spans(
        self, spans: list[TokenSpan], first_span: int = 0, num_rows: int = 0, num_logits: int = 0
    ) -> tuple[int, int]:
        """Flatten the spans into rows, after any already written. Returns the counts of rows and of logits."""
        token_ids, positions, sequence_indices, logits_indices, _ = self._host_inputs
        for span_index, span in enumerate(spans, first_span):
            end = num_rows + len(span.token_ids)
            token_ids[num_rows:end] = span.token_ids
            positions[num_rows:end] = range(span.start, span.start + len(span.token_ids))
            sequence_indices[num_rows:end] = span_index
            logits_indices[num_logits : num_logits + span.num_logits] = range(end - span.num_logits, end)
            num_rows = end
            num_logits += span.num_logits
        return num_rows, num_logits

    def _run(
        self, num_rows: int, num_padded_rows: int, num_logits: int, before_pass: BeforePass | None = None
    ) -> Tensor:
        captured = self._captured_forward(num_padded_rows)
        if before_pass:
            before_pass(captured.context)
        captured.run()
        hidden_states = captured.hidden_states
        if captured.run_tail and num_logits:
            if num_logits < num_rows:
                captured = self._keep_rows_with_logits(captured, num_logits)
            assert captured.run_tail
            captured.run_tail()
        elif num_logits < num_rows:
            hidden_states = hidden_states.index_select(0, self._inputs[_LOGITS_INDICES, :num_logits])
        self._last_context = None if captured.run_tail and not num_logits else captured.context
        if num_logits < len(hidden_states):
            hidden_states = hidden_states[:num_logits]
        return self.decoder.compute_logits(hidden_states)

    def _keep_rows_with_logits(self, captured: _CapturedForward, num_logits: int) -> _CapturedForward:
        """Move them to the front, as a smaller batch. Returns the pass for its size."""
        num_padded_rows = self.decoder.kernels.padded_num_rows(num_logits)
        indices = self._inputs[_LOGITS_INDICES, :num_logits]
        row_inputs = [self._inputs[_POSITIONS], self._inputs[_SEQUENCE_INDICES]]
        for tensor in captured.tail_inputs + row_inputs:
            tensor[:num_logits].copy_(tensor.index_select(0, indices))
        for tensor in row_inputs:
            tensor[num_logits:num_padded_rows].fill_(-1)
        return self._captured_forward(num_padded_rows)

    def _captured_forward(self, num_rows: int) -> _CapturedForward:
        if num_rows not in self._captured:
            decoder = self.decoder
            context = self._context(num_rows)
            self._captured[num_rows] = _CapturedForward(
                context,
                decoder.kernels.capture(partial(decoder.forward, context)),
                decoder.kernels.capture(partial(decoder.forward_tail, context)) if decoder.has_tail else None,
                decoder.tail_inputs(context),
                decoder.hidden_states(context),
            )
        return self._captured[num_rows]

    def _context(self, num_rows: int) -> ForwardContext:
        decoder = self.decoder
        inputs = self._inputs[:, :num_rows]
        batch = ForwardBatch(inputs[_TOKEN_IDS], inputs[_POSITIONS], inputs[_SEQUENCE_INDICES], self._page_table.tensor)
        return ForwardContext(
            kernels=decoder.kernels,
            batch=batch,
            window_batch=replace(batch, page_table=(self._window_page_table or self._page_table).tensor),
            state_table=self._state_table.tensor,
            caches=self.kv_cache,
            buffers=self._buffers,
            hidden_size=decoder.config.hidden_size,
            operand_dtype=decoder.kernels.operand_dtype(decoder.dtype),
        )


class ModelRunner(_BaseRunner):
    """For a synchronous back end, which pads nothing."""

    def __init__(self, decoder: Model, kv_cache: list[Any], max_rows: int, max_spans: int = 1) -> None:
        self._shares_memory = decoder.kernels.device.type == "cpu"
        super().__init__(decoder, kv_cache, max_rows, max_spans, copy=not self._shares_memory)
        self._lengths = _Table(max_spans, 1, decoder.kernels.device, copy=not self._shares_memory)
        self._captured_marks: dict[int, Callable[[], None]] = {}  # by the number of rows

    def forward(self, spans: list[TokenSpan], before_pass: BeforePass | None = None) -> list[Tensor]:
        """One forward pass. Returns `[span.num_logits, vocab_size]` for each span."""
        num_rows, num_logits = self._write_spans(spans)
        tables = self._write_tables(spans)
        if not self._shares_memory:
            self._inputs.copy_(torch.from_numpy(self._host_inputs))
            for table, _ in tables:
                table.tensor[: len(spans)].copy_(torch.from_numpy(table.array[: len(spans)]))
        logits = self._run(num_rows, num_rows, num_logits, before_pass)
        if len(spans) == 1:
            return [logits]
        return list(logits.split([span.num_logits for span in spans]))

    def mark_computed(self, lengths: list[int]) -> None:
        """After verification: how many tokens of each span's sequence are computed, for the model's draft head."""
        head, context = self.decoder.draft_head, self._last_context
        if not (head and context):
            return
        self._lengths.array[: len(lengths), 0] = lengths
        if not self._shares_memory:
            self._lengths.tensor.copy_(torch.from_numpy(self._lengths.array))
        num_rows = context.batch.tokens.numel()
        if num_rows not in self._captured_marks:
            mark = partial(head.mark_computed, context, self._lengths.tensor.view(-1))
            self._captured_marks[num_rows] = self.decoder.kernels.capture(mark)
        self._captured_marks[num_rows]()

    def free(self, uid: int) -> None:
        """A request has nothing here but its pages, which the scheduler frees."""


class AsyncModelRunner(_BaseRunner):
    """For an asynchronous back end. It captures every size at once, so that no request waits for that."""

    def __init__(
        self,
        decoder: Model,
        kv_cache: list[Any],
        max_rows: int,
        max_spans: int,
        kernels: AsyncKernels,
        table: RequestTable,
    ) -> None:
        super().__init__(decoder, kv_cache, max_rows, max_spans, copy=True)
        self.kernels = kernels
        self.table = table
        self._last_spans: tuple[list[RelativeSpan], list[TokenSpan]] = [], []
        self._pad_and_upload_inputs(0, self._max_rows)
        sizes = {kernels.padded_num_rows(num_rows) for num_rows in range(1, self._max_rows + 1)}
        for size in sorted(sizes, reverse=True):  # the smaller ones fit in the scratch memory that the largest leaves
            self.decoder.compute_logits(self._captured_forward(size).hidden_states)

    def launch(
        self,
        relative_spans: list[RelativeSpan],
        spans: list[TokenSpan],
        before_pass: BeforePass | None = None,
        keeps_tables: bool = False,
    ) -> Tensor:
        """Queue one forward pass. Returns the logits of all spans in that order, as `[total, vocab_size]`.

        `keeps_tables` says that the spans have the pages and states of the last pass's first spans.
        """
        return self.prepare(relative_spans, spans, keeps_tables)(before_pass)

    def prepare(
        self, relative_spans: list[RelativeSpan], spans: list[TokenSpan], keeps_tables: bool = False
    ) -> Callable[..., Tensor]:
        """The host's part of `launch`, which queues only the inputs. The result does the rest."""
        num_relative_rows, num_logits = self._write_relative_spans(relative_spans) if relative_spans else (0, 0)
        num_rows, num_logits = self._write_spans(spans, len(relative_spans), num_relative_rows, num_logits)
        num_padded_rows = self.kernels.padded_num_rows(num_rows)
        self._host_inputs[_SLOTS, num_relative_rows:num_rows] = -1
        self._pad_and_upload_inputs(num_rows, num_padded_rows)

        all_spans: list[RelativeSpan | TokenSpan] = [*relative_spans, *spans]
        num_spans = len(all_spans)
        for table, width in [] if keeps_tables else self._write_tables(all_spans):
            self._upload(table.array[:num_spans, :width], table.tensor[:num_spans, :width])
        token_ids, positions, _, _, slots = self._inputs[:, :num_rows].unbind()
        self.kernels.resolve_inputs(self.table, slots, token_ids, positions, self.vocab_size)
        self._last_spans = relative_spans, spans
        return partial(self._run, num_rows, num_padded_rows, num_logits)

    def mark_computed(self) -> None:
        """As `ModelRunner.mark_computed`, once the accept kernel is queued. Only the device knows its outcome."""
        if not (self.decoder.draft_head and self._last_context):
            return
        # A decoding sequence is computed up to its slot's last token, whose position `resolve_inputs` adds.
        relative_spans, spans = self._last_spans
        columns = [(span.slot, 0, span.position_shift) for span in relative_spans]
        columns += [(-1, 0, span.start + len(span.token_ids)) for span in spans]
        slots, offsets, lengths = self.kernels.upload(np.array(columns, np.int32).T.copy())
        self.kernels.resolve_inputs(self.table, slots, offsets, lengths, self.vocab_size)
        self.decoder.draft_head.mark_computed(self._last_context, lengths)

    def _write_relative_spans(self, spans: list[RelativeSpan]) -> tuple[int, int]:
        """As `_write_spans`, with offsets in place of token ids, as `AsyncKernels.resolve_inputs` wants them."""
        *columns, _, _, _ = zip(*spans, strict=True)
        span_slots, first_offsets, span_rows, span_logits, position_shifts = np.array(columns, np.int32)
        if columns[2] == columns[3] == (1,) * len(spans):  # as in plain decoding and most draft passes
            indices = np.arange(len(spans))
            self._host_inputs[:, : len(spans)] = (
                first_offsets,
                first_offsets + position_shifts,
                indices,
                indices,
                span_slots,
            )
            return len(spans), len(spans)
        span_indices = np.arange(len(spans)).repeat(span_rows)
        num_rows = len(span_indices)
        rows_to_end = span_rows.cumsum()[span_indices] - np.arange(num_rows)  # 1 for a span's last row
        rows_with_logits = (rows_to_end <= span_logits[span_indices]).nonzero()[0]

        offsets, positions, sequence_indices, logits_indices, slots = self._host_inputs[:, :num_rows]
        offsets[:] = (first_offsets + span_rows)[span_indices] - rows_to_end
        positions[:] = offsets + position_shifts[span_indices]
        sequence_indices[:] = span_indices
        logits_indices[: len(rows_with_logits)] = rows_with_logits
        slots[:] = span_slots[span_indices]
        return num_rows, len(rows_with_logits)

    def _pad_and_upload_inputs(self, num_rows: int, num_padded_rows: int) -> None:
        padding = self._host_inputs[:, num_rows:num_padded_rows]
        padding[_TOKEN_IDS] = 0
        padding[_POSITIONS] = -1
        padding[_SEQUENCE_INDICES] = -1
        self._upload(self._host_inputs, self._inputs)

    def _upload(self, array: NDArray[np.int32], target: Tensor) -> None:
        target.copy_(self.kernels.upload(array))


Runner: TypeAlias = ModelRunner | AsyncModelRunner
