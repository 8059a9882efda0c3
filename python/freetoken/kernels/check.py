"""The self-test at start-up: a back end must agree with the reference, and must be batch-invariant."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.interface import (
    EXPERT_ALIGN,
    NO_WINDOW,
    ForwardBatch,
    Kernels,
    KvLayer,
)
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kv_cache import PAGE_SIZE

# The largest relative L2 error of a row. It leaves room for the reference's rounding of activations to 8 bits.
_TOLERANCE = 0.04


class ModelShape(NamedTuple):
    """The properties of a model that decide which kernel variants get compiled, and so which ones to test."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    windowed: bool = False  # whether any layer has a sliding window
    experts: bool = False  # whether any layer is a mixture of experts


class KernelCheckError(Exception):
    """A back end cannot be trusted on this machine."""


def check_kernels(kernels: Kernels, shape: ModelShape) -> None:
    """Raise `KernelCheckError` unless `kernels` pass on random inputs."""
    reference = ReferenceKernels(kernels.device)
    inputs = _Inputs(kernels.device)

    cases: dict[str, _Case] = {"attention": _AttentionCase(inputs, shape)}
    for bits in (None, 8, 4):
        weight_format = f"int{bits}" if bits else shape.dtype
        cases[f"matmul of {weight_format}"] = _MatmulCase(inputs, shape.dtype, bits)
        cases[f"embedding of {weight_format}, activation or norm"] = _PointwiseCase(inputs, shape.dtype, bits)
        if shape.experts:
            cases[f"a mixture of experts of {weight_format}"] = _MoeCase(inputs, shape.dtype, bits)
    for name, case in cases.items():
        _check_case(name, case, kernels, reference)


class _Inputs:
    """Makes test inputs on a device. The random ones are the same on every run and every device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def randn(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=torch.float32).to(self._device)

    def arange(self, end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=self._device)


class _Case(ABC):
    """Fixed inputs for some kernels, whose rows can be run as one batch or as several."""

    # Where the rows are cut into batches. Between them, these batches and the whole one reach every tile size of the
    # Triton kernels, and both ways in which those kernels run a split reduction.
    batch_boundaries: tuple[int, ...] = (0, 100, 200, 233, 250, 251, 272)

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
    """The matmul, and `capture`."""

    def __init__(self, inputs: _Inputs, dtype: torch.dtype, bits: int | None) -> None:
        self._x = inputs.randn(self.num_rows, 1024)
        self._weights = inputs.randn(128, 1024).to(dtype)
        self._bits = bits

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        x = self._x[start:end]
        matrix = kernels.pack(self._weights, bits=self._bits)
        out = x.new_zeros(len(x), len(self._weights))

        def step() -> None:
            kernels.matmul(x, matrix, out, accumulate=True)

        # `out` is filled after the capture, so a replay that does nothing or reads stale data gives a wrong result.
        replay = kernels.capture(step) if start == 0 else step
        out.fill_(10)
        replay()
        return out


class _PointwiseCase(_Case):
    """The embedding, followed by a chain of all the pointwise kernels."""

    batch_boundaries = (0, 1, 5)

    def __init__(self, inputs: _Inputs, dtype: torch.dtype, bits: int | None) -> None:
        self._table = inputs.randn(self.num_rows, 512).to(dtype)
        self._vector = inputs.randn(512)  # serves as the bias and as the norms' weights
        self._bits = bits

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        num_rows = end - start
        tokens = torch.arange(start, end, dtype=torch.int32, device=self._table.device)
        hidden = self._vector.new_empty(num_rows, 512)
        activated = self._vector.new_empty(num_rows, 256)
        normed = self._vector.new_empty(num_rows, 256, dtype=kernels.operand_dtype(self._table.dtype))
        kernels.embed(tokens, kernels.pack(self._table, bits=self._bits), hidden)
        kernels.qk_norm(hidden, self._vector[:128].view(2, 64), 1e-5)
        kernels.affine(hidden, 2.0, self._vector)
        kernels.glu(hidden, activated, gelu=self._bits == 8)  # one of the three cases covers GELU
        kernels.rms_norm(activated, self._vector[:256], 1e-5, normed)
        return normed.float()


class _MoeCase(_Case):
    _NUM_EXPERTS = 3
    _TOP_K = 2
    _NUM_OUTPUTS = 100

    def __init__(self, inputs: _Inputs, dtype: torch.dtype, bits: int | None) -> None:
        self._x = inputs.randn(self.num_rows, 256)
        self._router_logits = inputs.randn(self.num_rows, self._NUM_EXPERTS)
        self._weights = inputs.randn(self._NUM_EXPERTS * EXPERT_ALIGN, 256).to(dtype)
        self._bits = bits

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        x = self._x[start:end]
        topk_ids = x.new_zeros(len(x), self._TOP_K, dtype=torch.int32)
        topk_weights = x.new_zeros(len(x), self._TOP_K)
        expert_outputs = x.new_zeros(len(x) * self._TOP_K, self._NUM_OUTPUTS)
        out = x.new_zeros(len(x), self._NUM_OUTPUTS)
        kernels.topk_softmax(self._router_logits[start:end], True, topk_ids, topk_weights)
        kernels.moe_matmul(x, kernels.pack(self._weights, bits=self._bits), topk_ids, expert_outputs)
        kernels.moe_sum(expert_outputs, topk_weights, out)
        return out


class _AttentionCase(_Case):
    """RoPE and attention, for two sequences whose pages are interleaved. The second begins in the middle of a batch."""

    _FIRST_SEQ_LEN = 240
    _NUM_PAGES = 2 * _FIRST_SEQ_LEN // PAGE_SIZE

    def __init__(self, inputs: _Inputs, shape: ModelShape) -> None:
        self._shape = shape
        self._window = 150 if shape.windowed else NO_WINDOW
        self._qkv = inputs.randn(self.num_rows, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        angles = inputs.randn(self.num_rows, shape.head_dim // 2)
        self._cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self._positions = inputs.arange(self.num_rows) % self._FIRST_SEQ_LEN
        self._sequences = inputs.arange(self.num_rows) // self._FIRST_SEQ_LEN
        self._page_table = inputs.arange(self._NUM_PAGES).view(-1, 2).T.contiguous()
        self._cache: KvLayer = None

    def run(self, kernels: Kernels, start: int, end: int) -> Tensor:
        shape = self._shape
        if start == 0:
            self._cache = kernels.new_kv_layer(self._NUM_PAGES, shape.kv_heads, shape.head_dim, shape.dtype)

        num_rows = end - start
        num_padding_rows = kernels.padded_num_rows(num_rows) - num_rows
        positions = F.pad(self._positions[start:end], (0, num_padding_rows), value=-1)
        sequences = F.pad(self._sequences[start:end], (0, num_padding_rows), value=-1)
        batch = ForwardBatch(torch.zeros_like(positions), positions, sequences, self._page_table)
        qkv = F.pad(self._qkv[start:end].clone(), (0, 0, 0, num_padding_rows))  # a copy, because RoPE works in place
        out = qkv.new_empty(len(qkv), shape.heads * shape.head_dim, dtype=kernels.operand_dtype(shape.dtype))

        kernels.rope_and_cache(qkv, self._cos_sin, batch, self._cache)
        kernels.attention(qkv, batch, self._cache, shape.head_dim**-0.5, out, self._window)
        return out[:num_rows].float()
