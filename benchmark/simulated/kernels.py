"""A back end that does no arithmetic. It queues each launch at its cost on an H100, and waits where CUDA would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmark.simulated import costs, model
from benchmark.simulated.costs import GRAPH_LAUNCH_SECONDS, KERNEL_LAUNCH_SECONDS, KernelCosts
from benchmark.simulated.timeline import Timeline
from freetoken.kernels.cuda.backend import CudaKernels
from freetoken.kernels.interface import ForwardBatch, RowToSample, SampledToken


class _Matrix(NamedTuple):
    num_weights: int
    bits: int


@dataclass
class _Graph:
    """What a forward pass did while it was captured."""

    matrices: list[_Matrix] = field(default_factory=list)
    batch: ForwardBatch | None = None
    hidden_states: Tensor | None = None


class SimulatedKernels:
    name = "simulated"
    device = torch.device("cpu")
    batch_invariant = True
    asynchronous = True

    def __init__(self, timeline: Timeline, kernel_costs: KernelCosts, acceptance: float) -> None:
        self.acceptance = acceptance
        self._timeline = timeline
        self._costs = kernel_costs
        self._capturing: _Graph | None = None
        # Logits are never written. These stand for the latest ones.
        self._logits_address = 0
        self._states = np.zeros(0, np.uint32)
        self._are_drafts = False

    padded_num_rows = CudaKernels.padded_num_rows

    def pack(self, *parts: Tensor, bits: int | None = None) -> _Matrix:
        return _Matrix(sum(part.numel() for part in parts), bits or 16)

    def operand_dtype(self, weight_dtype: torch.dtype) -> torch.dtype:
        return torch.uint8  # so that gathering hidden states, which is real, takes little time

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = self._capturing = _Graph()
        step()
        self._capturing = None
        assert graph.batch is not None and graph.hidden_states is not None
        token_ids = graph.batch.tokens.numpy()
        positions = graph.batch.positions.numpy()
        sequences = graph.batch.sequences.numpy()
        states = graph.hidden_states.numpy().view(np.uint32)[:, 0]
        fixed_seconds = self._costs.other_seconds(len(positions))
        fixed_seconds += sum(self._costs.matmul_seconds(*matrix, len(positions)) for matrix in graph.matrices)

        def replay() -> None:
            with self._timeline.simulating():
                states[:] = model.hidden_states(token_ids, positions)
                is_last_row = (sequences >= 0) & (sequences != np.append(sequences[1:], -1))
                attention_seconds = self._costs.attention_seconds(
                    int(is_last_row.sum()), int(positions[is_last_row].sum()), int(positions.clip(0).sum())
                )
            self._timeline.launch(GRAPH_LAUNCH_SECONDS, fixed_seconds + attention_seconds)

        return replay

    def matmul(self, x: Tensor, matrix: _Matrix, out: Tensor, accumulate: bool = False) -> None:
        if self._capturing:
            self._capturing.matrices.append(matrix)
        elif len(x):  # the LM head
            with self._timeline.simulating():
                self._logits_address = out.data_ptr()
                self._states = x.numpy().view(np.uint32)[:, 0].copy()
                self._are_drafts = False
                seconds = self._costs.matmul_seconds(*matrix, len(x))
            self._timeline.launch(KERNEL_LAUNCH_SECONDS, seconds)

    def refine_top_logits(self, x: Tensor, matrix: _Matrix, count: int, out: Tensor) -> None:
        self._are_drafts = True
        seconds = costs.vocabulary_seconds(len(x), self._costs.refine_seconds)
        self._timeline.launch(self._costs.refine_launches * KERNEL_LAUNCH_SECONDS, seconds)

    def attention(self, qkv: Tensor, batch: ForwardBatch, *args: Any, **kwargs: Any) -> None:
        assert self._capturing
        self._capturing.batch = batch

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor, accumulate: bool = False) -> None:
        assert self._capturing
        self._capturing.hidden_states = out

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Its time is in `KernelCosts.other_seconds`."""

    new_kv_layer = embed = rope_and_cache = glu = _do_nothing

    def sample(self, rows: Sequence[RowToSample]) -> list[SampledToken]:
        # The real back end's Python for each row takes about as long as this, so the host's clock runs on.
        indices = [(row.logits.data_ptr() - self._logits_address) // (4 * model.VOCAB_SIZE) for row in rows]
        truncates = any(row.params.top_p < 1 for row in rows)
        with self._timeline.simulating():
            states = self._states[indices]
            tokens = model.target_tokens(states)
            margins = np.zeros(len(rows))
            if self._are_drafts:
                drafts = model.draft_tokens(states, self.acceptance)
                # With random weights the top-2 margin is exponential. Its mean is 1.3, and far less where 4 bits err.
                margins = np.random.default_rng(states).exponential(np.where(drafts == tokens, 1.42, 0.26))
                tokens = drafts
        if rows:
            per_row = costs.VOCABULARY_PASS_SECONDS + (costs.TOP_P_SECONDS if truncates else 0)
            self._timeline.launch(4 * KERNEL_LAUNCH_SECONDS, costs.vocabulary_seconds(len(rows), per_row))
        self._timeline.wait_until(self._timeline.stream_end)
        return [SampledToken(*pair) for pair in zip(tokens.tolist(), margins.tolist(), strict=True)]
