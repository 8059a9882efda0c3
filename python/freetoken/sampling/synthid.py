"""SynthID text watermarking (Dathathri et al., 2024), with the g-values of transformers on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np
import torch
from msgspec import Meta
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels.interface import Kernels
from freetoken.runtime.files import read_json
from freetoken.sampling.processors import LogitsProcessor

_MULTIPLIER = 6364136223846793005
_Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class WatermarkConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of transformers' SynthIDTextWatermarkingConfig."""

    ngram_len: Annotated[int, Meta(ge=2, le=1024)]
    keys: Annotated[list[_Int64], Meta(min_length=1)]
    context_history_size: Annotated[int, Meta(ge=0)] = 1024
    sampling_table_seed: _Int64 = 0
    sampling_table_size: Annotated[int, Meta(ge=2, le=2**24)] = 2**16
    skip_first_ngram_calls: bool = False
    debug_mode: Literal[False] = False

    def __repr__(self) -> str:
        return "WatermarkConfig(...)"  # the keys are secret


def _absorb(hashes: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.int64]:
    return (hashes + values) * _MULTIPLIER + 1  # wraps at 64 bits


class Watermark:
    def __init__(self, config: WatermarkConfig) -> None:
        self.config = config
        generator = torch.Generator().manual_seed(config.sampling_table_seed)
        self.table = torch.randint(0, 2, (config.sampling_table_size,), generator=generator).to(torch.uint8).numpy()
        self._keys = np.array(config.keys, np.int64)

    @classmethod
    def load(cls, path: Path) -> "Watermark":
        return cls(read_json(path, WatermarkConfig))

    def g_values(self, contexts: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.uint8]:
        """`[keys, tokens]` bits, for tokens that each follow their row of `contexts`, or all follow its one row."""
        return self.table[self._slots(contexts, tokens)]

    def processor(self, vocab_size: int, kernels: Kernels) -> LogitsProcessor:
        size, vocabulary = len(self.table), np.arange(vocab_size)
        # A slot is (token * multiplier² + a constant) mod size. If size is a power of two, wrapping does not disturb
        # that and the factor has an inverse, so the whole vocabulary's bits are a slice of the table reordered once.
        sliceable = size.bit_count() == 1
        if sliceable:
            step = _MULTIPLIER**2 % size
            slices = sliding_window_view(self.table[np.arange(size + vocab_size) * step % size], vocab_size)
            inverse = pow(step, -1, size)

        def process(logits: Tensor, reply: Sequence[int]) -> Tensor:
            context = self._fresh_context(reply)
            if context is None:
                return logits
            if sliceable:
                bits = slices[self._slots(context, vocabulary[:1])[:, 0] * inverse % size]
            else:
                bits = self.g_values(context, vocabulary)
            return kernels.tournament(logits, torch.from_numpy(bits).to(kernels.device, non_blocking=True))

        return process

    def _slots(self, contexts: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        hashes = np.ones(len(contexts), np.int64)
        for column in contexts.T:
            hashes = _absorb(hashes, column)
        return _absorb(_absorb(hashes, tokens), self._keys[:, None]) % len(self.table)

    def _fresh_context(self, reply: Sequence[int]) -> NDArray[np.int64] | None:
        """The next token's context as one row, or None if it goes unmarked. Before the reply there are zeros."""
        width = self.config.ngram_len - 1
        first_marked = width if self.config.skip_first_ngram_calls else 0
        if len(reply) < first_marked:
            return None
        oldest = max(first_marked, len(reply) - self.config.context_history_size)
        contexts = sliding_window_view(np.array([0] * width + list(reply), np.int64)[oldest:], width)
        return None if (contexts[:-1] == contexts[-1]).all(axis=1).any() else contexts[-1:]
