"""The self-test at start-up: a back end must agree with the reference, and must be batch-invariant."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import cycle, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.cuda.gpu import describe_gpu
from freetoken.kernels.interface import (
    CONV_SIZE,
    EXPERT_ALIGN,
    GELU,
    NO_WINDOW,
    RING_SIZE,
    SIGMOID,
    Activation,
    DeltaNetShape,
    DeltaNetWeights,
    ForwardBatch,
    Kernels,
    KvLayer,
    Matrix,
    RecurrentCache,
)
from freetoken.kernels.lazy_matrix import LazyMatrix
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kernels.samples import random_matrix
from freetoken.kernels.weight_formats import INT4, INT8, WeightFormat
from freetoken.kv_cache import PAGE_SIZE
from freetoken.kv_cache.sequence import StateSpan

# The largest relative L2 error of a row. It leaves room for the reference's rounding of activations to 8 bits.
_TOLERANCE = 0.04
_ACTIVATIONS = (Activation(1.7, limit=2.0, up_offset=1.0), GELU, SIGMOID)


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    windowed: bool = False
    has_sinks: bool = False


class ModelShape(NamedTuple):
    """The properties of a model that decide which kernel variants get compiled, and so which ones to test."""

    dtype: torch.dtype
    vocab_size: int
    attention: tuple[AttentionShape, ...]  # each distinct one among its layers
    experts: bool = False  # whether any layer is a mixture of experts
    delta_net: DeltaNetShape | None = None
    weight_formats: tuple[WeightFormat, ...] = ()  # the quantized ones among its matrices
    kv_dtype: torch.dtype | None = None  # None for `dtype`


class KernelCheckError(Exception):
    """A back end cannot be trusted on this machine."""


def check_kernels(kernels: Kernels, shape: ModelShape) -> None:
    """Raise `KernelCheckError` unless `kernels` pass on random inputs."""
    reference = ReferenceKernels(kernels.device)
    inputs = _Inputs(kernels.device)

    weight_formats = dict.fromkeys((None, INT8, INT4, *shape.weight_formats))  # a drafter has the first three
    for name, case in _cases(inputs, shape, weight_formats):
        _check_case(name, case, kernels, reference)
    for weight_format in weight_formats:
        _check_refine_top_logits(kernels, reference, inputs, shape.dtype, weight_format)


def _cases(
    inputs: "_Inputs", shape: ModelShape, weight_formats: Iterable[WeightFormat | None]
) -> Iterator[tuple[str, "_Case"]]:
    """One at a time, so that only one case's weights take memory."""
    dtype = shape.dtype
    for each in shape.attention:
        name = "sliding-window attention" if each.windowed else "attention"
        name += f" with {each.heads}/{each.kv_heads} heads of {each.head_dim}{' and sinks' if each.has_sinks else ''}"
        yield name, _AttentionCase(inputs, dtype, shape.kv_dtype or dtype, each)
    if shape.delta_net:
        yield "the gated delta rule", _DeltaNetCase(inputs, shape.delta_net)

    # A matmul's tile depends on how many programs it gives each SM. These two widths reach every tile on any GPU.
    num_sms = describe_gpu(inputs.device).num_sms
    wide, narrow = 64 * num_sms, 16 * num_sms
    yield f"matmul of {dtype} with few outputs", _MatmulCase(inputs, random_matrix(None, narrow, 1024, dtype))
    if shape.experts:
        yield "matmul of a float32 router", _ReorderedMatmulCase(inputs, random_matrix(None, 16, 256, torch.float32))

    for weight_format, activation in zip(weight_formats, cycle(_ACTIVATIONS)):
        name = str(weight_format or dtype)
        yield f"matmul of {name}", _MatmulCase(inputs, random_matrix(weight_format, wide, 1024, dtype))
        if weight_format and weight_format.group_scales not in ("uint6", "int8"):  # which come only in whole blocks
            # A width that is an odd multiple of 64 takes the Triton kernels' shorter K block.
            ragged = random_matrix(weight_format, 80, 192, dtype)
            yield f"matmul of {name} with a ragged width", _ReorderedMatmulCase(inputs, ragged)
        yield f"embedding of {name}, activation or norm", _PointwiseCase(inputs, dtype, weight_format, activation)
        if shape.experts:
            yield f"a mixture of experts of {name}", _MoeCase(inputs, dtype, weight_format)


class _Inputs:
    """Makes test inputs on a device. The random ones are the same on every run and every device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def randn(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=torch.float32).to(self.device)

    def input_orders(self, count: int, num_inputs: int) -> Tensor:
        return torch.stack([torch.randperm(num_inputs, generator=self._generator) for _ in range(count)]).int()

    def int32(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class _Case(ABC):
    """Fixed inputs for some kernels, whose rows can be run as one batch or as several."""

    # Where the rows are cut into batches. Between them, these batches and the whole one reach every tile size of the
    # Triton kernels, and both ways in which those kernels run a split reduction.
    batch_boundaries: tuple[int, ...] = (0, 130, 200, 233, 250, 251, 260, 272)

    @property
    def num_rows(self) -> int:
        return self.batch_boundaries[-1]

    @abstractmethod
    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        """The float32 results for rows `[start, end)`. Batches are run in order, beginning at row 0."""


def _check_case(name: str, case: _Case, kernels: Kernels, reference: Kernels) -> None:
    in_batches = torch.cat([case.run(kernels, start, end) for start, end in pairwise(case.batch_boundaries)])

    expected = case.run(reference, 0, case.num_rows)
    row_errors = (in_batches - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = float(row_errors.max())
    if not error < _TOLERANCE:  # written so that NaN fails
        raise KernelCheckError(f"{name} differs from the reference by {error:.0%}")

    in_one_batch = case.run(kernels, 0, case.num_rows)
    if not torch.equal(in_batches, in_one_batch):
        raise KernelCheckError(f"{name} gives a row other bits in another batch")


class _MatmulCase(_Case):
    """The matmul into a slice of columns, and `capture`."""

    _MARGIN = 16  # columns on each side of the slice, which must stay as they are

    def __init__(self, inputs: _Inputs, weights: LazyMatrix) -> None:
        self._x = inputs.randn(self.num_rows, weights.num_inputs)
        self._weights = weights
        self._input_orders: Tensor | None = None
        self._matrix: Matrix = None

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        x = self._x[start:end]
        if start == 0:
            self._matrix = kernels.pack(self._weights, input_orders=self._input_orders)
        out = x.new_zeros(len(x), len(self._weights) + 2 * self._MARGIN)

        def step() -> None:
            kernels.matmul(x, self._matrix, out[:, self._MARGIN : -self._MARGIN], accumulate=True)

        # `out` is filled after the capture, so a replay that does nothing or reads stale data gives a wrong result.
        replay = kernels.capture(step) if start == 0 else step
        out.fill_(10)
        replay()
        return out


class _ReorderedMatmulCase(_MatmulCase):
    """With an input order, and only a short and a taller tile."""

    batch_boundaries = (0, 1, 32)

    def __init__(self, inputs: _Inputs, weights: LazyMatrix) -> None:
        super().__init__(inputs, weights)
        self._input_orders = inputs.input_orders(1, weights.num_inputs)


class _PointwiseCase(_Case):
    """The embedding, followed by a chain of all the pointwise kernels."""

    batch_boundaries = (0, 1, 5)

    def __init__(
        self, inputs: _Inputs, dtype: torch.dtype, weight_format: WeightFormat | None, activation: Activation
    ) -> None:
        self._table = random_matrix(weight_format, self.num_rows, 512, dtype)
        self._vector = inputs.randn(512)  # serves as the bias and as the norms' weights
        self._rows = inputs.randn(self.num_rows, 64)  # likewise as a table of biases, and of cosines and sines
        self._activation = activation

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        num_rows = end - start
        tokens = torch.arange(start, end, dtype=torch.int32, device=self._vector.device)
        hidden = self._vector.new_empty(num_rows, 512)
        activated = self._vector.new_empty(num_rows, 256)
        normed = self._vector.new_empty(num_rows, 256, dtype=kernels.operand_dtype(self._table.dtype))
        kernels.embed(tokens, kernels.pack(self._table), hidden)
        kernels.qk_norm(hidden, self._vector[:128].view(2, 64), 1e-5)
        kernels.affine(hidden, 2.0, self._vector)
        kernels.indexed_affine(hidden[:, :64], tokens, self._vector[: self.num_rows], self._rows)
        kernels.rope(hidden, self._rows, tokens)
        kernels.softcap(hidden, 4.0)
        kernels.rms_norm(hidden, self._vector, 1e-5, hidden)
        kernels.glu(hidden[:, :256], hidden[:, 256:], activated, self._activation)
        kernels.rms_norm(activated, self._vector[:256], 1e-5, normed)
        return normed.float()


class _MoeCase(_Case):
    _NUM_EXPERTS = 3
    _TOP_K = 2
    _NUM_OUTPUTS = 100

    def __init__(self, inputs: _Inputs, dtype: torch.dtype, weight_format: WeightFormat | None) -> None:
        self._x = inputs.randn(self.num_rows, 256)
        self._router_logits = inputs.randn(self.num_rows, self._NUM_EXPERTS)
        self._weights = random_matrix(weight_format, self._NUM_EXPERTS * EXPERT_ALIGN, 256, dtype)
        self._input_orders = inputs.input_orders(self._NUM_EXPERTS, 256) if weight_format else None

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        x = self._x[start:end]
        topk_ids = x.new_zeros(len(x), self._TOP_K, dtype=torch.int32)
        topk_weights = x.new_zeros(len(x), self._TOP_K)
        expert_outputs = x.new_zeros(len(x) * self._TOP_K, EXPERT_ALIGN)
        out = x.new_full((len(x), EXPERT_ALIGN), torch.nan)
        kernels.topk_softmax(self._router_logits[start:end], True, topk_ids, topk_weights)
        matrix = kernels.pack(self._weights, input_orders=self._input_orders)
        kernels.moe_matmul(x, matrix, topk_ids, expert_outputs[:, : self._NUM_OUTPUTS])
        kernels.moe_sum(expert_outputs, topk_weights, out, accumulate=False)
        kernels.moe_sum(expert_outputs, topk_weights, out)
        return out


class _AttentionCase(_Case):
    """RoPE and attention, for a new sequence, a long span of a long sequence, and a short span of another.

    The long ones reach into a third split of the Triton kernel's keys. So that those need not all be computed, every
    page before their rows is one of a few prefix pages. The sequences' own pages are interleaved.
    """

    _SPANS = (range(30), range(896, 1135), range(1104, 1107))  # each sequence's positions; each starts a page
    _NUM_PREFIX_PAGES = 3  # does not divide a split, so no two splits are alike

    def __init__(self, inputs: _Inputs, dtype: torch.dtype, kv_dtype: torch.dtype, shape: AttentionShape) -> None:
        self._dtype = dtype
        self._kv_dtype = kv_dtype
        self._shape = shape
        self._window = 700 if shape.windowed else NO_WINDOW
        self._sinks = inputs.randn(shape.heads) + 6 if shape.has_sinks else None  # as high as a thousand keys together
        max_seq_len = max(span.stop for span in self._SPANS)
        row_width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        self._qkv = inputs.randn(self.num_rows, row_width)
        self._prefix_qkv = inputs.randn(self._NUM_PREFIX_PAGES * PAGE_SIZE, row_width)
        angles = inputs.randn(max_seq_len, shape.head_dim // 2)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self._positions = inputs.int32([position for span in self._SPANS for position in span])
        self._sequences = inputs.int32([seq for seq, span in enumerate(self._SPANS) for _ in span])

        page_indices = range(max_seq_len // PAGE_SIZE + 1)
        page_table = [[self._page(seq, index) for index in page_indices] for seq in range(len(self._SPANS))]
        self._num_pages = max(map(max, page_table)) + 1
        self._page_table = inputs.int32(page_table)
        prefix_positions = inputs.int32(list(range(len(self._prefix_qkv))))
        zeros = torch.zeros_like(prefix_positions)
        self._prefix_batch = ForwardBatch(zeros, prefix_positions, zeros + 1, self._page_table)
        self._cache: KvLayer = None

    def _page(self, seq: int, index: int) -> int:
        own_index = index - self._SPANS[seq].start // PAGE_SIZE
        if own_index < 0:
            return index % self._NUM_PREFIX_PAGES
        return self._NUM_PREFIX_PAGES + own_index * len(self._SPANS) + seq

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        shape = self._shape
        if start == 0:
            self._cache = kernels.new_kv_layer(self._num_pages, shape.kv_heads, shape.head_dim, self._kv_dtype)
            kernels.rope_and_cache(self._prefix_qkv.clone(), self._cos_sin, self._prefix_batch, self._cache)

        num_rows = end - start
        num_padding_rows = kernels.padded_num_rows(num_rows) - num_rows
        positions = F.pad(self._positions[start:end], (0, num_padding_rows), value=-1)
        sequences = F.pad(self._sequences[start:end], (0, num_padding_rows), value=-1)
        batch = ForwardBatch(torch.zeros_like(positions), positions, sequences, self._page_table)
        qkv = F.pad(self._qkv[start:end].clone(), (0, 0, 0, num_padding_rows))  # a copy, because RoPE works in place
        out = qkv.new_empty(len(qkv), shape.heads * shape.head_dim, dtype=kernels.operand_dtype(self._dtype))

        kernels.rope_and_cache(qkv, self._cos_sin, batch, self._cache)
        kernels.attention(qkv, batch, self._cache, shape.head_dim**-0.5, out, self._window, self._sinks)
        return out[:num_rows].float()


class _DeltaNetCase(_Case):
    """Two sequences and any padding, for more tokens than a ring holds. A row of results has both sequences'.

    Each state is stored only up to the last two rows of a batch, and the last batch goes on from snapshots.
    """

    _NUM_SEQUENCES = 2
    _SNAPSHOT_POSITION = RING_SIZE + 1
    batch_boundaries = (0, 5, 6, _SNAPSHOT_POSITION - 2, _SNAPSHOT_POSITION, _SNAPSHOT_POSITION + 3)

    def __init__(self, inputs: _Inputs, shape: DeltaNetShape) -> None:
        self._inputs = inputs
        self._shape = shape
        self._x = inputs.randn(self._NUM_SEQUENCES, self.num_rows, shape.input_width)
        decay_rates = inputs.randn(shape.num_value_heads).sigmoid() / 10  # so that a state remembers every token
        dt_bias = inputs.randn(shape.num_value_heads)
        self._weights = DeltaNetWeights(inputs.randn(CONV_SIZE, shape.conv_width), decay_rates, dt_bias)
        self._cache = RecurrentCache.allocate(2 * self._NUM_SEQUENCES, shape, self._x.device)

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        num_rows = end - start
        seqs = range(self._NUM_SEQUENCES)
        spans = [StateSpan(seq, num_rows - 2, self._SNAPSHOT_POSITION, self._NUM_SEQUENCES + seq) for seq in seqs]
        if start == self._SNAPSHOT_POSITION:
            spans = [StateSpan(span.snapshot_slot) for span in spans]
        state_table = self._inputs.int32([list(span) for span in spans])

        num_batch_rows = len(seqs) * num_rows
        padding = [-1] * (kernels.padded_num_rows(num_batch_rows) - num_batch_rows)
        positions = self._inputs.int32([position for _ in seqs for position in range(start, end)] + padding)
        sequences = self._inputs.int32([seq for seq in seqs for _ in range(num_rows)] + padding)
        batch = ForwardBatch(torch.zeros_like(positions), positions, sequences, torch.zeros_like(state_table))
        x = F.pad(
            self._x[:, start:end].flatten(0, 1), (0, 0, 0, len(padding))
        ).clone()  # aligned as a model's buffer is
        out = x.new_empty(len(x), self._shape.num_value_heads * self._shape.value_dim)
        kernels.gated_delta_rule(x, self._weights, batch, state_table, self._cache, out)
        return torch.cat(out[:num_batch_rows].split(num_rows), dim=1)


def _check_refine_top_logits(
    kernels: Kernels, reference: Kernels, inputs: _Inputs, dtype: torch.dtype, weight_format: WeightFormat | None
) -> None:
    count = 6
    x = inputs.randn(2, 256)
    weights = random_matrix(weight_format, 1000, 256, dtype)
    approximate = inputs.randn(len(x), len(weights))

    def run(backend: Kernels) -> Tensor:
        logits = approximate.clone()
        backend.refine_top_logits(x, backend.pack(weights), count, logits)
        return logits.gather(1, approximate.topk(count).indices)

    expected = run(reference)
    if not (run(kernels) - expected).norm() < _TOLERANCE * expected.norm():
        raise KernelCheckError(f"the refined logits of {weight_format or dtype} differ from the reference")
