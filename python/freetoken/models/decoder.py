"""One decoder for every family, written once against the kernel interface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch, Kernels, KvLayer, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.weights import Attention, Linear, Mlp, WeightReader

_CONTENDERS = 12


@dataclass(frozen=True)
class Activations:
    """Every buffer that a forward pass writes, each with a row for each of the batch. All layers use the same ones."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor
    branch: Tensor  # what a block adds to `hidden`, where that needs a norm first

    routing: Tensor
    chosen: Tensor
    shares: Tensor
    expert_gate_up: Tensor  # [rows, chosen, width], as the next two are
    expert_gated: Tensor
    expert_out: Tensor

    def first(self, rows: int) -> "Activations":
        return Activations(*(buffer[:rows] for buffer in vars(self).values()))


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        context: int,
        bits: int | None = None,
        original: "Decoder | None" = None,
    ) -> None:
        """With `bits` the weights are quantized. A copy made for drafting uses its `original`'s embedding and head."""
        self.config = config
        self.kernels = kernels
        self.dtype = dtype
        self.context = context
        self._original = original
        self._no_bias = torch.zeros(config.hidden_size, dtype=torch.float32, device=kernels.device)

        read = WeightReader(config, checkpoint, kernels, dtype, context)
        # Most of the harm of 4 bits is done in the head and in the first and last layers.
        careful, outer = 8 if bits else None, (0, len(config.layers) - 1)
        layer_bits = [careful if index in outer else bits for index in range(len(config.layers))]
        self._embedding: Matrix = original._embedding if original else read.embedding(careful)
        self._layers = [(read.attention(*each), read.mlp(*each)) for each in enumerate(layer_bits)]
        self._norm = read.final_norm()
        tied = original._head is original._embedding if original else read.ties_head()
        if tied:
            self._head: Matrix = read.embedding(bits) if original else self._embedding
        else:
            self._head = read.head(bits if original else careful)

    def new_cache(self, pages: int) -> list[KvLayer]:
        return [
            self.kernels.new_kv_layer(pages, self.config.kv_heads, self.config.head_dim, self.dtype)
            for _ in self._layers
        ]

    def new_activations(self, rows: int) -> Activations:
        c, operand = self.config, self.kernels.operand_dtype(self.dtype)
        experts, chosen, size = c.experts.num_experts, c.experts.chosen, c.experts.size
        return Activations(
            hidden=self._buffer(rows, c.hidden_size),
            normed=self._buffer(rows, c.hidden_size, dtype=operand),
            qkv=self._buffer(rows, (c.heads + 2 * c.kv_heads) * c.head_dim),
            attended=self._buffer(rows, c.heads * c.head_dim, dtype=operand),
            gate_up=self._buffer(rows, 2 * c.intermediate_size),
            gated=self._buffer(rows, c.intermediate_size, dtype=operand),
            branch=self._buffer(rows, c.hidden_size),
            routing=self._buffer(rows, experts),
            chosen=self._buffer(rows, chosen, dtype=torch.int32),
            shares=self._buffer(rows, chosen),
            expert_gate_up=self._buffer(rows, chosen, 2 * size),
            expert_gated=self._buffer(rows, chosen, size, dtype=operand),
            expert_out=self._buffer(rows, chosen, c.hidden_size),
        )

    def forward(self, batch: ForwardBatch, cache: list[KvLayer], x: Activations) -> None:
        """Add the batch to the cache, and leave its final states in `x.normed`. Can be captured."""
        k, c = self.kernels, self.config
        k.embed(batch.tokens, self._embedding, out=x.hidden)
        if c.embedding_scale is not None:
            k.affine(x.hidden, c.embedding_scale, self._no_bias)
        for (attention, mlp), kv in zip(self._layers, cache, strict=True):
            k.rms_norm(x.hidden, attention.norm, c.rms_norm_eps, out=x.normed)
            self._attend(attention, batch, kv, x)
            k.rms_norm(x.hidden, mlp.norm, c.rms_norm_eps, out=x.normed)
            (self._dense if mlp.router is None else self._sparse)(mlp, x)
        k.rms_norm(x.hidden, self._norm, c.rms_norm_eps, out=x.normed)

    def logits(self, states: Tensor) -> Tensor:
        out = self._buffer(states.shape[0], self.config.vocab_size)
        self.kernels.matmul(states, self._head, out)
        if self._original:  # the few logits that decide a draft get the original's precision
            self.kernels.refine_top_logits(states, self._original._head, _CONTENDERS, out)
        return out

    def _attend(self, block: Attention, batch: ForwardBatch, kv: KvLayer, x: Activations) -> None:
        k, c = self.kernels, self.config
        self._project(x.normed, block.qkv, out=x.qkv)
        if block.head_norms is not None:
            k.qk_norm(x.qkv, block.head_norms, c.rms_norm_eps)
        k.rope_and_cache(x.qkv, block.rotations, batch, kv)
        k.attention(x.qkv, batch, kv, c.attention_scale, out=x.attended, window=block.window)
        self._add_to_hidden(x.attended, block.out, block.post_norm, x)

    def _dense(self, block: Mlp, x: Activations) -> None:
        self._project(x.normed, block.gate_up, out=x.gate_up)
        self.kernels.glu(x.gate_up, out=x.gated, gelu=self.config.gelu)
        self._add_to_hidden(x.gated, block.down, block.post_norm, x)

    def _sparse(self, block: Mlp, x: Activations) -> None:
        k = self.kernels
        gate_up, gated, out = (each.flatten(0, 1) for each in (x.expert_gate_up, x.expert_gated, x.expert_out))
        k.matmul(x.normed, block.router, out=x.routing)
        k.topk_softmax(x.routing, self.config.experts.renormalize, x.chosen, x.shares)
        k.moe_matmul(x.normed, block.gate_up.matrix, x.chosen, out=gate_up)
        k.glu(gate_up, out=gated, gelu=self.config.gelu)
        k.moe_matmul(gated, block.down.matrix, x.chosen, out=out)
        k.moe_sum(out, x.shares, out=x.hidden)

    def _add_to_hidden(self, inputs: Tensor, linear: Linear, norm: Tensor | None, x: Activations) -> None:
        if norm is None:
            self._project(inputs, linear, out=x.hidden, accumulate=True)
        else:
            self._project(inputs, linear, out=x.branch)
            self.kernels.rms_norm(x.branch, norm, self.config.rms_norm_eps, out=x.hidden, accumulate=True)

    def _project(self, inputs: Tensor, linear: Linear, out: Tensor, accumulate: bool = False) -> None:
        self.kernels.matmul(inputs, linear.matrix, out, accumulate)
        if linear.bias is not None:
            self.kernels.affine(out, 1.0, linear.bias)

    def _buffer(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.kernels.device)
