"""A Llama decoder, written once against the kernel interface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels.interface import Batch, Kernels, KvLayer, Matrix
from freetoken.models.checkpoint import Checkpoint
from freetoken.models.config import ModelConfig
from freetoken.models.rope import rope_frequencies, rope_table

_CONTENDERS = 12


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Activations:
    """Every buffer that a forward pass writes, each `[rows, width]`. All layers use the same ones."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor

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
        self._rotations = rope_table(rope_frequencies(config.rope, config.head_dim), context).to(kernels.device)

        if f"model.layers.{config.layers}.input_layernorm.weight" in checkpoint:
            raise StartupError(f"the checkpoint has more layers than the {config.layers} in config.json")
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
        # Most of the harm of 4 bits is done in the head and in the first and last layers.
        careful, outer = 8 if bits else None, (0, config.layers - 1)

        def norm(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", hidden).to(kernels.device, torch.float32, copy=True)

        def matrix(prefix: str, bits: int | None, inputs: int, **outputs: int) -> Matrix:
            """The named projections of one input, stacked so that a single matmul does them all."""
            parts = [checkpoint.read(f"{prefix}{name}.weight", size, inputs) for name, size in outputs.items()]
            return kernels.pack(*(part.to(dtype) for part in parts), bits=bits)

        def layer(name: str, bits: int | None) -> Layer:
            return Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                qkv=matrix(f"{name}.self_attn.", bits, hidden, q_proj=q, k_proj=kv, v_proj=kv),
                attention_out=matrix(f"{name}.self_attn.", bits, q, o_proj=hidden),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                gate_up=matrix(f"{name}.mlp.", bits, hidden, gate_proj=inner, up_proj=inner),
                down=matrix(f"{name}.mlp.", bits, inner, down_proj=hidden),
            )

        def table(prefix: str, name: str) -> Matrix:
            return matrix(prefix, bits if original else careful, hidden, **{name: config.vocab_size})

        self._embedding: Matrix = original._embedding if original else table("model.", "embed_tokens")
        self._layers = [layer(f"model.layers.{i}", careful if i in outer else bits) for i in range(config.layers)]
        self._norm = norm("model.norm")
        if config.tied_head:
            self._head: Matrix = table("model.", "embed_tokens") if original else self._embedding
        else:
            self._head = table("", "lm_head")

    def new_cache(self, pages: int) -> list[KvLayer]:
        return [
            self.kernels.new_kv_layer(pages, self.config.kv_heads, self.config.head_dim, self.dtype)
            for _ in self._layers
        ]

    def new_activations(self, rows: int) -> Activations:
        c, operand = self.config, self.kernels.operand_dtype(self.dtype)
        return Activations(
            hidden=self._buffer(rows, c.hidden_size),
            normed=self._buffer(rows, c.hidden_size, operand),
            qkv=self._buffer(rows, (c.heads + 2 * c.kv_heads) * c.head_dim),
            attended=self._buffer(rows, c.heads * c.head_dim, operand),
            gate_up=self._buffer(rows, 2 * c.intermediate_size),
            gated=self._buffer(rows, c.intermediate_size, operand),
        )

    def forward(self, batch: Batch, cache: list[KvLayer], x: Activations) -> None:
        """Add the batch to the cache, and leave its final states in `x.normed`. Can be captured."""
        k, eps, scale = self.kernels, self.config.norm_eps, self.config.head_dim**-0.5
        k.embed(batch.tokens, self._embedding, out=x.hidden)
        for layer, kv in zip(self._layers, cache, strict=True):
            k.rms_norm(x.hidden, layer.attention_norm, eps, out=x.normed)
            k.matmul(x.normed, layer.qkv, out=x.qkv)
            k.rope_store(x.qkv, self._rotations, batch, kv)
            k.attention(x.qkv, batch, kv, scale, out=x.attended)
            k.matmul(x.attended, layer.attention_out, out=x.hidden, accumulate=True)

            k.rms_norm(x.hidden, layer.mlp_norm, eps, out=x.normed)
            k.matmul(x.normed, layer.gate_up, out=x.gate_up)
            k.silu_mul(x.gate_up, out=x.gated)
            k.matmul(x.gated, layer.down, out=x.hidden, accumulate=True)
        k.rms_norm(x.hidden, self._norm, eps, out=x.normed)

    def logits(self, states: Tensor) -> Tensor:
        out = self._buffer(states.shape[0], self.config.vocab_size)
        self.kernels.matmul(states, self._head, out)
        if self._original:  # the few logits that decide a draft get the original's precision
            self.kernels.refine(states, self._original._head, _CONTENDERS, out)
        return out

    def _buffer(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(rows, width, dtype=dtype, device=self.kernels.device)
