"""Runs a decoder on spans of tokens. It owns the fixed buffers that make a step replayable."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.interface import PAGE_SIZE, Batch, KvLayer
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

    def __init__(self, device: torch.device, *shape: int) -> None:
        self._host = torch.zeros(shape, dtype=torch.int32)
        self.array = self._host.numpy()
        self.tensor = self._host.to(device)

    def upload(self) -> None:
        if self.tensor is not self._host:
            self.tensor.copy_(self._host)


class Runner:
    def __init__(self, decoder: Decoder, cache: list[KvLayer], max_rows: int) -> None:
        self.decoder = decoder
        self.cache = cache
        self._activations = decoder.new_activations(max_rows)
        self._rows = _Indices(decoder.kernels.device, 3, max_rows)  # tokens, positions, sequences
        self._page_table = _Indices(decoder.kernels.device, max_rows, math.ceil(decoder.context / PAGE_SIZE))
        self._steps: dict[int, tuple[Callable[[], None], Tensor]] = {}  # by number of rows

    def __call__(self, spans: list[Span]) -> list[Tensor]:
        """One forward pass. Returns `[span.logits, vocabulary]` for each span."""
        (tokens, positions, sequences), rows = self._rows.array, 0
        wanted: list[int] = []
        for sequence, span in enumerate(spans):
            first, rows = rows, rows + len(span.tokens)
            tokens[first:rows] = span.tokens
            positions[first:rows] = range(span.start, span.start + len(span.tokens))
            sequences[first:rows] = sequence
            self._page_table.array[sequence, : len(span.pages)] = span.pages
            wanted += range(rows - span.logits, rows)
        self._rows.upload()
        self._page_table.upload()

        forward, states = self._step(rows)
        forward()
        logits = self.decoder.logits(states if len(wanted) == rows else states[wanted])
        return [logits] if len(spans) == 1 else list(logits.split([span.logits for span in spans]))

    def copy_page(self, source: int, target: int) -> None:
        for layer in self.cache:
            self.decoder.kernels.copy_page(layer, source, target)

    def _step(self, rows: int) -> tuple[Callable[[], None], Tensor]:
        """The forward pass over so many rows, and where it leaves their states."""
        if rows not in self._steps:
            tokens, positions, sequences = self._rows.tensor[:, :rows]
            batch, x = Batch(tokens, positions, sequences, self._page_table.tensor), self._activations.first(rows)
            self._steps[rows] = (
                self.decoder.kernels.capture(partial(self.decoder.forward, batch, self.cache, x)),
                x.normed,
            )
        return self._steps[rows]
