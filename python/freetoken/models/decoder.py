"""The decoder-only transformer that runs every family, written against the kernel interface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freetoken.kernels.interface import ForwardBatch, Kernels, KvLayer, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.weights import AttentionWeights, Linear, MlpWeights, MoeWeights, WeightLoader

# A self-draft copy recomputes this many of each row's highest logits with the target's LM head.
_NUM_REFINED_LOGITS = 12


@dataclass(frozen=True, kw_only=True)
class Activations:
    """Every buffer that a forward pass writes. They are allocated once, so a pass can be captured as a CUDA graph.

    All layers share them. A row is one token of the batch.
    """

    residual: Tensor  # [rows, hidden_size]
    normed: Tensor  # [rows, hidden_size]: a block's input, and after the pass the final hidden states
    qkv: Tensor  # [rows, (num_heads + 2 * num_kv_heads) * head_dim]
    attn_output: Tensor  # [rows, num_heads * head_dim]
    gate_up: Tensor  # [rows, 2 * intermediate_size]
    glu_output: Tensor  # [rows, intermediate_size]
    block_output: Tensor  # [rows, hidden_size]: the input of a post-norm

    router_logits: Tensor  # [rows, num_experts]
    topk_ids: Tensor  # [rows, top_k]
    topk_weights: Tensor  # [rows, top_k]
    expert_gate_up: Tensor  # [rows, top_k, 2 * expert_size]
    expert_glu_output: Tensor  # [rows, top_k, expert_size]
    expert_output: Tensor  # [rows, top_k, hidden_size]

    def first_rows(self, num_rows: int) -> "Activations":
        """Returns views of the first `num_rows` rows of every buffer."""
        return Activations(**{name: buffer[:num_rows] for name, buffer in vars(self).items()})


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        max_seq_len: int,
        bits: int | None = None,
        target: "Decoder | None" = None,
    ) -> None:
        """`bits` is 8 or 4 to quantize the weights.

        With `target`, this is a self-draft copy of that model. It shares the target's embedding, has a cheaper LM head
        of its own, and uses the target's head for the highest logits only.
        """
        self.config = config
        self.kernels = kernels
        self.dtype = dtype
        self.max_seq_len = max_seq_len
        self._target = target
        self._zero_bias = torch.zeros(config.hidden_size, dtype=torch.float32, device=kernels.device)

        loader = WeightLoader(config, checkpoint, kernels, dtype, max_seq_len)
        # 4 bits cost the most accuracy in the LM head and in the first and last layers, so those get 8.
        sensitive_bits = None if bits is None else 8

        self._embedding: Matrix = loader.load_embedding(sensitive_bits) if target is None else target._embedding
        self._layers = []
        for index in range(len(config.layers)):
            is_first_or_last = index in (0, len(config.layers) - 1)
            self._layers.append(loader.load_layer(index, sensitive_bits if is_first_or_last else bits))
        self._final_norm = loader.load_final_norm()

        self._lm_head: Matrix
        self._is_lm_head_tied: bool = loader.is_lm_head_tied() if target is None else target._is_lm_head_tied
        if target is None:
            self._lm_head = self._embedding if self._is_lm_head_tied else loader.load_lm_head(sensitive_bits)
        else:
            self._lm_head = loader.load_embedding(bits) if self._is_lm_head_tied else loader.load_lm_head(bits)

    def new_kv_cache(self, num_pages: int) -> list[KvLayer]:
        """Allocates a paged KV cache, with one entry for each layer."""
        config = self.config
        return [
            self.kernels.new_kv_layer(num_pages, config.num_kv_heads, config.head_dim, self.dtype) for _ in self._layers
        ]

    def new_activations(self, num_rows: int) -> Activations:
        config = self.config
        top_k = config.moe.top_k
        expert_size = config.moe.intermediate_size
        operand_dtype = self.kernels.operand_dtype(self.dtype)  # for the buffers that only a matmul reads
        return Activations(
            residual=self._empty(num_rows, config.hidden_size),
            normed=self._empty(num_rows, config.hidden_size, dtype=operand_dtype),
            qkv=self._empty(num_rows, (config.num_heads + 2 * config.num_kv_heads) * config.head_dim),
            attn_output=self._empty(num_rows, config.num_heads * config.head_dim, dtype=operand_dtype),
            gate_up=self._empty(num_rows, 2 * config.intermediate_size),
            glu_output=self._empty(num_rows, config.intermediate_size, dtype=operand_dtype),
            block_output=self._empty(num_rows, config.hidden_size),
            router_logits=self._empty(num_rows, config.moe.num_experts),
            topk_ids=self._empty(num_rows, top_k, dtype=torch.int32),
            topk_weights=self._empty(num_rows, top_k),
            expert_gate_up=self._empty(num_rows, top_k, 2 * expert_size),
            expert_glu_output=self._empty(num_rows, top_k, expert_size, dtype=operand_dtype),
            expert_output=self._empty(num_rows, top_k, config.hidden_size),
        )

    def forward(self, batch: ForwardBatch, kv_cache: list[KvLayer], buffers: Activations) -> None:
        """Writes the batch's keys and values to the cache, and leaves its final hidden states in `buffers.normed`.

        This only calls kernels on fixed buffers, so it can be captured.
        """
        kernels = self.kernels
        eps = self.config.rms_norm_eps
        kernels.embed(batch.tokens, self._embedding, out=buffers.residual)
        if self.config.embedding_scale is not None:
            kernels.affine(buffers.residual, self.config.embedding_scale, self._zero_bias)

        # Each block reads `buffers.normed` and adds its output to `buffers.residual`.
        for layer, layer_cache in zip(self._layers, kv_cache, strict=True):
            kernels.rms_norm(buffers.residual, layer.attention.input_norm, eps, out=buffers.normed)
            self._attention(layer.attention, batch, layer_cache, buffers)
            kernels.rms_norm(buffers.residual, layer.mlp.input_norm, eps, out=buffers.normed)
            if isinstance(layer.mlp, MoeWeights):
                self._moe(layer.mlp, buffers)
            else:
                self._mlp(layer.mlp, buffers)
        kernels.rms_norm(buffers.residual, self._final_norm, eps, out=buffers.normed)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """[rows, hidden_size] -> float32 [rows, vocab_size]."""
        logits = self._empty(hidden_states.shape[0], self.config.vocab_size)
        self.kernels.matmul(hidden_states, self._lm_head, logits)
        if self._target is not None:
            # Only the highest logits decide a draft token, so only they need the target's precision.
            self.kernels.refine_top_logits(hidden_states, self._target._lm_head, _NUM_REFINED_LOGITS, logits)
        return logits

    def _attention(
        self, weights: AttentionWeights, batch: ForwardBatch, layer_cache: KvLayer, buffers: Activations
    ) -> None:
        kernels = self.kernels
        self._linear(buffers.normed, weights.qkv_proj, out=buffers.qkv)
        if weights.qk_norm is not None:
            kernels.qk_norm(buffers.qkv, weights.qk_norm, self.config.rms_norm_eps)
        kernels.rope_and_cache(buffers.qkv, weights.cos_sin_cache, batch, layer_cache)
        scale = self.config.attention_scale
        kernels.attention(
            buffers.qkv, batch, layer_cache, scale, out=buffers.attn_output, window=weights.sliding_window
        )
        self._project_into_residual(buffers.attn_output, weights.o_proj, weights.post_norm, buffers)

    def _mlp(self, weights: MlpWeights, buffers: Activations) -> None:
        self._linear(buffers.normed, weights.gate_up_proj, out=buffers.gate_up)
        self.kernels.glu(buffers.gate_up, out=buffers.glu_output, gelu=self.config.gelu)
        self._project_into_residual(buffers.glu_output, weights.down_proj, weights.post_norm, buffers)

    def _moe(self, weights: MoeWeights, buffers: Activations) -> None:
        kernels = self.kernels
        # The kernels take one row for each (token, expert) pair: [rows * top_k, width].
        gate_up = buffers.expert_gate_up.flatten(0, 1)
        glu_output = buffers.expert_glu_output.flatten(0, 1)
        expert_output = buffers.expert_output.flatten(0, 1)

        kernels.matmul(buffers.normed, weights.router, out=buffers.router_logits)
        renormalize = self.config.moe.renormalize
        kernels.topk_softmax(buffers.router_logits, renormalize, buffers.topk_ids, buffers.topk_weights)
        kernels.moe_matmul(buffers.normed, weights.gate_up_proj, buffers.topk_ids, out=gate_up)
        kernels.glu(gate_up, out=glu_output, gelu=self.config.gelu)
        kernels.moe_matmul(glu_output, weights.down_proj, buffers.topk_ids, out=expert_output)
        kernels.moe_sum(expert_output, buffers.topk_weights, out=buffers.residual)

    def _project_into_residual(self, x: Tensor, linear: Linear, post_norm: Tensor | None, buffers: Activations) -> None:
        """residual += post_norm(linear(x)). The addition is fused into the last kernel."""
        if post_norm is None:
            self._linear(x, linear, out=buffers.residual, accumulate=True)
            return
        self._linear(x, linear, out=buffers.block_output)
        eps = self.config.rms_norm_eps
        self.kernels.rms_norm(buffers.block_output, post_norm, eps, out=buffers.residual, accumulate=True)

    def _linear(self, x: Tensor, linear: Linear, out: Tensor, accumulate: bool = False) -> None:
        self.kernels.matmul(x, linear.weight, out, accumulate)
        if linear.bias is not None:
            self.kernels.affine(out, 1.0, linear.bias)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.kernels.device)
