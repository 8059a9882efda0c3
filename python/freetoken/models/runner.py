"""Runs a decoder on spans of tokens. It owns the KV cache and the fixed buffers that make a step replayable."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.interface import PAGE_SIZE, Batch
from freetoken.models.decoder import Decoder


class Span(NamedTuple):
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    tokens: list[int]
    start: int  # the position of the first
    pages: list[int]  # the whole sequence's
    logits: int  # how many of the last tokens need logits


class Runner:
    def __init__(self, decoder: Decoder, pages: int, context: int, max_rows: int) -> None:
        self._decoder = decoder
        self._cache = decoder.new_cache(pages)
        self._activations = decoder.new_activations(max_rows)
        indices = partial(torch.zeros, dtype=torch.int32, device=decoder.kernels.device)
        self._rows = indices(3, max_rows)  # tokens, positions, sequences
        self._page_table = indices(max_rows, math.ceil(context / PAGE_SIZE))
        self._steps: dict[int, Callable[[], None]] = {}  # by number of rows

    def __call__(self, spans: list[Span]) -> list[Tensor]:
        """One forward pass. Returns `[span.logits, vocabulary]` for each span."""
        rows = [
            (token, position, sequence)
            for sequence, span in enumerate(spans)
            for position, token in enumerate(span.tokens, span.start)
        ]
        self._rows[:, : len(rows)] = torch.tensor(rows).T
        for sequence, span in enumerate(spans):
            self._page_table[sequence, : len(span.pages)] = torch.tensor(span.pages)
        self._step(len(rows))()

        ends = accumulate(len(span.tokens) for span in spans)
        wanted = [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.logits, end)]
        logits = self._decoder.logits(self._activations.normed[wanted])
        return list(logits.split([span.logits for span in spans]))

    def _step(self, rows: int) -> Callable[[], None]:
        if rows not in self._steps:
            tokens, positions, sequences = self._rows[:, :rows]
            batch = Batch(tokens, positions, sequences, self._page_table)
            forward = partial(self._decoder.forward, batch, self._cache, self._activations.first(rows))
            self._steps[rows] = self._decoder.kernels.capture(forward)
        return self._steps[rows]
