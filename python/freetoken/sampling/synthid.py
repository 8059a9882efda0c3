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

from freetoken.kernels.interface import SYNTHID_MULTIPLIER, SyncKernels
from freetoken.kernels.step import DeviceWatermark
from freetoken.runtime.files import read_json
from freetoken.sampling.processors import LogitsProcessor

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


def _hash_step(hashes: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.int64]:
    return (hashes + values) * SYNTHID_MULTIPLIER + 1  # wraps at 64 bits


class Watermark:
    def __init__(self, config: WatermarkConfig) -> None:
        self.config = config
        generator = torch.Generator().manual_seed(config.sampling_table_seed)
        self.table = torch.randint(0, 2, (config.sampling_table_size,), generator=generator).to(torch.uint8).numpy()
        self._keys = np.array(config.keys, np.int64)
        self._context_len = config.ngram_len - 1
        self._first_marked = self._context_len if config.skip_first_ngram_calls else 0  # index in the output

    @classmethod
    def load(cls, path: Path) -> "Watermark":
        return cls(read_json(path, WatermarkConfig))

    def g_values(self, contexts: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.uint8]:
        """`[keys, tokens]` bits, for tokens that each follow their row of `contexts`, or all follow its one row."""
        return self.table[self._table_indices(contexts, tokens)]

    def to_device(self, device: torch.device) -> DeviceWatermark:
        keys, g_table = (torch.from_numpy(array).to(device) for array in (self._keys, self.table))
        return DeviceWatermark(keys, g_table, self._context_len, self.config.context_history_size, self._first_marked)

    def processor(self, vocab_size: int, kernels: SyncKernels) -> LogitsProcessor:
        table_size = len(self.table)
        vocabulary = np.arange(vocab_size)
        # A token's table index is (token * multiplier² + a constant) mod table_size. If the size is a power of two,
        # 64-bit wrapping does not disturb that and the factor has an inverse. The g-values of the whole vocabulary
        # are then one slice of a table that is reordered once, here, instead of a hash for each token in each step.
        sliceable = table_size.bit_count() == 1
        if sliceable:
            stride = SYNTHID_MULTIPLIER**2 % table_size
            inverse = pow(stride, -1, table_size)
            reordered = self.table[np.arange(table_size + vocab_size) * stride % table_size]
            slices = sliding_window_view(reordered, vocab_size)

        def process(logits: Tensor, output_ids: Sequence[int], draft_ids: Sequence[int]) -> Tensor:
            context = self._unseen_context(output_ids, draft_ids)
            if context is None:
                return logits
            if sliceable:
                g_values = slices[self._table_indices(context, vocabulary[:1])[:, 0] * inverse % table_size]
            else:
                g_values = self.g_values(context, vocabulary)
            return kernels.synthid_tournament(logits, torch.from_numpy(g_values).to(kernels.device, non_blocking=True))

        return process

    def _table_indices(self, contexts: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        hashes = np.ones(len(contexts), np.int64)
        for column in contexts.T:
            hashes = _hash_step(hashes, column)
        return _hash_step(_hash_step(hashes, tokens), self._keys[:, None]) % len(self.table)

    def _unseen_context(self, output_ids: Sequence[int], draft_ids: Sequence[int]) -> NDArray[np.int64] | None:
        """The next token's context as one row, or None if it goes unmarked. The output is padded with zeros."""
        context_len = self._context_len
        index = len(output_ids) + len(draft_ids)
        if index < self._first_marked:
            return None
        num_contexts = 1 + min(index - self._first_marked, self.config.context_history_size)
        num_tokens = num_contexts + context_len - 1
        recent_ids = [*[0] * context_len, *output_ids[-num_tokens:], *draft_ids][-num_tokens:]
        contexts = sliding_window_view(np.array(recent_ids, np.int64), context_len)
        was_seen = (contexts[:-1] == contexts[-1]).all(axis=1).any()
        return None if was_seen else contexts[-1:]
