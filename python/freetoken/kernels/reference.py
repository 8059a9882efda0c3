"""The reference back end: every kernel in plain torch, for any device.

It is not batch-invariant, because torch's matmuls and reductions choose their summation order by the batch's shape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from freetoken.kernels import quantize_reference, recurrent_reference
from freetoken.kernels.hadamard import hadamard_size, hadamard_transform
from freetoken.kernels.interface import (
    EXPERT_ALIGN,
    NO_WINDOW,
    SILU,
    Activation,
    ForwardBatch,
    SampledToken,
    unfused_matmul_glu,
)
from freetoken.kernels.lazy_matrix import LazyMatrix, Weights
from freetoken.kernels.quantize_reference import fake_quantize_activations, round_to_int8
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.synchronous import SynchronousKernels
from freetoken.kv_cache import PAGE_SIZE

_Integers = TypeVar("_Integers", int, Tensor)

_UINT32_MASK = 0xFFFFFFFF
# Attention takes this many rows at a time, which bounds the memory for their scores.
_QUERY_CHUNK_SIZE = 64


def fmix32(x: _Integers) -> _Integers:
    """The finalizer of MurmurHash3, on 32-bit values held in Python's integers or in int64."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _UINT32_MASK
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _UINT32_MASK
    return x ^ (x >> 16)


def gumbel_noise(noise_key: int, vocab_size: int) -> Tensor:
    """Float64 `[vocab_size]`. The noise is counter-based: a pure function of the 64-bit key and the token id."""
    key_low = noise_key & _UINT32_MASK
    key_high = noise_key >> 32
    token_ids = torch.arange(vocab_size)
    bits = fmix32((fmix32(token_ids ^ key_low) + key_high) & _UINT32_MASK)
    # In float64 this lies strictly inside (0, 1), so the noise is always finite.
    uniform = (bits.double() + 0.5) * 2.0**-32
    # With 1 - u in place of u, the largest noise comes from the smallest uniforms, where floats are dense. So rare
    # tokens are sampled with their true probability.
    return -torch.log(-torch.log1p(-uniform))


def _rms_normalize(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _rotate(heads: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
    """NeoX-style RoPE on `[num_rows, num_heads, head_dim]`, in place."""
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    x1, x2 = heads.chunk(2, dim=-1)
    heads.copy_(torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=-1))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Each of the first three is `[heads, tokens, head_dim]`, and `mask` is `[num_queries, num_keys]`."""
    if sinks is not None:  # a sink is one more key and value, both zero, with the sink added to its score
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        key_biases = torch.where(mask, 0.0, -math.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([key_biases, sinks[:, None, None].expand(-1, len(mask), 1)], dim=-1)
    return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)


class _Matrix(NamedTuple):
    weights: Tensor | Quantized
    input_orders: Tensor | None

    def select_outputs(self, outputs: Tensor | slice, expert: int = 0) -> "_Matrix":
        weights, orders = self
        selected = weights.select_outputs(outputs) if isinstance(weights, Quantized) else weights[outputs]
        return _Matrix(selected, None if orders is None else orders[expert % len(orders), None])


class _KvLayer(NamedTuple):
    heads: Tensor  # [2, num_pages, PAGE_SIZE, num_kv_heads, head_dim]
    scales: Tensor | None  # of int8 heads: the same shape, with 1 for head_dim


class ReferenceKernels(SynchronousKernels):
    name = "torch"
    batch_invariant = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    quantize = staticmethod(quantize_reference.quantize)

    def pack(self, *parts: Weights, input_orders: Tensor | None = None) -> _Matrix:
        chunks: list[Any] = [LazyMatrix.of(part).read(self.device) for part in parts]
        weights = Quantized.concatenate(chunks) if isinstance(chunks[0], Quantized) else torch.cat(chunks)
        return _Matrix(weights, None if input_orders is None else input_orders.to(self.device))

    def new_kv_layer(self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> _KvLayer:
        """Index 0 of the first dimension is the keys, and index 1 the values."""
        shape = (2, num_pages, PAGE_SIZE, num_kv_heads, head_dim)
        cache = torch.empty(shape, dtype=dtype, device=self.device)
        return _KvLayer(cache, torch.empty(*shape[:-1], 1, device=self.device) if dtype == torch.int8 else None)

    def copy_page(self, cache: _KvLayer, source: int, target: int) -> None:
        for tensor in cache:
            if tensor is not None:
                tensor[:, target] = tensor[:, source]

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def embed(self, tokens: Tensor, table: _Matrix, out: Tensor) -> None:
        rows, orders = table.select_outputs(tokens)
        rows = rows.dequantize() if isinstance(rows, Quantized) else rows
        out.copy_(rows if orders is None else rows[:, orders[0].argsort()])

    def matmul(self, x: Tensor, matrix: _Matrix, out: Tensor, accumulate: bool = False) -> None:
        weights, orders = matrix
        x = x if orders is None else x[:, orders[0]]
        if not isinstance(weights, Quantized):
            product = F.linear(x.to(weights.dtype), weights)
        else:
            product = F.linear(fake_quantize_activations(x, weights.format), weights.dequantize())
        out.copy_(out + product if accumulate else product)

    matmul_glu = unfused_matmul_glu

    def refine_top_logits(self, x: Tensor, matrix: _Matrix, count: int, out: Tensor) -> None:
        exact = torch.empty_like(out)
        self.matmul(x, matrix, exact)
        exact = torch.where(out.isnan(), out, exact)
        top_ids = out.topk(min(count, out.shape[1])).indices
        out.scatter_(1, top_ids, exact.gather(1, top_ids))

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def cache_hidden_states(self, hidden: Tensor, batch: ForwardBatch, lengths: Tensor, page_states: Tensor) -> None:
        ends, row_lengths = batch.positions + 1, lengths[batch.sequences]
        is_kept = (batch.sequences >= 0) & (ends <= row_lengths) & ((ends == row_lengths) | (ends % PAGE_SIZE == 0))
        page_states[batch.page_table[batch.sequences, batch.positions // PAGE_SIZE][is_kept]] = hidden[is_kept]

    def previous_hidden_states(self, hidden: Tensor, batch: ForwardBatch, page_states: Tensor, out: Tensor) -> None:
        cached = page_states[batch.page_table[batch.sequences, (batch.positions - 1).clamp(min=0) // PAGE_SIZE]]
        continues_sequence = batch.sequences == F.pad(batch.sequences[:-1], (1, 0), value=-1)
        previous = torch.where(continues_sequence[:, None], hidden.roll(1, 0), cached)
        out.copy_(torch.where(batch.positions[:, None] > 0, previous, 0))

    def affine(self, x: Tensor, scale: float, bias: Tensor) -> None:
        x.mul_(scale).add_(bias)

    def indexed_affine(self, x: Tensor, indices: Tensor, scales: Tensor | None, biases: Tensor | None) -> None:
        result = x if scales is None else x * scales[indices, None]
        result = result if biases is None else result + biases[indices]
        x.copy_(torch.where(indices[:, None] >= 0, result, x))

    def softcap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        normed = _rms_normalize(x, eps) * weight
        out.copy_(out + normed if accumulate else normed)

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        heads = qkv[:, : weights.numel()].unflatten(1, weights.shape)
        heads.copy_(_rms_normalize(heads, eps) * weights)

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit) + activation.up_offset
        sigmoid = torch.sigmoid(gate * (activation.linear + activation.cubic * gate * gate))
        out.copy_(sigmoid * up if activation.is_sigmoid else gate * sigmoid * up)

    def rope(self, queries: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        _rotate(queries.unflatten(1, (-1, cos_sin.shape[1])), cos_sin, positions)

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch, cache: _KvLayer) -> None:
        num_kv_heads, head_dim = cache.heads.shape[-2:]
        heads = qkv.unflatten(1, (-1, head_dim))  # [num_rows, num_heads + 2 * num_kv_heads, head_dim]
        queries_and_keys = heads[:, :-num_kv_heads]
        keys = queries_and_keys[:, -num_kv_heads:]
        values = heads[:, -num_kv_heads:]
        _rotate(queries_and_keys, cos_sin, batch.positions)

        pages = batch.page_table[batch.sequences, batch.positions // PAGE_SIZE]
        slots = batch.positions % PAGE_SIZE
        if cache.scales is None:
            stored = torch.stack([keys, values])
        else:
            stored, scales = round_to_int8(torch.stack([hadamard_transform(keys), values]))
            cache.scales[:, pages, slots] = torch.where(scales.isfinite(), scales, torch.nan)
        cache.heads[:, pages, slots] = stored.to(cache.heads.dtype)

    def attention(
        self,
        qkv: Tensor,
        batch: ForwardBatch,
        cache: _KvLayer,
        scale: float,
        out: Tensor,
        window: int = NO_WINDOW,
        sinks: Tensor | None = None,
        skips_first_key: bool = False,
        window_ends: Tensor | None = None,
    ) -> None:
        head_dim = cache.heads.shape[-1]
        queries = qkv[:, : out.shape[1]].unflatten(1, (-1, head_dim))  # [num_rows, num_heads, head_dim]
        if cache.scales is not None:
            queries = hadamard_transform(queries) / hadamard_size(head_dim)
        window_starts = (batch.positions if window_ends is None else window_ends) + 1 - window
        for sequence in batch.sequences.unique().tolist():
            sequence_rows = (batch.sequences == sequence).nonzero().flatten()
            seq_len = int(batch.positions[sequence_rows].max()) + 1
            first_key = max(int(window_starts[sequence_rows].min()), 0)
            key_positions = torch.arange(first_key, seq_len, device=self.device)
            pages = batch.page_table[sequence, key_positions // PAGE_SIZE]
            cached = cache.heads[:, pages, key_positions % PAGE_SIZE]  # [2, num_keys, num_kv_heads, head_dim]
            if cache.scales is not None:
                cached = cached * cache.scales[:, pages, key_positions % PAGE_SIZE]
            keys, values = cached.transpose(1, 2).float()
            for rows in sequence_rows.split(_QUERY_CHUNK_SIZE):
                distance = batch.positions[rows, None] - key_positions
                mask = (distance >= 0) & (key_positions >= window_starts[rows, None])
                if skips_first_key:
                    mask &= (key_positions > 0) | (distance == 0)
                attended = _attend(queries[rows].transpose(0, 1), keys, values, mask, scale, sinks)
                out[rows] = attended.transpose(0, 1).flatten(1)

    gated_delta_rule = staticmethod(recurrent_reference.gated_delta_rule)

    def topk_softmax(self, router_logits: Tensor, renormalize: bool, topk_ids: Tensor, topk_weights: Tensor) -> None:
        top_k = topk_ids.shape[1]
        ids = router_logits.argsort(descending=True, stable=True)[:, :top_k]
        topk_ids.copy_(ids)
        if renormalize:
            topk_weights.copy_(router_logits.gather(1, ids).softmax(-1))
        else:
            topk_weights.copy_(router_logits.softmax(-1).gather(1, ids))

    def moe_matmul(self, x: Tensor, matrix: _Matrix, topk_ids: Tensor, out: Tensor) -> None:
        num_outputs = out.shape[1]
        outputs_per_expert = math.ceil(num_outputs / EXPERT_ALIGN) * EXPERT_ALIGN
        for expert in topk_ids.unique().tolist():
            first_output = expert * outputs_per_expert
            outputs = slice(first_output, first_output + num_outputs)
            expert_matrix = matrix.select_outputs(outputs, expert)
            out_rows = (topk_ids.flatten() == expert).nonzero().flatten()
            out_rows_per_x_row = len(out) // len(x)  # top_k or 1
            product = out.new_empty(len(out_rows), num_outputs)
            self.matmul(x[out_rows // out_rows_per_x_row], expert_matrix, product)
            out[out_rows] = product

    def moe_sum(self, x: Tensor, topk_weights: Tensor, out: Tensor, accumulate: bool = True) -> None:
        num_rows, top_k = topk_weights.shape
        weighted_sum = (x.view(num_rows, top_k, -1) * topk_weights[..., None]).sum(1)
        out.copy_(out + weighted_sum if accumulate else weighted_sum)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        return logits.argsort(descending=True, stable=True)[:count].tolist()

    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
        row_max = logits.max()
        if not row_max.isfinite():
            return logits.clone()
        kept = logits.sort(descending=True).values
        if 0 < top_k < len(kept):
            kept = kept[kept >= kept[top_k - 1]]
        if top_p < 1:
            cumulative_probs = kept.cpu().double().softmax(-1).cumsum(-1)  # some devices lack float64
            num_kept = int((cumulative_probs < top_p).sum()) + 1
            kept = kept[:num_kept]
        threshold = kept[-1]
        if min_p > 0:
            threshold = torch.maximum(threshold, row_max + math.log(min_p))
        return logits.masked_fill(logits < threshold, -math.inf)

    def synthid_tournament(self, logits: Tensor, g_values: Tensor) -> Tensor:
        probs = logits.softmax(-1)
        for g in g_values:
            expected_g = (g * probs).sum()
            probs = probs * (1 + g - expected_g)
        return probs.clamp(min=0).log()  # rounding can leave a probability just below zero

    def _sample_row(self, logits: Tensor, noise_key: int | None, max_margin: float) -> SampledToken:
        scores = logits
        if noise_key is not None:
            scores = logits.cpu() + gumbel_noise(noise_key, len(logits))  # some devices lack float64
        # The padding gives a vocabulary of one token a second best. `topk` ranks NaN highest.
        best, second_best = F.pad(scores, (0, 1), value=-math.inf).topk(2).values.tolist()
        if not math.isfinite(best):
            return SampledToken(token=-1, margin=0.0)
        return SampledToken(token=int(scores.argmax()), margin=min(best - second_best, max_margin))
