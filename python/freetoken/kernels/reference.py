"""The kernels in plain torch, for any device. Library sums change order with the batch, so bits do too."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels.interface import EXPERT_ALIGN, GROUP_SIZE, NO_WINDOW, ForwardBatch, SampledToken
from freetoken.kernels.synchronous import SynchronousKernels
from freetoken.kv_cache import PAGE_SIZE

_WORD = 0xFFFFFFFF
_QUERIES_AT_ONCE = 64  # their scores are all held in memory


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


def gumbel_noise(key: int, size: int) -> Tensor:
    """One float64 for each token id: a pure function of the key and the id."""
    bits = _scramble(_scramble(torch.arange(size) ^ (key & _WORD)) + (key >> 32) & _WORD)
    # In float64 this lies strictly inside (0, 1), so no draw is infinite. The largest noise comes from the
    # smallest uniforms, where floats are dense, so rare tokens get their true chance.
    uniform = (bits.double() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniform))


def _normed(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _in_groups(rows: Tensor) -> Tensor:
    return F.pad(rows.float(), (0, -rows.shape[1] % GROUP_SIZE)).view(len(rows), -1, GROUP_SIZE)


def _levels(groups: Tensor, scales: Tensor) -> Tensor:
    return torch.round(groups * torch.where(scales.square() > 0, 1 / scales, 0))


def round_activations(x: Tensor) -> Tensor:
    """To 8 bits, with a scale for each group."""
    groups = _in_groups(x)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return (_levels(groups, scales) * scales).flatten(1)[:, : x.shape[1]]


class Quantized(NamedTuple):
    levels: Tensor  # int8 [outputs, groups, GROUP_SIZE]
    scales: Tensor  # bfloat16 [outputs, groups, 1]
    inputs: int

    @classmethod
    def of(cls, weights: Tensor, bits: int) -> "Quantized":
        """Each group's largest weight becomes the lowest level, which is the one that has no opposite."""
        groups, half = _in_groups(weights), 2 ** (bits - 1)
        lowest, highest = groups.aminmax(dim=-1, keepdim=True)
        scales = (torch.where(highest > -lowest, highest, lowest) / -half).bfloat16()
        return cls(_levels(groups, scales.float()).clamp(-half, half - 1).to(torch.int8), scales, weights.shape[1])

    def weights(self, outputs: Tensor | slice = slice(None)) -> Tensor:
        return (self.levels[outputs] * self.scales[outputs].float()).flatten(1)[:, : self.inputs]

    def part(self, outputs: slice) -> "Quantized":
        return Quantized(self.levels[outputs], self.scales[outputs], self.inputs)


class ReferenceKernels(SynchronousKernels):
    name = "torch"
    batch_invariant = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, *parts: Tensor, bits: int | None = None) -> Tensor | Quantized:
        weights = torch.cat(parts).to(self.device)
        return Quantized.of(weights, bits) if bits else weights

    def new_kv_layer(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(2, pages, PAGE_SIZE, heads, head_dim, dtype=dtype, device=self.device)

    def copy_page(self, cache: Tensor, source: int, target: int) -> None:
        cache[:, target] = cache[:, source]

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def embed(self, tokens: Tensor, table: Tensor | Quantized, out: Tensor) -> None:
        out.copy_(table.weights(tokens) if isinstance(table, Quantized) else table[tokens])

    def matmul(self, x: Tensor, matrix: Tensor | Quantized, out: Tensor, accumulate: bool = False) -> None:
        if isinstance(matrix, Quantized):
            x, matrix = round_activations(x), matrix.weights()
        product = F.linear(x.to(matrix.dtype), matrix)
        out.copy_(out + product if accumulate else product)

    def refine_top_logits(self, x: Tensor, matrix: Tensor | Quantized, count: int, out: Tensor) -> None:
        exact, highest = torch.empty_like(out), out.topk(min(count, out.shape[1])).indices
        self.matmul(x, matrix, exact)
        exact = torch.where(out.isnan(), out, exact)
        out.scatter_(1, highest, exact.gather(1, highest))

    def affine(self, x: Tensor, factor: float, bias: Tensor) -> None:
        x.mul_(factor).add_(bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        normed = _normed(x, eps) * weight
        out.copy_(out + normed if accumulate else normed)

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(_normed(heads, eps) * weights)

    def glu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        out.copy_((F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up)

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, batch: ForwardBatch, cache: Tensor) -> None:
        kv_heads, head_dim = cache.shape[-2:]
        heads = qkv.unflatten(1, (-1, head_dim))
        cos, sin = rotations[batch.positions, None].chunk(2, dim=-1)
        a, b = heads[:, :-kv_heads].chunk(2, dim=-1)
        heads[:, :-kv_heads] = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        pages, slots = batch.page_table[batch.sequences, batch.positions // PAGE_SIZE], batch.positions % PAGE_SIZE
        cache[0, pages, slots] = heads[:, -2 * kv_heads : -kv_heads].to(cache.dtype)
        cache[1, pages, slots] = heads[:, -kv_heads:].to(cache.dtype)

    def attention(
        self, qkv: Tensor, batch: ForwardBatch, cache: Tensor, scale: float, out: Tensor, window: int = NO_WINDOW
    ) -> None:
        queries = qkv[:, : out.shape[1]].unflatten(1, (-1, cache.shape[-1]))
        for sequence in batch.sequences.unique().tolist():
            own = (batch.sequences == sequence).nonzero().flatten()
            length = int(batch.positions[own].max()) + 1
            pages = batch.page_table[sequence, : math.ceil(length / PAGE_SIZE)]
            keys, values = cache[:, pages].flatten(1, 2)[:, :length].transpose(1, 2).float()
            for rows in own.split(_QUERIES_AT_ONCE):
                ago = batch.positions[rows, None] - torch.arange(length, device=self.device)
                visible = (ago >= 0) & (ago < window)
                mixed = F.scaled_dot_product_attention(
                    queries[rows].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
                )
                out[rows] = mixed.transpose(0, 1).flatten(1)

    def topk_softmax(self, logits: Tensor, normalize: bool, chosen: Tensor, shares: Tensor) -> None:
        best = logits.argsort(descending=True, stable=True)[:, : chosen.shape[1]]
        chosen.copy_(best)
        shares.copy_(logits.gather(1, best).softmax(-1) if normalize else logits.softmax(-1).gather(1, best))

    def moe_matmul(self, x: Tensor, matrix: Tensor | Quantized, chosen: Tensor, out: Tensor) -> None:
        width = out.shape[1]
        for expert in chosen.unique().tolist():
            rows, first = (chosen.flatten() == expert).nonzero().flatten(), expert * (width + -width % EXPERT_ALIGN)
            outputs, product = slice(first, first + width), out[rows]
            part = matrix.part(outputs) if isinstance(matrix, Quantized) else matrix[outputs]
            self.matmul(x[rows // (len(out) // len(x))], part, product)
            out[rows] = product

    def moe_sum(self, x: Tensor, shares: Tensor, out: Tensor) -> None:
        out += (x.view(*shares.shape, -1) * shares[..., None]).sum(1)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        return logits.argsort(descending=True, stable=True)[:count].tolist()

    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
        if not logits.max().isfinite():
            return logits.clone()
        ranked = logits.sort(descending=True).values
        if 0 < top_k < len(ranked):
            ranked = ranked[ranked >= ranked[top_k - 1]]
        if top_p < 1:
            ranked = ranked[: int((ranked.cpu().double().softmax(-1).cumsum(-1) < top_p).sum()) + 1]
        floor = torch.maximum(ranked[-1], ranked[0] + math.log(min_p)) if min_p > 0 else ranked[-1]
        return logits.masked_fill(logits < floor, -math.inf)

    def tournament(self, logits: Tensor, bits: Tensor) -> Tensor:
        chances = logits.softmax(-1)
        for scores in bits:
            chances = chances * (1 + scores - (scores * chances).sum())
        return chances.clamp(min=0).log()

    def _sample_row(self, logits: Tensor, key: int | None, most: float) -> SampledToken:
        scores = logits if key is None else logits.cpu() + gumbel_noise(key, len(logits))  # some devices lack float64
        first, second = F.pad(scores, (0, 1), value=-math.inf).topk(2).values.tolist()
        return (
            SampledToken(int(scores.argmax()), min(first - second, most))
            if math.isfinite(first)
            else SampledToken(-1, 0.0)
        )
