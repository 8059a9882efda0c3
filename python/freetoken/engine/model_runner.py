"""Runs a decoder on spans of tokens. It owns the fixed buffers that make a step replayable."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch, Kernels, KvLayer
from freetoken.kv_cache import PAGE_SIZE
from freetoken.models.decoder import Decoder


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    tokens: list[int]
    start: int  # the position of the first
    pages: list[int]  # the whole sequence's
    logits: int  # how many of the last tokens need logits


class _Indices:
    """A fixed int32 buffer on the device, filled through NumPy.

    A step evicts everything from the processor's caches, and after that a torch call costs several NumPy ones.
    """

    def __init__(self, kernels: Kernels, *shape: int) -> None:
        self._shared = kernels.device.type == "cpu" and not kernels.asynchronous
        self.array = np.zeros(shape, np.int32)
        self.tensor = torch.from_numpy(self.array).to(kernels.device, copy=not self._shared)

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        """The array is not pinned, so it has been read by the time that this returns."""
        if not self._shared:
            self.tensor[:rows, :columns].copy_(torch.from_numpy(self.array[:rows, :columns]), non_blocking=True)


class Runner:
    def __init__(self, decoder: Decoder, cache: list[KvLayer], max_rows: int) -> None:
        self.decoder = decoder
        self.cache = cache
        kernels = decoder.kernels
        max_rows = kernels.bucket(max_rows)
        self._activations = decoder.new_activations(max_rows)
        self._rows = _Indices(kernels, 4, max_rows)  # tokens, positions, sequences, and which need logits
        self._page_table = _Indices(kernels, max_rows, math.ceil(decoder.context / PAGE_SIZE))
        self._steps: dict[int, tuple[Callable[[], None], Tensor]] = {}  # by bucket
        if kernels.asynchronous:
            self._prepare(max_rows)

    def __call__(self, spans: list[Span]) -> list[Tensor]:
        """One forward pass. Returns `[span.logits, vocabulary]` for each span."""
        (tokens, positions, sequences, wanted), rows, count = self._rows.array, 0, 0
        for sequence, span in enumerate(spans):
            first, rows = rows, rows + len(span.tokens)
            tokens[first:rows] = span.tokens
            positions[first:rows] = range(span.start, span.start + len(span.tokens))
            sequences[first:rows] = sequence
            self._page_table.array[sequence, : len(span.pages)] = span.pages
            wanted[count : count + span.logits] = range(rows - span.logits, rows)
            count += span.logits
        bucket = self.decoder.kernels.bucket(rows)
        self._pad(rows, bucket)
        self._page_table.upload(len(spans), max(len(span.pages) for span in spans))

        forward, states = self._step(bucket)
        forward()
        if count < bucket:
            states = states[:rows] if count == rows else states.index_select(0, self._rows.tensor[3, :count])
        logits = self.decoder.logits(states)
        return [logits] if len(spans) == 1 else list(logits.split([span.logits for span in spans]))

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.cache:
            self.decoder.kernels.copy_page(layer, source, target)

    def _pad(self, rows: int, bucket: int) -> None:
        if rows < bucket:
            self._rows.array[0, rows:bucket] = 0
            self._rows.array[1:3, rows:bucket] = -1
        self._rows.upload()

    def _prepare(self, max_rows: int) -> None:
        """Compile and capture now, on nothing but padding, so that no request waits for it."""
        self._pad(0, max_rows)
        # The largest comes first, and the others fit in the scratch memory that it leaves.
        for bucket in sorted(set(map(self.decoder.kernels.bucket, range(1, max_rows + 1))), reverse=True):
            self.decoder.logits(self._step(bucket)[1])

    def _step(self, rows: int) -> tuple[Callable[[], None], Tensor]:
        """The forward pass over so many rows, and where it leaves their states."""
        if rows not in self._steps:
            tokens, positions, sequences = self._rows.tensor[:3, :rows]
            batch, x = (
                ForwardBatch(tokens, positions, sequences, self._page_table.tensor),
                self._activations.first(rows),
            )
            self._steps[rows] = (
                self.decoder.kernels.capture(partial(self.decoder.forward, batch, self.cache, x)),
                x.normed,
            )
        return self._steps[rows]
