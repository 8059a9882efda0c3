"""The `AsyncKernels` interface, implemented in Triton. With TRITON_INTERPRET=1 it also runs on a CPU, for tests."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from freetoken.kernels import quantize_reference
from freetoken.kernels.cuda import (
    attention,
    delta_net,
    gather,
    hidden_states,
    matmul,
    matrix,
    moe,
    pointwise,
    processors,
    refine,
    request_table,
    sampling,
)
from freetoken.kernels.cuda.gpu import describe_gpu
from freetoken.kernels.cuda.kv_cache import KvLayer
from freetoken.kernels.cuda.matrix import Matrix
from freetoken.kernels.cuda.stream import CudaStream
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch, unfused_matmul_glu
from freetoken.kernels.lazy_matrix import Weights
from freetoken.kernels.step import Event
from freetoken.kernels.step_reference import HostStream

# The heights of the shortest and the tallest matmul tile. A matmul computes whole tiles, so finer steps gain little.
_MIN_GRAPH_SIZE_STEP = 8
_MAX_GRAPH_SIZE_STEP = 128


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Destroying a CUDA graph while another is captured fails that capture, and the collector may do so at any time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaKernels:
    name = "triton"
    batch_invariant = True
    asynchronous: Literal[True] = True

    def __init__(self, device: torch.device, use_assembly: bool = True) -> None:
        self.device = device
        self.gpu = describe_gpu(device, use_assembly and not triton.knobs.runtime.interpret)
        self._stream = CudaStream(device) if device.type == "cuda" else HostStream()
        # Every graph shares the first one's memory pool. That is safe because graphs are replayed one at a time, and
        # none keeps a result in the pool.
        self._first_graph: torch.cuda.CUDAGraph | None = None
        if triton.knobs.runtime.interpret:
            from freetoken.kernels.cuda.interpreter import patch_interpreter

            patch_interpreter()

    quantize = staticmethod(quantize_reference.quantize)

    def pack(self, *parts: Weights, input_orders: Tensor | None = None) -> Matrix:
        return matrix.pack(parts, input_orders, self.device)

    def new_kv_layer(self, num_pages: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype) -> KvLayer:
        return KvLayer.allocate(num_pages, num_kv_heads, head_dim, dtype, self.device)

    def copy_page(self, cache: KvLayer, source: int, target: int) -> None:
        cache.copy_page(source, target)

    def operand_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return weight_dtype

    def padded_num_rows(self, num_rows: int) -> int:
        """The CUDA graph size: 1, 2, 4, 8, 16, 24 ... 64, 80 ... 128, 160 ... 256, 320 ... 512, 640, 768 and so on.

        Above 32 rows, less than a fifth of a graph is padding. Each size costs a capture at start-up, and there are 27
        up to 1,024 rows.
        """
        power_of_two = 1 << (num_rows - 1).bit_length()
        if power_of_two <= _MIN_GRAPH_SIZE_STEP:
            return power_of_two
        step = min(max(power_of_two // 8, _MIN_GRAPH_SIZE_STEP), _MAX_GRAPH_SIZE_STEP)
        return num_rows + -num_rows % step

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return step
        step()  # a warm-up, because kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        pool = None if self._first_graph is None else self._first_graph.pool()
        with _garbage_collection_paused(), torch.cuda.graph(graph, pool):
            step()
        if self._first_graph is None:
            self._first_graph = graph
        return graph.replay

    embed = staticmethod(gather.embed)
    refine_top_logits = staticmethod(refine.refine_top_logits)
    copy = staticmethod(gather.copy)
    cache_hidden_states = staticmethod(hidden_states.cache_hidden_states)
    previous_hidden_states = staticmethod(hidden_states.previous_hidden_states)
    affine = staticmethod(pointwise.affine)
    indexed_affine = staticmethod(pointwise.indexed_affine)
    softcap = staticmethod(pointwise.softcap)
    rope = staticmethod(pointwise.rope)
    gated_delta_rule = staticmethod(delta_net.gated_delta_rule)
    rms_norm = staticmethod(pointwise.rms_norm)
    qk_norm = staticmethod(pointwise.qk_norm)
    glu = staticmethod(pointwise.glu)
    topk_softmax = staticmethod(moe.topk_softmax)
    moe_sum = staticmethod(moe.moe_sum)

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool = False) -> None:
        matmul.matmul(x, matrix, out, accumulate, self.gpu)

    matmul_glu = unfused_matmul_glu

    def moe_matmul(self, x: Tensor, matrix: Matrix, topk_ids: Tensor, out: Tensor) -> None:
        moe.moe_matmul(x, matrix, topk_ids, out, self.gpu)

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch, cache: KvLayer) -> None:
        pointwise.rope_and_cache(qkv, cos_sin, batch, cache)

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
        attention.attention(qkv, batch, cache, scale, out, window, sinks, skips_first_key, window_ends, self.gpu)

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._stream.upload(array)

    def download(self, *tensors: Tensor) -> Callable[[], list[NDArray[Any]]]:
        return self._stream.download(*tensors)

    def record_event(self) -> Event:
        return self._stream.record_event()

    resolve_inputs = staticmethod(request_table.resolve_inputs)
    store_drafts = staticmethod(request_table.store_drafts)
    accept = staticmethod(request_table.accept)
    process_logits = staticmethod(processors.process_logits)
    apply_watermark = staticmethod(processors.apply_watermark)
    sample_rows = staticmethod(sampling.sample_rows)
    logprobs = staticmethod(sampling.logprobs)
