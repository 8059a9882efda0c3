"""The kernels that a back end provides. `reference.py` implements each one in plain torch, and defines its meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from freetoken.kernels.lazy_matrix import Weights
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat
from freetoken.kv_cache import MAX_RECURRENT_DRAFT_TOKENS

# In a matrix that stacks experts, each expert's outputs are padded to a multiple of this.
EXPERT_ALIGN = 128
# The sliding window of a layer with full attention.
NO_WINDOW = 1 << 30
# A grammar's mask raises -inf to this, for the tokens that it allows.
LOWEST_FINITE_LOGIT = -1e30
# Of the linear congruential hash from which SynthID's g-values come.
SYNTHID_MULTIPLIER = 6364136223846793005

# Of a recurrent layer's causal convolution. A shorter one is padded with zeros.
CONV_SIZE = 4
# The inputs that a recurrent layer keeps for a sequence: the convolution's history, the last step's rows, which its
# state has yet to take in, and the rows of this step's draft passes.
RING_SIZE = 36
assert RING_SIZE >= CONV_SIZE - 1 + 2 * (1 + MAX_RECURRENT_DRAFT_TOKENS)

# Opaque handles to a packed weight matrix and to one layer's KV cache. Each back end chooses its own layout.
Matrix: TypeAlias = Any
KvLayer: TypeAlias = Any


def kv_bytes_per_head(head_dim: int, dtype: torch.dtype) -> int:
    """Of one token's key, and likewise of its value. In int8 each has a float32 scale."""
    return head_dim * dtype.itemsize + (4 if dtype == torch.int8 else 0)


@dataclass(frozen=True)
class ForwardBatch:
    """The input of one forward pass: one row per token, with all sequences flattened together. All tensors are int32.

    A sequence's rows are adjacent and in order of position. For `attention`, they may share one. Padding rows,
    which fill the batch up to `Kernels.padded_num_rows`, have position and sequence -1 and write nothing to the cache.
    """

    tokens: Tensor  # [num_rows]
    positions: Tensor  # [num_rows]
    sequences: Tensor  # [num_rows], each an index into page_table
    page_table: Tensor  # [max_sequences, max_pages]


class Activation(NamedTuple):
    """A gated activation: `gate * sigmoid(gate * (linear + cubic * gate**2)) * (up + up_offset)`.

    The defaults give SwiGLU.
    """

    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # first the gate is clamped to at most this, and `up` to this magnitude
    up_offset: float = 0.0
    is_sigmoid: bool = False  # whether the leading `gate` is left out


SILU = Activation()
# GELU's tanh form is x * (1 + tanh(y)) / 2 with y = sqrt(2 / pi) * (x + 0.044715 * x**3), which is x * sigmoid(2 * y).
GELU = Activation(linear=1.59576912, cubic=0.0713548163)
SIGMOID = Activation(is_sigmoid=True)


class DeltaNetShape(NamedTuple):
    """A row of a Gated DeltaNet's inputs is its query heads, key heads and value heads, then `b` and `a`."""

    num_key_heads: int  # there are as many query heads
    num_value_heads: int  # each has a state, and a `b` and an `a`
    key_dim: int
    value_dim: int

    @property
    def conv_width(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        return self.conv_width + 2 * self.num_value_heads

    @property
    def slot_bytes(self) -> int:
        """Of a `RecurrentCache`."""
        return 4 * (self.num_value_heads * self.key_dim * self.value_dim + RING_SIZE * self.input_width + 1)


class DeltaNetWeights(NamedTuple):
    conv: Tensor  # [CONV_SIZE, conv_width], the oldest input's weights first
    decay_rates: Tensor  # [num_value_heads]: exp(A_log)
    dt_bias: Tensor  # [num_value_heads]


class RecurrentCache(NamedTuple):
    """One recurrent layer's slots, for running sequences and for snapshots. All back ends share this layout."""

    states: Tensor  # float32 [num_slots, num_value_heads, key_dim, value_dim]
    positions: Tensor  # int32 [num_slots]: how many tokens each state has taken in
    ring: Tensor  # float32 [num_slots, RING_SIZE, input_width]: the inputs at position p are at p % RING_SIZE

    @classmethod
    def allocate(cls, num_slots: int, shape: DeltaNetShape, device: torch.device) -> "RecurrentCache":
        state_shape = (shape.num_value_heads, shape.key_dim, shape.value_dim)
        return cls(
            states=torch.empty(num_slots, *state_shape, dtype=torch.float32, device=device),
            positions=torch.zeros(num_slots, dtype=torch.int32, device=device),
            ring=torch.empty(num_slots, RING_SIZE, shape.input_width, dtype=torch.float32, device=device),
        )

    @property
    def shape(self) -> DeltaNetShape:
        _, num_value_heads, key_dim, value_dim = self.states.shape
        num_key_heads = (self.ring.shape[2] - num_value_heads * (value_dim + 2)) // (2 * key_dim)
        return DeltaNetShape(num_key_heads, num_value_heads, key_dim, value_dim)

    def copy_slot(self, source: int, target: int) -> None:
        for tensor in self:
            tensor[target].copy_(tensor[source])


class RowSamplingParams(NamedTuple):
    """The sampling parameters that the sampling kernel applies itself. The defaults leave the logits unchanged."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def apply(self, logits: Tensor, truncate: Callable[[Tensor, int, float, float], Tensor]) -> Tensor:
        """Apply the temperature and then the truncation. `truncate` is a back end's `SyncKernels.truncate`."""
        if self.temperature != 1:
            logits = logits / self.temperature
        if self.top_k > 0 or self.top_p < 1 or self.min_p > 0:
            logits = truncate(logits, self.top_k, self.top_p, self.min_p)
        return logits


class RowToSample(NamedTuple):
    """One row of input to `SyncKernels.sample`."""

    logits: Tensor  # [vocab_size]
    noise_key: int | None = None  # the 64-bit seed of the Gumbel noise, or None for greedy sampling
    params: RowSamplingParams = RowSamplingParams()
    max_margin: float = 0.0  # caps `SampledToken.margin`, so that a kernel can skip tokens; 0 if it is not needed


class SampledToken(NamedTuple):
    token: int  # -1 if the row is invalid (see `SyncKernels`)
    margin: float  # the top-2 margin: the best score minus the second best, at most `RowToSample.max_margin`


class Kernels(Protocol):
    """A back end's model kernels. It samples as either `SyncKernels`, below, or `AsyncKernels`, in `step.py`.

    Activations are `[num_rows, width]` tensors, in float32 or in `operand_dtype`. They are contiguous, unless a kernel
    says that it takes a slice of columns. Model kernels write into their arguments and allocate nothing that outlives
    the call, so that `capture` can replay them.
    """

    name: str
    device: torch.device
    # Whether a row's results are the same, bit for bit, whatever else is in the batch.
    batch_invariant: bool

    def quantize(self, weights: Tensor, weight_format: WeightFormat) -> Quantized:
        """Round finite `[num_outputs, num_inputs]` weights, on this device, to a format of `models/recipes.py`."""

    def pack(self, *parts: Weights, input_orders: Tensor | None = None) -> Matrix:
        """Copy weights into the back end's layout, without loss.

        The parts are `[num_outputs, num_inputs]`, of one format and dtype, and are concatenated along their outputs.
        `input_orders` is int32 `[1, num_inputs]`, or has a row for each expert: see `LazyMatrix.input_order`. The
        kernels then act as if the columns were in order.
        """

    def new_kv_layer(self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvLayer:
        """Allocate one layer's paged KV cache.

        In `torch.int8`, each head of each token's key and value is rounded on its own, with the scale `max(abs) / 127`.
        Keys first go through `hadamard_transform`. A head with an element that is not finite gets the scale NaN.
        Attention reads only rounded values, a row's own included, so the batch and the chunks still change no bit.
        """

    def copy_page(self, cache: KvLayer, source: int, target: int) -> None:
        """Copy the keys and values of page `source` to page `target`."""

    def operand_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        """The dtype in which to store activations that only a matmul will read."""

    def padded_num_rows(self, num_rows: int) -> int:
        """The batch size to which `num_rows` is padded, so that only a few sizes need to be captured."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Record `step`, as a CUDA graph does, and return a function that replays it.

        `step` must do nothing but call model kernels, on tensors whose addresses do not change. Capturing may run it.
        """

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor) -> None:
        """`out = table[tokens]`."""

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool = False) -> None:
        """`out = x @ matrix.T`, or `out += x @ matrix.T` if `accumulate`.

        `x` may be rounded to the dtype of the weights, or to 8 bits if they are quantized. `out` may be a slice of
        columns.
        """

    def matmul_glu(self, x: Tensor, matrix: Matrix, gate_up: Tensor, out: Tensor, activation: Activation) -> None:
        """`matmul` into `gate_up`, and then `glu` of its two halves into `out`, with the bits that those give."""

    def refine_top_logits(self, x: Tensor, matrix: Matrix, count: int, out: Tensor) -> None:
        """Given an approximation of `x @ matrix.T` in `out`, recompute at least each row's `count` highest values.

        A self-draft uses this: `out` comes from its 4-bit LM head, and `matrix` is the target's.

        A row that holds a NaN still holds one afterwards, and may be left unrefined.
        """

    def copy(self, x: Tensor, out: Tensor) -> None:
        """`out = x`. Either may be a slice of columns, and either may be an operand."""

    def cache_hidden_states(self, hidden: Tensor, batch: ForwardBatch, lengths: Tensor, page_states: Tensor) -> None:
        """Keep, for each page that the batch's rows are in, the hidden state of its last computed token.

        `page_states` is float32 `[num_pages, width]`. `lengths` is int32 `[num_sequences]`: the tokens of each sequence
        that are now computed. Rows from that position on were rejected, and are ignored.
        """

    def previous_hidden_states(self, hidden: Tensor, batch: ForwardBatch, page_states: Tensor, out: Tensor) -> None:
        """`out[row]` is the hidden state of the position before the row's, or zero at position 0 and in padding.

        That is `hidden[row - 1]`, except in a sequence's first row, where it is what `cache_hidden_states` kept.
        `out` must not be `hidden`.
        """

    def affine(self, x: Tensor, scale: float, bias: Tensor) -> None:
        """`x = x * scale + bias`, in place."""

    def indexed_affine(self, x: Tensor, indices: Tensor, scales: Tensor | None, biases: Tensor | None) -> None:
        """`x[row] = x[row] * scales[indices[row]] + biases[indices[row]]`, in place. `x` may be a slice of columns.

        `indices` is int32 `[num_rows]`, such as positions or experts. A padding row's is -1, and it is left alone.
        """

    def softcap(self, x: Tensor, cap: float) -> None:
        """`x = cap * tanh(x / cap)`, in place."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        """`out = RMSNorm(x) * weight`, or `out += RMSNorm(x) * weight` if `accumulate`."""

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        """RMSNorm, in place, of each of a row's first `len(weights)` heads. `weights` is `[num_heads, head_dim]`."""

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        """`out = activation(gate, up)`. The inputs may be slices of columns. No clamp hides a NaN."""

    def rope(self, queries: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        """RoPE as in `rope_and_cache`, for a layer that has queries alone."""

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch, cache: KvLayer) -> None:
        """Apply NeoX-style RoPE to the queries in place, and write the rotated keys and the values to the cache.

        `qkv` is `[num_rows, (num_heads + 2 * num_kv_heads) * head_dim]`. `cos_sin` is `[max_positions, head_dim]`,
        where a row is the position's cosines followed by its sines. The keys in `qkv` may be overwritten.
        `num_heads` may be 0.
        """

    def attention(
        self,
        qkv: Tensor,
        batch: ForwardBatch,
        cache: KvLayer,
        scale: float,
        out: Tensor,
        window: int = NO_WINDOW,
        sinks: Tensor | None = None,
        skips_first_key: bool = False,
        window_ends: Tensor | None = None,
    ) -> None:
        """Causal paged attention: each row attends to the last `window` positions up to and including its own.

        Only the queries are read from `qkv`, which need have nothing else, so `rope_and_cache` must run first. `out` is
        `[num_rows, num_heads * head_dim]`. `sinks` is `[num_heads]`: a score that joins each softmax and has no value.

        The page table's entries before a window may name any page. With `skips_first_key`, only the row at position 0
        attends to that position: a draft head whose entries are stored one position late has none there.

        With `window_ends`, int32 `[num_rows]`, a row attends to the `window` positions up to its entry, and to all from
        there to its own. An entry lies between -1 and its row's position, and a sequence's entries never decrease.
        """

    def gated_delta_rule(
        self,
        inputs: Tensor,
        weights: DeltaNetWeights,
        batch: ForwardBatch,
        state_table: Tensor,
        cache: RecurrentCache,
        out: Tensor,
    ) -> None:
        """Gated DeltaNet's convolution and recurrence, a token at a time, so that no chunk size affects the bits.

        `inputs` is `[num_rows, input_width]`, perhaps a slice of columns. `state_table` is int32 `[max_sequences, 4]`,
        with a `kv_cache.sequence.StateSpan` in each row. `out` is float32 `[num_rows, num_value_heads * value_dim]`.

        A sequence's stored state may be behind its first row, and catches up on the inputs in its ring. It is stored
        again only as far as `num_committed_rows`. Later rows, which are drafts, leave nothing but their inputs in the
        ring, so a rejection undoes nothing. A sequence that starts at position 0 starts from a state of zeros.

        The output is zero for a row that the stored state has passed. Only a draft model ever has such a row.
        """

    def topk_softmax(self, router_logits: Tensor, renormalize: bool, topk_ids: Tensor, topk_weights: Tensor) -> None:
        """MoE routing: write each row's top experts, best first, and their softmax weights.

        `router_logits` is `[num_rows, num_experts]`. `topk_ids` (int32) and `topk_weights` are `[num_rows, top_k]`.
        Ties go to the lowest id. With `renormalize`, a row's weights sum to 1. A NaN or +inf among a row's logits
        makes its weights NaN, and its ids are still valid and distinct.
        """

    def moe_matmul(self, x: Tensor, matrix: Matrix, topk_ids: Tensor, out: Tensor) -> None:
        """Multiply each row by each of its experts, which `matrix` stacks (see `EXPERT_ALIGN`).

        `out` has `num_rows * top_k` rows, one per element of `topk_ids`, and may be a slice of columns. `x` has either
        as many rows, or `num_rows`.
        """

    def moe_sum(self, x: Tensor, topk_weights: Tensor, out: Tensor, accumulate: bool = True) -> None:
        """Add to each row of `out`, or without `accumulate` to zero, the weighted sum of its `top_k` rows of `x`."""


def unfused_matmul_glu(
    kernels: Kernels, x: Tensor, matrix: Matrix, gate_up: Tensor, out: Tensor, activation: Activation
) -> None:
    """`Kernels.matmul_glu`, for a back end that has no such kernel."""
    kernels.matmul(x, matrix, gate_up)
    kernels.glu(gate_up[:, : out.shape[1]], gate_up[:, out.shape[1] :], out, activation)


class SyncKernels(Kernels, Protocol):
    """A back end whose results the host reads as it goes, so that it can sample a row only once that is needed.

    `logits` is always one float32 row, `[vocab_size]`. A row is invalid if its maximum is not finite: it holds a NaN
    or +inf anywhere, or nothing but -inf. No kernel raises on an invalid row or makes it valid.
    """

    asynchronous: Literal[False]

    def log_softmax(self, logits: Tensor) -> Tensor:
        """The row's log-probabilities, which are all NaN if the row is invalid."""

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        """The ids of the `count` highest logits, best first. Ties go to the lowest id, and NaN ranks highest."""

    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
        """A copy of the row, with -inf for the tokens that top-k, top-p and min-p drop, applied in that order.

        Tokens that tie with the last one kept are kept too.
        """

    def synthid_tournament(self, logits: Tensor, g_values: Tensor) -> Tensor:
        """The log-probabilities of SynthID's tournament sampling, which are all NaN if the row is invalid.

        `g_values` is uint8 `[num_rounds, vocab_size]`: each token's score, 0 or 1, in each round.
        """

    def sample(self, row: RowToSample) -> SampledToken:
        """Apply the row's parameters, add its Gumbel noise, and take the argmax.

        By the Gumbel-max trick, that is a sample from the softmax. Ties go to the lowest id, and an invalid row gives
        token -1.
        """
