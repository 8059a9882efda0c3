"""The CPU back end: a thin wrapper around the C++ kernels in csrc/.

Tensors are passed as NumPy views, so the extension is not linked against torch and works with any build of it.
"""

import contextlib
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels import _native
from freetoken.kernels.interface import (
    NO_WINDOW,
    SILU,
    Activation,
    DeltaNetWeights,
    ForwardBatch,
    RecurrentCache,
    SampledToken,
)
from freetoken.kernels.lazy_matrix import LazyMatrix, Weights, split_into_chunks
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.synchronous import SynchronousKernels
from freetoken.kernels.weight_formats import WeightFormat

_CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_MIN_MAPPING_BYTES = 256 << 20
_STRIPE_SIZE = 32  # kBlockK in csrc/weight_format.h
# A chunk is small enough to stay in the processor's caches from its reader to its place in the matrix.
_WEIGHTS_PER_CHUNK = 1 << 21
_MAX_PACKING_THREADS = 16  # they share the GIL between torch's calls


class _Arena:
    """A bump allocator for weights and the KV cache. Its memory is zeroed, and becomes resident only when written.

    Most matrices are no larger than a huge page or two, so they share large mappings in order to get huge pages.
    """

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def allocate(self, num_bytes: int) -> NDArray[np.uint8]:
        """A buffer that is aligned to a cache line."""
        if num_bytes > len(self._free):
            self._free = _map_huge_pages(max(num_bytes, _MIN_MAPPING_BYTES))
        buffer = self._free[:num_bytes]
        padding = -num_bytes % _CACHE_LINE_BYTES
        self._free = self._free[num_bytes + padding :]
        return buffer


def _map_huge_pages(num_bytes: int) -> NDArray[np.uint8]:
    """At least `num_bytes` of anonymous memory, aligned to a huge page."""
    mapping = mmap.mmap(-1, num_bytes + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    padding = -memory.ctypes.data % _HUGE_PAGE_BYTES
    return memory[padding:]


def _native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]


def _native_format(weight_format: WeightFormat) -> _native.WeightFormat:
    return _native.WeightFormat(
        weight_format.bits,
        _native.CodeKind[weight_format.codes],
        weight_format.block_size,
        _native.ScaleType[str(weight_format.scale_dtype).removeprefix("torch.")],
        _native.OffsetKind[weight_format.offsets or "none"],
        _native.GroupScaleKind[weight_format.group_scales or "none"],
        weight_format.group_size,
        weight_format.scale_divides,
    )


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """NumPy has neither bfloat16 nor 8-bit floats."""
    return tensor.reshape(-1).contiguous().view(torch.uint8).view(len(tensor), -1).numpy()


def _pad_columns(tensor: Tensor, multiple: int) -> Tensor:
    padding = -tensor.shape[1] % multiple
    return F.pad(tensor, (0, padding)) if padding else tensor


def _padded_parts(weights: Quantized) -> list[NDArray[np.uint8] | None]:
    """For whole stripes. The activations of the padding are zero, so its codes do not matter."""
    weights = weights._replace(codes=_pad_columns(weights.codes, _STRIPE_SIZE))
    if weights.group_scales is not None:
        groups_per_stripe = _STRIPE_SIZE // weights.format.group_size
        weights = weights._replace(group_scales=_pad_columns(weights.group_scales.view(torch.int8), groups_per_stripe))
    return [None if tensor is None else _bytes(tensor) for tensor in weights.tensors]


def _attention_metadata(batch: ForwardBatch) -> _native.AttentionMetadata:
    return _native.AttentionMetadata(batch.positions.numpy(), batch.sequences.numpy(), batch.page_table.numpy())


def _optional_array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.numpy()


class CpuKernels(SynchronousKernels):
    device = torch.device("cpu")
    batch_invariant = True

    def __init__(self, num_threads: int, isa: str | None = None) -> None:
        """`isa` names an instruction set. The default is the fastest that this processor supports."""
        isa = isa or _native.supported_isas()[0]
        self.name = f"cpu-{isa}"
        self._backend = _native.Backend(isa, num_threads)
        self._arena = _Arena()
        self._packing_threads = ThreadPoolExecutor(min(num_threads, _MAX_PACKING_THREADS))

    def quantize(self, weights: Tensor, weight_format: WeightFormat) -> Quantized:
        num_outputs, num_inputs = weights.shape
        padded = _pad_columns(weights, weight_format.block_size)
        quantized = Quantized.empty(weight_format, num_outputs, padded.shape[1])
        parts = [None if tensor is None else _bytes(tensor) for tensor in quantized.tensors]
        self._backend.quantize(_bytes(padded), _native_dtype(weights.dtype), _native_format(weight_format), parts)
        return quantized._replace(codes=quantized.codes[:, :num_inputs])

    def pack(self, *parts: Weights, input_orders: Tensor | None = None) -> _native.Matrix:
        first = LazyMatrix.of(parts[0])
        native_format = _native_format(first.format) if first.format else None
        layout = (self._backend, _native_dtype(first.dtype), native_format, sum(map(len, parts)), first.num_inputs)
        buffer = self._arena.allocate(_native.Matrix.num_bytes(*layout))
        matrix = _native.Matrix(*layout, buffer, None if input_orders is None else input_orders.numpy())
        self._backend.touch_pages(matrix)

        def pack_chunk(first_output: int, chunk: LazyMatrix) -> None:
            weights = chunk.read(self.device)
            if isinstance(weights, Quantized):
                self._backend.pack_quantized(_padded_parts(weights), matrix, first_output)
            else:
                self._backend.pack_plain(_bytes(weights), matrix, first_output)

        list(self._packing_threads.map(pack_chunk, *zip(*split_into_chunks(parts, _WEIGHTS_PER_CHUNK), strict=True)))
        return matrix

    def new_kv_layer(self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> _native.KvLayer:
        layout = (_native_dtype(dtype), num_pages, num_kv_heads, head_dim)
        buffer = self._arena.allocate(_native.KvLayer.num_bytes(*layout))
        return _native.KvLayer(*layout, buffer)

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

    def matmul_glu(
        self, x: Tensor, matrix: _native.Matrix, gate_up: Tensor, out: Tensor, activation: Activation
    ) -> None:
        self._backend.matmul_glu(x.numpy(), matrix, gate_up.numpy(), out.numpy(), _native.Activation(*activation))

    def refine_top_logits(self, x: Tensor, matrix: _native.Matrix, count: int, out: Tensor) -> None:
        self._backend.refine_top_logits(x.numpy(), matrix, count, out.numpy())

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._backend.copy(x.numpy(), out.numpy())

    def cache_hidden_states(self, hidden: Tensor, batch: ForwardBatch, lengths: Tensor, page_states: Tensor) -> None:
        metadata = _attention_metadata(batch)
        self._backend.cache_hidden_states(hidden.numpy(), metadata, lengths.numpy(), page_states.numpy())

    def previous_hidden_states(self, hidden: Tensor, batch: ForwardBatch, page_states: Tensor, out: Tensor) -> None:
        metadata = _attention_metadata(batch)
        self._backend.previous_hidden_states(hidden.numpy(), metadata, page_states.numpy(), out.numpy())

    def affine(self, x: Tensor, scale: float, bias: Tensor) -> None:
        self._backend.affine(x.numpy(), scale, bias.numpy())

    def indexed_affine(self, x: Tensor, indices: Tensor, scales: Tensor | None, biases: Tensor | None) -> None:
        self._backend.indexed_affine(x.numpy(), indices.numpy(), _optional_array(scales), _optional_array(biases))

    def softcap(self, x: Tensor, cap: float) -> None:
        self._backend.softcap(x.numpy(), cap)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        self._backend.rms_norm(x.numpy(), weight.numpy(), eps, out.numpy(), accumulate)

    def qk_norm(self, qkv: Tensor, weights: Tensor, eps: float) -> None:
        self._backend.qk_norm(qkv.numpy(), weights.numpy(), eps)

    def glu(self, gate: Tensor, up: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        self._backend.glu(gate.numpy(), up.numpy(), out.numpy(), _native.Activation(*activation))

    def rope(self, queries: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        self._backend.rope(queries.numpy(), cos_sin.numpy(), positions.numpy())

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch, cache: _native.KvLayer) -> None:
        self._backend.rope_and_cache(qkv.numpy(), cos_sin.numpy(), _attention_metadata(batch), cache)

    def attention(
        self,
        qkv: Tensor,
        batch: ForwardBatch,
        cache: _native.KvLayer,
        scale: float,
        out: Tensor,
        window: int = NO_WINDOW,
        sinks: Tensor | None = None,
        skips_first_key: bool = False,
        window_ends: Tensor | None = None,
    ) -> None:
        metadata = _attention_metadata(batch)
        options = (window, _optional_array(sinks), skips_first_key, _optional_array(window_ends))
        self._backend.attention(qkv.numpy(), metadata, cache, scale, out.numpy(), *options)

    def gated_delta_rule(
        self,
        inputs: Tensor,
        weights: DeltaNetWeights,
        batch: ForwardBatch,
        state_table: Tensor,
        cache: RecurrentCache,
        out: Tensor,
    ) -> None:
        layer = _native.DeltaNetLayer(*(tensor.numpy() for tensor in (*weights, *cache)))
        metadata = _attention_metadata(batch)
        self._backend.gated_delta_rule(inputs.numpy(), layer, metadata, state_table.numpy(), out.numpy())

    def topk_softmax(self, router_logits: Tensor, renormalize: bool, topk_ids: Tensor, topk_weights: Tensor) -> None:
        self._backend.topk_softmax(router_logits.numpy(), renormalize, topk_ids.numpy(), topk_weights.numpy())

    def moe_matmul(self, x: Tensor, matrix: _native.Matrix, topk_ids: Tensor, out: Tensor) -> None:
        self._backend.moe_matmul(x.numpy(), matrix, topk_ids.numpy(), out.numpy())

    def moe_sum(self, x: Tensor, topk_weights: Tensor, out: Tensor, accumulate: bool = True) -> None:
        self._backend.moe_sum(x.numpy(), topk_weights.numpy(), out.numpy(), accumulate)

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

    def synthid_tournament(self, logits: Tensor, g_values: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self._backend.synthid_tournament(logits.numpy(), g_values.contiguous().numpy(), out.numpy())
        return out

    def _sample_row(self, logits: Tensor, noise_key: int | None, max_margin: float) -> SampledToken:
        token, margin = self._backend.sample_row(logits.numpy(), noise_key, max_margin)
        return SampledToken(token, margin)
