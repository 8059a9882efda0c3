"""A draft head's logits. A full LM head would be most of its pass, so each of these computes less than that."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import Kernels, Matrix
from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.kernels.weight_formats import INT4
from freetoken.models.decoder import NUM_REFINED_LOGITS, Decoder
from freetoken.models.model import new_logits
from freetoken.models.weights import Segment, WeightLoader

_IDS_PER_RANGE = 16384
_NUM_RECENT_TOKENS = 256
# Leaving out a range loses a draft token at each of its tokens, and one is worth about this much of the target's pass.
# It is an estimate, and was not tuned.
_PASSES_SAVED_PER_TOKEN = 2 / 3
_NUM_TYPICAL_RANGES = 3  # for passes that belong to no request, as in profiling


class LmHead:
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self._kernels = kernels
        self._vocab_size = vocab_size

    def expect(self, texts: Iterable[Sequence[int]]) -> None:
        """The passes that follow continue these sequences of tokens."""

    def compute(self, hidden_states: Tensor) -> Tensor:
        """Float32 `[rows, vocab_size]`, under the target's token ids, with -inf for the tokens that it leaves out."""
        raise NotImplementedError

    def _new_logits(self, num_rows: int, width: int) -> Tensor:
        return new_logits(num_rows, width, self._kernels.device)


class CoarseLmHead(LmHead):
    """A 4-bit copy of an LM head, which itself recomputes only each row's highest logits.

    A BPE vocabulary numbers its tokens by frequency, and a text keeps to few ranges of ids: English and code to the
    first ones. So the copy may be cut into ranges, of which a pass computes those that its texts have lately used.
    """

    def __init__(self, loader: WeightLoader, weights: LazyMatrix, exact: Matrix, target_bytes: float | None) -> None:
        """`target_bytes` is what a pass of the target reads, to weigh a range's cost against. None cuts no ranges."""
        super().__init__(loader.packer.kernels, len(weights))
        self._exact = exact
        if loader.packer.recipe:
            weights = loader.packer.quantize(weights, INT4)
        step = _IDS_PER_RANGE if target_bytes else len(weights)
        range_bytes = step * weights.num_inputs * INT4.bits_per_weight / 8
        # Of a text's tokens, for a range to pay: about 1% with 0.8B weights in 16 bits, and 3% with them in 4.
        self._min_range_share = range_bytes / target_bytes / _PASSES_SAVED_PER_TOKEN if target_bytes else 0.0
        self._ranges: list[Segment] = []
        for start in range(0, len(weights), step):
            ids = slice(start, start + step)
            (segment,) = loader.fuse(f"coarse_lm_head.{start}", [weights[ids]], None, may_quantize=False).segments
            self._ranges.append(Segment(segment.matrix, ids))
        self._active_ranges = self._ranges[:_NUM_TYPICAL_RANGES]

    @classmethod
    def of_target(cls, loader: WeightLoader, target: Decoder, target_bytes: float | None) -> "CoarseLmHead":
        weights = target.checkpoint.matrix(target.lm_head_name, target.config.vocab_size, target.config.hidden_size)
        return cls(loader, weights, target.lm_head, target_bytes)

    @classmethod
    def load(
        cls, loader: WeightLoader, name: str, shape: tuple[int, int], target_bytes: float | None
    ) -> "CoarseLmHead":
        return cls(loader, loader.checkpoint.matrix(name, *shape), loader.load_matrix(name, *shape), target_bytes)

    def expect(self, texts: Iterable[Sequence[int]]) -> None:
        if len(self._ranges) == 1:
            return
        is_active = np.arange(len(self._ranges)) == 0
        for token_ids in texts:
            range_indices = np.array(token_ids[-_NUM_RECENT_TOKENS:]) // _IDS_PER_RANGE
            counts = np.bincount(range_indices, minlength=len(self._ranges))
            is_active |= counts >= self._min_range_share * len(range_indices)
        self._active_ranges = [self._ranges[index] for index in is_active.nonzero()[0]]

    def compute(self, hidden_states: Tensor) -> Tensor:
        logits = self._new_logits(len(hidden_states), self._vocab_size)
        if len(self._active_ranges) < len(self._ranges):
            logits.fill_(-torch.inf)
        for matrix, ids in self._active_ranges:
            self._kernels.matmul(hidden_states, matrix, logits[:, ids])
        self._kernels.refine_top_logits(hidden_states, self._exact, NUM_REFINED_LOGITS, logits)
        return logits


class ReducedLmHead(LmHead):
    """One that was trained for the frequent tokens alone. Its output i is the token `i + d2t[i]`."""

    def __init__(self, loader: WeightLoader, hidden_size: int, draft_vocab_size: int, vocab_size: int) -> None:
        super().__init__(loader.packer.kernels, vocab_size)
        self._matrix = loader.load_matrix("lm_head.weight", draft_vocab_size, hidden_size)
        token_ids = torch.arange(draft_vocab_size) + loader.checkpoint.read("d2t", draft_vocab_size).long()
        self._token_ids = checked_token_ids("d2t", token_ids, vocab_size).to(loader.device)

    def compute(self, hidden_states: Tensor) -> Tensor:
        own_logits = self._new_logits(len(hidden_states), len(self._token_ids))
        self._kernels.matmul(hidden_states, self._matrix, own_logits)
        logits = self._new_logits(len(hidden_states), self._vocab_size).fill_(-torch.inf)
        return logits.index_copy_(1, self._token_ids, own_logits)


def checked_token_ids(tensor_name: str, token_ids: Tensor, vocab_size: int) -> Tensor:
    outside = token_ids[(token_ids < 0) | (token_ids >= vocab_size)]
    if len(outside):
        raise StartupError(f"the head's {tensor_name} names token {outside[0]}, but the model has {vocab_size} tokens")
    return token_ids
