"""The repetition, presence and frequency penalties, as one logits processor with running counts."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freetoken.message import SamplingParams


class Penalties:
    """transformers' repetition penalty over the prompt and the output, then OpenAI's two over the output alone.

    It has an entry for each distinct token so far, so a row's cost does not grow with the length of the output.
    """

    def __init__(self, params: SamplingParams, prompt_ids: Sequence[int]) -> None:
        self._params = params
        self._num_counted = 0  # tokens of the output
        distinct_prompt_ids = list(set(prompt_ids)) if params.repetition_penalty != 1 else []
        self._num_prompt_entries = len(distinct_prompt_ids)  # they come first
        self._entry_by_token = {token: entry for entry, token in enumerate(distinct_prompt_ids)}
        self._counts = [0] * len(distinct_prompt_ids)
        # For each entry, and then room to grow: its token, what divides its logit, and what is added after that.
        self._token_ids = np.array([*distinct_prompt_ids, 0], np.int64)
        self._divisors = np.full(len(self._token_ids), params.repetition_penalty, np.float32)
        self._offsets = np.zeros(len(self._token_ids), np.float32)

    def __call__(self, logits: Tensor, output_ids: Sequence[int], draft_ids: Sequence[int]) -> Tensor:
        self._count(output_ids[self._num_counted :], +1)
        self._num_counted = len(output_ids)
        self._count(draft_ids, +1)
        try:
            # In NumPy, whose calls cost a fraction of torch's on arrays this small.
            return torch.from_numpy(self._apply(logits.numpy(force=True))).to(logits.device)
        finally:
            self._count(draft_ids, -1)

    @np.errstate(all="ignore")  # logits need not be finite, and an extreme penalty may overflow
    def _apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        num_entries = len(self._counts)
        token_ids = self._token_ids[:num_entries]
        divisors = self._divisors[:num_entries]
        scores = logits[token_ids]
        penalized = logits.copy()
        penalized[token_ids] = np.where(scores < 0, scores * divisors, scores / divisors) + self._offsets[:num_entries]
        return penalized

    def _count(self, token_ids: Sequence[int], change: int) -> None:
        params = self._params
        for token in token_ids:
            entry = self._entry_by_token.get(token)
            if entry is None:
                entry = self._add_entry(token)
            self._counts[entry] += change
            count = self._counts[entry]
            self._divisors[entry] = params.repetition_penalty if count or entry < self._num_prompt_entries else 1
            self._offsets[entry] = -params.presence_penalty - params.frequency_penalty * count if count else 0

    def _add_entry(self, token: int) -> int:
        entry = self._entry_by_token[token] = len(self._counts)
        self._counts.append(0)
        if entry == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * entry)
            self._divisors = np.resize(self._divisors, 2 * entry)
            self._offsets = np.resize(self._offsets, 2 * entry)
        self._token_ids[entry] = token
        return entry
