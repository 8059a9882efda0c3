"""The Triton kernels behind the interface. On a CPU they run in Triton's interpreter, for tests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from freetoken.kernels.cuda import attention, matmul, matrix, moe, pointwise, sampling
from freetoken.kernels.cuda.matrix import Matrix
from freetoken.kernels.interface import NO_WINDOW, ForwardBatch, RowToSample, SampledToken
from freetoken.kv_cache import PAGE_SIZE


class KvLayer(NamedTuple):
    keys: Tensor  # [pages, heads, PAGE_SIZE, head_dim]
    values: Tensor


class CudaKernels:
    name = "triton"
    batch_invariant = True
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Graphs run one at a time and leave nothing in their scratch memory, so they all share that of the first.
        self._first_graph: torch.cuda.CUDAGraph | None = None
        if triton.knobs.runtime.interpret:
            from freetoken.kernels.cuda.interpreter import mend_interpreter

            mend_interpreter()

    def pack(self, *parts: Tensor, bits: int | None = None) -> Matrix:
        return matrix.pack(parts, bits or 0, self.device)

    def new_kv_layer(self, pages: int, heads: int, head_dim: int, dtype: torch.dtype) -> KvLayer:
        shape = (pages, heads, PAGE_SIZE, head_dim)
        return KvLayer(*(torch.zeros(shape, dtype=dtype, device=self.device) for _ in KvLayer._fields))

    def copy_page(self, cache: KvLayer, source: int, target: int) -> None:
        for half in cache:
            half[target] = half[source]

    def operand_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def bucket(self, rows: int) -> int:
        """Never more than the matmul's tiles hold anyway."""
        tallest = matmul.TILES[-1].rows
        return int(triton.next_power_of_2(rows) if rows <= tallest else triton.cdiv(rows, tallest) * tallest)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return step
        step()  # this compiles and loads the kernels, which a capture would not allow
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._first_graph.pool() if self._first_graph else None):
            step()
        self._first_graph = self._first_graph or graph
        return graph.replay

    embed = staticmethod(matrix.embed)
    affine = staticmethod(pointwise.affine)
    rms_norm = staticmethod(pointwise.rms_norm)
    qk_norm = staticmethod(pointwise.qk_norm)
    glu = staticmethod(pointwise.glu)
    topk_softmax = staticmethod(moe.topk_softmax)
    moe_matmul = staticmethod(moe.moe_matmul)
    moe_sum = staticmethod(moe.moe_sum)
    log_softmax = staticmethod(sampling.log_softmax)
    truncate = staticmethod(sampling.truncate)
    tournament = staticmethod(sampling.tournament)

    def matmul(self, x: Tensor, matrix: Matrix, out: Tensor, accumulate: bool = False) -> None:
        matmul.matmul(x, matrix, out, accumulate)

    def refine_top_logits(self, x: Tensor, matrix: Matrix, count: int, out: Tensor) -> None:
        if len(x):
            highest = out.topk(min(count, matrix.outputs), sorted=False).indices
            weights = torch.empty(*highest.shape, matrix.inputs, dtype=torch.float32, device=self.device)
            self.embed(highest.flatten(), matrix, weights)
            out.scatter_(1, highest, (weights * x[:, None]).sum(-1))

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, batch: ForwardBatch, cache: KvLayer) -> None:
        pointwise.rope_and_cache(qkv, rotations, batch, *cache)

    def attention(
        self, qkv: Tensor, batch: ForwardBatch, cache: KvLayer, scale: float, out: Tensor, window: int = NO_WINDOW
    ) -> None:
        attention.attention(qkv, batch, *cache, scale, out, window)

    def top_tokens(self, logits: Tensor, count: int) -> list[int]:
        """A library sort will do, since it adds nothing up."""
        return logits.argsort(descending=True, stable=True)[:count].tolist() if count else []

    def sample(self, choices: Sequence[RowToSample]) -> list[SampledToken]:
        if choices:
            return sampling.sample(choices)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return []
