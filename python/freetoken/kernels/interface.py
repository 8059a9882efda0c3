"""What a back end provides. `reference.py` is the same in plain torch, and the one to read for meaning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

GROUP_SIZE = 32  # neighbouring inputs that share a scale in a quantized matrix
EXPERT_ALIGN = 128  # in a matrix that stacks experts, each is padded to a multiple of so many outputs
NO_WINDOW = 1 << 30

# Each back end lays these out as it likes, and only its kernels look inside.
Matrix: TypeAlias = Any
KvLayer: TypeAlias = Any


@dataclass(frozen=True)
class ForwardBatch:
    """The rows of one step, flat, as int32. A sequence's rows are neighbours, in order of position.

    Rows that only fill a `bucket` have position and sequence -1. They leave the cache alone.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    sequences: Tensor  # [rows], each a row of page_table
    page_table: Tensor  # [sequences, pages]


class RowSamplingParams(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def apply(self, logits: Tensor, truncate: Callable[[Tensor, int, float, float], Tensor]) -> Tensor:
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.top_k > 0 or self.top_p < 1 or self.min_p > 0:
            logits = truncate(logits, self.top_k, self.top_p, self.min_p)
        return logits


class RowToSample(NamedTuple):
    """How to take a token from a row: shape it, add the Gumbel noise of a 64-bit `key`, and take the highest."""

    logits: Tensor
    noise_key: int | None = None
    params: RowSamplingParams = RowSamplingParams()
    max_margin: float = 0.0  # a lead need not be measured beyond this


class SampledToken(NamedTuple):
    token: int  # -1 if the highest is not finite; of equals, the lowest id
    margin: float  # over the next


class Kernels(Protocol):
    """Activations are contiguous `[rows, width]`, in float32 or `operand_dtype`, and logits are one float32 row.

    Model kernels write into `out` and allocate nothing that outlives them, so that `capture` can replay them.
    """

    name: str
    device: torch.device
    batch_invariant: bool  # whether a row's bits are independent of the rows that ride with it
    asynchronous: bool  # whether calls only queue their work, so that reading a result is a wait worth avoiding

    def pack(self, *parts: Tensor, bits: int | None = None) -> Matrix:
        """A copy of `[outputs, inputs]` weights of one dtype, stacked along their outputs, perhaps in 4 or 8 bits."""

    def new_kv_layer(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> KvLayer: ...

    def copy_page(self, cache: KvLayer, source: int, target: int) -> None: ...

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        """For activations that only a matmul will read."""

    def bucket(self, rows: int) -> int:
        """What a step of so many rows is padded to, so that few sizes need capturing."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """A faster way to call `step`, which must do nothing but call model kernels on tensors that stay put.

        Capturing may run it.
        """

    # Model kernels

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor) -> None: ...

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool = False) -> None:
        """`x @ weights.T`, added to `out` if `accumulate`.

        `x` may be rounded to the dtype of the weights, or to 8 bits if they are quantized.
        """

    def refine_top_logits(self, x: Tensor, matrix: Matrix, count: int, out: Tensor) -> None:
        """`out` is roughly the matmul. Make each row's `count` highest values exact, and perhaps others."""

    def affine(self, x: Tensor, factor: float, bias: Tensor) -> None:
        """`x * factor + bias`, in place."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None: ...

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        """An RMS norm, in place, of as many of each row's heads as `weights` has rows."""

    def glu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        """SiLU of each row's first half, or GELU in its tanh form, times its second half."""

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, batch: ForwardBatch, cache: KvLayer) -> None:
        """Rotate queries and keys in place, then write keys and values to the cache.

        A row of `rotations` is a position's cosines and then its sines, `head_dim` numbers in all.
        """

    def attention(
        self, qkv: Tensor, batch: ForwardBatch, cache: KvLayer, scale: float, out: Tensor, window: int = NO_WINDOW
    ) -> None:
        """Attention of each row's queries over the last `window` keys up to its own, which the cache already holds."""

    def topk_softmax(self, logits: Tensor, normalize: bool, chosen: Tensor, shares: Tensor) -> None:
        """Each row's likeliest experts, in order, and their softmax: over all, or over the chosen if `normalize`.

        `chosen` is int32. Of equals, the lowest comes first.
        """

    def moe_matmul(self, x: Tensor, matrix: Matrix, chosen: Tensor, out: Tensor) -> None:
        """A row of `out` for each element of `chosen`. `x` has as many, or else one for each row of `chosen`."""

    def moe_sum(self, x: Tensor, shares: Tensor, out: Tensor) -> None:
        """Add to each row of `out` its experts' rows of `x`, weighted by their `shares`."""

    # Sampling kernels
    #
    # A row of logits is invalid if its maximum is not finite: it holds a NaN or +inf anywhere, or only -inf. No
    # kernel raises on such a row or makes it valid, and the other rows of the call are unaffected. `sample` gives
    # token -1, `log_softmax` and `tournament` give NaN everywhere, and `top_tokens` ranks NaN first.

    def log_softmax(self, logits: Tensor) -> Tensor: ...

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        """The likeliest tokens, in order. Of equals, the lowest id comes first."""

    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
        """Set to -inf what the three filters drop, in that order. Ties with the last token kept are kept."""

    def tournament(self, logits: Tensor, bits: Tensor) -> Tensor:
        """Log-probabilities of winning a knock-out between samples, in whose round r a token scores `bits[r]`."""

    def sample(self, choices: Sequence[RowToSample]) -> list[SampledToken]:
        """With noise, a pick is a sample from the softmax. All queued work has ended when this returns."""
