"""Inputs for the attention kernels of a CPU."""

import math
from itertools import pairwise

import torch

from freetoken.kernels.interface import NO_WINDOW, ForwardBatch
from freetoken.kv_cache import PAGE_SIZE


class PagedSequence:
    """One sequence in shuffled pages. Its cache starts out full of NaN, so using a stale slot spoils the result."""

    def __init__(self, num_heads, num_kv_heads, head_dim, dtype, seq_len, window=NO_WINDOW, has_sinks=False):
        self.num_pages = math.ceil(seq_len / PAGE_SIZE)
        self.cache_shape = (self.num_pages, num_kv_heads, head_dim)
        self.dtype = dtype
        self.window = window
        self.scale = head_dim**-0.5
        self.sinks = torch.randn(num_heads) + 3 if has_sinks else None
        self.out_width = num_heads * head_dim
        self.qkv = torch.randn(seq_len, (num_heads + 2 * num_kv_heads) * head_dim)
        angles = torch.randn(self.num_pages * PAGE_SIZE, head_dim // 2)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.page_table = torch.randperm(self.num_pages, dtype=torch.int32)[None]

    def batch(self, start, end):
        positions = torch.arange(start, end, dtype=torch.int32)
        zeros = torch.zeros_like(positions)
        return ForwardBatch(zeros, positions, zeros, self.page_table)

    def stale_cache(self, kernels):
        cache = kernels.new_kv_layer(*self.cache_shape, self.dtype)
        nans = torch.full((len(self.cos_sin), self.qkv.shape[1]), torch.nan)
        kernels.rope_and_cache(nans, self.cos_sin, self.batch(0, len(nans)), cache)
        return cache

    def attend(self, kernels, cache, start, end):
        """Caches positions [start, end), and attends with their queries alone, as a layer that shares a cache does."""
        batch = self.batch(start, end)
        qkv = self.qkv[start:end].clone()
        kernels.rope_and_cache(qkv, self.cos_sin, batch, cache)
        queries = qkv[:, : self.out_width].clone()
        out = torch.full_like(queries, torch.nan)
        kernels.attention(queries, batch, cache, self.scale, out, self.window, self.sinks)
        assert torch.equal(queries, qkv[:, : self.out_width])
        return out

    def run(self, kernels, chunk_boundaries=()):
        cache = self.stale_cache(kernels)
        chunks = pairwise([0, *chunk_boundaries, len(self.qkv)])
        return torch.cat([self.attend(kernels, cache, start, end) for start, end in chunks])
