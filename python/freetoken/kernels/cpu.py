"""The C++ kernels in csrc/, which see tensors as NumPy arrays and so need no particular build of torch."""

import contextlib
import mmap
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels import _native
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch, SampledToken
from freetoken.kernels.synchronous import SynchronousKernels

_DTYPES = {
    torch.float32: _native.Dtype.float32,
    torch.float16: _native.Dtype.float16,
    torch.bfloat16: _native.Dtype.bfloat16,
}
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20


class _Arena:
    """Zeroed memory that becomes resident only once it is written, on huge pages where the system has them.

    Most matrices are no larger than a huge page or two, so they are cut from shared slabs.
    """

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(slab, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken


def _placement(batch: ForwardBatch) -> _native.Placement:
    return _native.Placement(batch.positions.numpy(), batch.sequences.numpy(), batch.page_table.numpy())


class CpuKernels(SynchronousKernels):
    device = torch.device("cpu")
    batch_invariant = True

    def __init__(self, threads: int, isa: str | None = None) -> None:
        isa = isa or _native.supported_isas()[0]
        self.name = f"cpu-{isa}"
        self._backend = _native.Backend(isa, threads)
        self._arena = _Arena()

    def pack(self, *parts: Tensor, bits: int | None = None) -> _native.Matrix:
        layout = (self._backend, _DTYPES[parts[0].dtype], bits or 0, sum(map(len, parts)), parts[0].shape[1])
        matrix = _native.Matrix(*layout, self._arena.take(_native.Matrix.bytes(*layout)))
        self._backend.pack([part.view(torch.uint8).numpy() for part in parts], matrix)
        return matrix

    def new_kv_layer(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> _native.KvLayer:
        layout = (_DTYPES[dtype], pages, heads, head_dim)
        return _native.KvLayer(*layout, self._arena.take(_native.KvLayer.bytes(*layout)))

    def copy_page(self, cache: _native.KvLayer, source: int, target: int) -> None:
        cache.copy_page(source, target)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        recording = _native.Recording()
        self._backend.record(recording)
        try:
            step()
        finally:
            self._backend.record(None)
        return partial(self._backend.replay, recording)

    def embed(self, tokens: Tensor, table: _native.Matrix, out: Tensor) -> None:
        self._backend.embed(tokens.numpy(), table, out.numpy())

    def matmul(self, x: Tensor, matrix: _native.Matrix, out: Tensor, accumulate: bool = False) -> None:
        self._backend.matmul(x.numpy(), matrix, out.numpy(), accumulate)

    def refine_top_logits(self, x: Tensor, matrix: _native.Matrix, count: int, out: Tensor) -> None:
        self._backend.refine(x.numpy(), matrix, count, out.numpy())

    def affine(self, x: Tensor, factor: float, bias: Tensor) -> None:
        self._backend.affine(x.numpy(), factor, bias.numpy())

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        self._backend.rms_norm(x.numpy(), weight.numpy(), eps, out.numpy(), accumulate)

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        self._backend.norm_heads(qkv.numpy(), weights.numpy(), eps)

    def glu(self, gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
        self._backend.glu(gate_up.numpy(), out.numpy(), gelu)

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, batch: ForwardBatch, cache: _native.KvLayer) -> None:
        self._backend.rope_store(qkv.numpy(), rotations.numpy(), _placement(batch), cache)

    def attention(
        self,
        qkv: Tensor,
        batch: ForwardBatch,
        cache: _native.KvLayer,
        scale: float,
        out: Tensor,
        window: int = NO_WINDOW,
    ) -> None:
        self._backend.attention(qkv.numpy(), _placement(batch), cache, scale, out.numpy(), window)

    def topk_softmax(self, logits: Tensor, normalize: bool, chosen: Tensor, shares: Tensor) -> None:
        self._backend.route(logits.numpy(), normalize, chosen.numpy(), shares.numpy())

    def moe_matmul(self, x: Tensor, matrix: _native.Matrix, chosen: Tensor, out: Tensor) -> None:
        self._backend.matmul_experts(x.numpy(), matrix, chosen.numpy(), out.numpy())

    def moe_sum(self, x: Tensor, shares: Tensor, out: Tensor) -> None:
        self._backend.mix_experts(x.numpy(), shares.numpy(), out.numpy())

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._backend.log_softmax(logits.numpy(), out.numpy())
        return out

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        return self._backend.top_tokens(logits.numpy(), count)

    def truncate(self, logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
        out = torch.empty_like(logits)
        self._backend.truncate(logits.numpy(), top_k, top_p, min_p, out.numpy())
        return out

    def tournament(self, logits: Tensor, bits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._backend.tournament(logits.numpy(), bits.contiguous().numpy(), out.numpy())
        return out

    def _sample_row(self, logits: Tensor, key: int | None, most: float) -> SampledToken:
        return SampledToken(*self._backend.lead(logits.numpy(), key, most))
