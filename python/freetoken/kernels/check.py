"""The check at start: a back end must agree with the reference, and give a row the same bits in any batch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.interface import EXPERT_ALIGN, NO_WINDOW, ForwardBatch, Kernels, RowSamplingParams, RowToSample
from freetoken.kernels.reference import ReferenceKernels
from freetoken.kv_cache import PAGE_SIZE

# Where rows are cut into batches. The many meet every size of tile, and both ways of going through splits.
_FEW, _MANY = (0, 1, 5), (0, 100, 200, 233, 250, 251, 272)
_SECOND = 240  # the row at which a second sequence begins
_TOLERANCE = 0.04  # of a row's length, which leaves room for activations rounded to 8 bits

Rows = Callable[[Kernels, int, int], Tensor]  # one back end's results for rows `first` to `end`


class ModelShape(NamedTuple):
    """What a model's kernels are compiled for."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    windowed: bool = False
    experts: bool = False


class KernelFault(Exception):
    pass


def check_kernels(kernels: Kernels, shape: ModelShape) -> None:
    reference, trial = ReferenceKernels(kernels.device), _Trial(shape, kernels.device)
    cases: dict[str, tuple[Rows, tuple[int, ...]]] = {"attention": (trial.attention(), _MANY)}
    for bits in (None, 8, 4):
        kind = f"int{bits}" if bits else shape.dtype
        cases[f"matmul of {kind}"] = (trial.matmul(bits), _MANY)
        cases[f"embedding of {kind}, activation or norm"] = (trial.others(bits), _FEW)
        if shape.experts:
            cases[f"a mixture of experts of {kind}"] = (trial.experts(bits), _MANY)
    for name, (rows, cuts) in cases.items():
        pieces = torch.cat([rows(kernels, first, end) for first, end in pairwise(cuts)])
        _compare(name, pieces, rows(reference, 0, cuts[-1]))
        if not torch.equal(pieces, rows(kernels, 0, cuts[-1])):
            raise KernelFault(f"{name} gives a row other bits in another batch")
    _check_sampling(kernels, reference, trial.random(3, shape.vocab_size) * 3)


def _compare(name: str, result: Tensor, expected: Tensor) -> None:
    error = float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error < _TOLERANCE:
        raise KernelFault(f"{name} differs from the reference by {error:.0%}")


def _check_sampling(kernels: Kernels, reference: Kernels, logits: Tensor) -> None:
    shapings = (RowSamplingParams(), RowSamplingParams(0.7, top_p=0.9), RowSamplingParams(1.5, top_k=40, min_p=0.01))
    choices = list(map(RowToSample, logits, (None, 2**63 + 5, 7), shapings))
    together = kernels.sample(choices)
    if together != [kernels.sample([choice])[0] for choice in choices] or together != reference.sample(choices):
        raise KernelFault("sampling draws other tokens than the reference does")
    bits = (logits > 0).to(torch.uint8)[1:]
    result, expected = (
        torch.stack([each.log_softmax(logits[0]), each.tournament(each.truncate(logits[0], 50, 1, 0), bits).exp()])
        for each in (kernels, reference)
    )
    if not torch.allclose(result, expected, atol=1e-4):
        raise KernelFault("a sum over the vocabulary differs from the reference")


class _Trial:
    def __init__(self, shape: ModelShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, dtype=torch.float32).to(self._device)

    def matmul(self, bits: int | None) -> Rows:
        x, weights = self.random(_MANY[-1], 1024), self.random(128, 1024).to(self._shape.dtype)

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            out = x.new_zeros(end - first, len(weights))
            step = partial(kernels.matmul, x[first:end], kernels.pack(weights, bits=bits), out, accumulate=True)
            replay = kernels.capture(step) if first == 0 else step
            out.fill_(10)
            replay()
            return out

        return rows

    def others(self, bits: int | None) -> Rows:
        table, gain = self.random(_FEW[-1], 512).to(self._shape.dtype), self.random(512)

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            new = partial(gain.new_empty, end - first)
            embedded, gated, normed = new(512), new(256), new(256, dtype=kernels.operand_dtype(table.dtype))
            kernels.embed(self._range(first, end), kernels.pack(table, bits=bits), embedded)
            kernels.qk_norm(embedded, gain[:128].view(2, -1), 1e-5)
            kernels.affine(embedded, 2.0, gain)
            kernels.glu(embedded, gated, gelu=bits == 8)
            kernels.rms_norm(gated, gain[:256], 1e-5, normed)
            return normed.float()

        return rows

    def experts(self, bits: int | None) -> Rows:
        x, logits = self.random(_MANY[-1], 256), self.random(_MANY[-1], 3)
        weights = self.random(3 * EXPERT_ALIGN, 256).to(self._shape.dtype)

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            new = partial(x.new_zeros, end - first)
            chosen, shares, products, out = new(2, dtype=torch.int32), new(2), new(2, 100).flatten(0, 1), new(100)
            kernels.topk_softmax(logits[first:end], True, chosen, shares)
            kernels.moe_matmul(x[first:end], kernels.pack(weights, bits=bits), chosen, products)
            kernels.moe_sum(products, shares, out)
            return out

        return rows

    def attention(self) -> Rows:
        (dtype, heads, kv_heads, head_dim), window = self._shape[:4], 150 if self._shape.windowed else NO_WINDOW
        length, pages = _MANY[-1], _SECOND // PAGE_SIZE
        qkv, angles = self.random(length, (heads + 2 * kv_heads) * head_dim), self.random(length, head_dim // 2)
        rotations, page_table = torch.cat([angles.cos(), angles.sin()], 1), self._range(0, 2 * pages).view(-1, 2).T
        caches = {}

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            if first == 0:
                caches[kernels] = kernels.new_kv_layer(2 * pages, kv_heads, head_dim, dtype)
            index, padding = self._range(first, end), (0, kernels.bucket(end - first) - (end - first))
            positions, sequences = (F.pad(each, padding, value=-1) for each in (index % _SECOND, index // _SECOND))
            batch = ForwardBatch(positions, positions, sequences, page_table.contiguous())
            own = F.pad(qkv[first:end].clone(), (0, 0, *padding))
            out = torch.empty(len(own), heads * head_dim, dtype=kernels.operand_dtype(dtype), device=self._device)
            kernels.rope_and_cache(own, rotations, batch, caches[kernels])
            kernels.attention(own, batch, caches[kernels], head_dim**-0.5, out, window)
            return out[: end - first].float()

        return rows

    def _range(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, dtype=torch.int32, device=self._device)
