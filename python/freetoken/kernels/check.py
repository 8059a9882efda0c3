"""The check at start: a back end must agree with the reference, and give a row the same bits in any batch."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.interface import PAGE_SIZE, Batch, Choice, Kernels, Shaping
from freetoken.kernels.reference import ReferenceKernels

_ROWS = 272  # with the cuts below, these meet every size of tile and both ways of splitting
_CUTS = (0, 100, 160, 192, 208, 261, 262, 267, _ROWS)
_TOLERANCE = 0.04  # of the result's root mean square; 16-bit rounding does a tenth of this

Rows = Callable[[Kernels, int, int], Tensor]  # one back end's results for rows `first` to `end`


class ModelShape(NamedTuple):
    """What a model's kernels are compiled for."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int


class KernelFault(Exception):
    pass


def check_kernels(kernels: Kernels, shape: ModelShape) -> None:
    reference, trial = ReferenceKernels(kernels.device), _Trial(shape, kernels.device)
    cases = {f"matmul at {bits or shape.dtype.itemsize * 8} bits": trial.layer(bits) for bits in (None, 8, 4)}
    for name, rows in (cases | {"attention": trial.attention()}).items():
        pieces = torch.cat([rows(kernels, first, end) for first, end in pairwise(_CUTS)])
        _compare(name, pieces, rows(reference, 0, _ROWS))
        if not torch.equal(pieces, rows(kernels, 0, _ROWS)):
            raise KernelFault(f"{name} gives a row other bits in another batch")
    _check_sampling(kernels, reference, trial.random(3, shape.vocab_size) * 3)


def _compare(name: str, result: Tensor, expected: Tensor) -> None:
    error = float((result - expected).square().mean(-1).max().sqrt() / expected.square().mean().sqrt())
    if not error < _TOLERANCE:
        raise KernelFault(f"{name} differs from the reference by {error:.0%}")


def _check_sampling(kernels: Kernels, reference: Kernels, logits: Tensor) -> None:
    shapings = (Shaping(), Shaping(0.7, top_p=0.9), Shaping(1.5, top_k=40, min_p=0.01))
    choices = list(map(Choice, logits, (None, 2**63 + 5, 7), shapings))
    together = kernels.choose(choices)
    if together != [kernels.choose([choice])[0] for choice in choices] or together != reference.choose(choices):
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
        return torch.randn(size, generator=self._generator).to(self._device)

    def layer(self, bits: int | None) -> Rows:
        """Embedding, norm, activation and matmul, as a captured step."""
        dtype, width, outputs = self._shape.dtype, 1024, 128
        table, weights = self.random(_ROWS, 2 * width).to(dtype), self.random(outputs, width).to(dtype)
        gain, tokens = self.random(width), torch.arange(_ROWS, dtype=torch.int32, device=self._device)

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            new = partial(torch.zeros, end - first, device=self._device)
            embedded, gated, out = new(2 * width), new(width), new(outputs)
            normed = new(width, dtype=kernels.operand_dtype(dtype))
            ids, matrices = tokens[first:end].clone(), [kernels.pack(each, bits=bits) for each in (table, weights)]

            def step() -> None:
                kernels.embed(ids, matrices[0], embedded)
                kernels.silu_mul(embedded, gated)
                kernels.rms_norm(gated, gain, 1e-5, normed)
                kernels.matmul(normed, matrices[1], out, accumulate=True)

            replay = kernels.capture(step) if first == 0 else step
            out.fill_(1)
            replay()
            return out

        return rows

    def attention(self) -> Rows:
        dtype, heads, kv_heads, head_dim, _ = self._shape
        qkv, angles = self.random(_ROWS, (heads + 2 * kv_heads) * head_dim), self.random(_ROWS, head_dim // 2)
        rotations, pages = torch.cat([angles.cos(), angles.sin()], 1), _ROWS // PAGE_SIZE
        page_table = torch.arange(pages, dtype=torch.int32, device=self._device).flip(0)[None]
        caches = {}

        def rows(kernels: Kernels, first: int, end: int) -> Tensor:
            if first == 0:
                caches[kernels] = kernels.new_kv_layer(pages, kv_heads, head_dim, dtype)
            positions = torch.arange(first, end, dtype=torch.int32, device=self._device)
            batch, own = Batch(positions, positions, torch.zeros_like(positions), page_table), qkv[first:end].clone()
            out = torch.empty(end - first, heads * head_dim, dtype=kernels.operand_dtype(dtype), device=self._device)
            kernels.rope_store(own, rotations, batch, caches[kernels])
            kernels.attention(own, batch, caches[kernels], head_dim**-0.5, out)
            return out.float()

        return rows
