"""DFlash, in the original layout and in that of the speculators library. It drafts a whole block in one pass.

The block is the last token and then mask tokens, and each mask's row gives the logits of its own position. The keys
before the block come from the target's hidden states alone, which every layer projects with its own matrices.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import msgspec
import torch
from torch import Tensor

from freetoken.kernels.interface import NO_WINDOW, ForwardBatch
from freetoken.models.config import ModelConfig
from freetoken.models.families.parts import HfConfig
from freetoken.models.heads.attention import last_key_positions, window_ends
from freetoken.models.heads.base import DraftHead, HeadLoader
from freetoken.models.heads.config import (
    FINAL_NORM,
    HeadConfig,
    check_same,
    check_target_layers,
    layer_windows,
    made_for_another_target,
    with_head_attention,
    with_section,
)
from freetoken.models.layers.base import ForwardContext


class DFlashOptions(msgspec.Struct, frozen=True):
    """The keys of its config that a plain decoder lacks."""

    mask_token_id: int
    block_size: Annotated[int, msgspec.Meta(ge=2)] = 16
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float | None = None
    is_causal: bool | None = None  # by default, the layers with a window are
    # The original layout. An id is that of the layer whose output is read.
    num_target_layers: int | None = None
    target_layer_ids: tuple[int, ...] | None = None
    conv_kernel_size: int | None = None
    # The layout of speculators. An id counts the layers passed.
    aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    draft_vocab_size: int | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(HeadConfig):
    name: ClassVar[str] = "dflash"
    options: DFlashOptions
    # speculators trains every row of a block with the window that ends before the block. The original slides it.
    shares_window: bool

    @classmethod
    def read(cls, hf: HfConfig, model: ModelConfig, target: ModelConfig) -> Self:
        options = msgspec.convert(with_section(hf, "dflash_config"), DFlashOptions)
        if options.conv_kernel_size or options.sample_from_anchor:
            key = "conv_kernel_size, as DFlash 2 has it," if options.conv_kernel_size else "sample_from_anchor"
            raise ValueError(f"{key} is not supported")
        is_from_speculators = "speculators_model_type" in hf
        if is_from_speculators and not options.aux_hidden_state_layer_ids:
            raise ValueError("aux_hidden_state_layer_ids is not set")
        check_same("the hidden size", model.hidden_size, target.hidden_size)
        if options.num_target_layers is not None:
            check_same("the number of target layers", options.num_target_layers, len(target.layers))
        if not 0 <= options.mask_token_id < target.vocab_size:
            raise made_for_another_target(
                f"its mask is token {options.mask_token_id}, but the model has {target.vocab_size} tokens"
            )
        attention_changes = []
        for window in layer_windows(hf):
            is_causal = options.is_causal
            if is_causal is None:
                is_causal = window != NO_WINDOW and not options.sliding_window_non_causal
            masking = {"sliding_window": window, "is_causal": is_causal, "has_window_ends": window != NO_WINDOW}
            attention_changes.append({"qk_norm": True} | masking)
        return cls(
            model=replace(with_head_attention(model, attention_changes), logit_softcap=options.final_logit_softcapping),
            target_layers=_target_layers(options, len(model.layers), target),
            target_hidden_size=target.hidden_size,
            options=options,
            shares_window=is_from_speculators,
        )


def _target_layers(options: DFlashOptions, num_head_layers: int, target: ModelConfig) -> tuple[int, ...]:
    if options.aux_hidden_state_layer_ids:
        check_target_layers(options.aux_hidden_state_layer_ids, target)
        return options.aux_hidden_state_layer_ids
    num_layers = len(target.layers)
    if options.target_layer_ids:
        layer_ids = list(options.target_layer_ids)
    elif num_head_layers == 1:
        layer_ids = [num_layers // 2]
    else:  # evenly spaced, from the second layer to the third last
        layer_ids = [round(1 + index * (num_layers - 4) / (num_head_layers - 1)) for index in range(num_head_layers)]
    check_target_layers([layer_id + 1 for layer_id in layer_ids], target)
    # Such a head was trained on transformers' hidden states, of which the last is normed.
    return tuple(FINAL_NORM if layer_id == num_layers - 1 else layer_id + 1 for layer_id in layer_ids)


class DFlash(DraftHead):
    def __init__(self, config: DFlashConfig, loader: HeadLoader) -> None:
        self._options = options = config.options
        super().__init__(config, loader, loader.lm_head(config, options.draft_vocab_size or config.model.vocab_size))
        self._shares_window = config.shares_window
        self._has_window = any(layer.sliding_window != NO_WINDOW for layer in config.model.attention_layers)
        self.mask_token_id = options.mask_token_id
        self.max_draft_tokens = options.block_size - 1
        weights = loader.weights
        hidden_size = config.model.hidden_size
        self._embedding = loader.embedding(config)
        self._fc = weights.load_linear("", {"fc": hidden_size}, len(config.target_layers) * hidden_size)
        self._context_norm = weights.load_norm("hidden_norm", hidden_size)
        self._final_norm = replace(self._final_norm, weight=self._final_norm.weight * options.output_multiplier)
        self._zero_bias = torch.zeros(hidden_size, dtype=torch.float32, device=weights.device)

    def begin_pass(self, context: ForwardContext, previous_rows: Sequence[int] | None = None) -> None:
        """Unless a layer is causal, every row attends as far as its block's last."""
        _reduce_over_blocks(context.batch, "amax", out=last_key_positions(context))
        if self._has_window and self._shares_window:
            _reduce_over_blocks(context.batch, "amin", out=window_ends(context)).sub_(1)
        elif self._has_window:
            window_ends(context).copy_(context.batch.positions)

    def forward(self, context: ForwardContext) -> None:
        self.kernels.embed(context.batch.tokens, self._embedding, context.residual)
        if self._options.input_embedding_scale != 1:
            self.kernels.affine(context.residual, self._options.input_embedding_scale, self._zero_bias)
        for block in self._blocks:
            block.forward(context)
        self._final_norm.apply(self.kernels, context.residual, self.hidden_states(context))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = super().compute_logits(hidden_states)
        if self.config.logit_softcap:
            self.kernels.softcap(logits, self.config.logit_softcap)
        return logits

    def _update(self, context: ForwardContext) -> None:
        x = context.operand("normed", context.hidden_size)
        self._fc.apply(self.kernels, self._target_states(context), context.residual)
        self._context_norm.apply(self.kernels, context.residual, x)
        for attention in self._attention_layers:
            attention.write_cache(context, x)


def _reduce_over_blocks(batch: ForwardBatch, reduction: str, out: Tensor) -> Tensor:
    """For each row, the least or the greatest position in its block."""
    block_indices = batch.sequences.long() + 1  # padding rows make up block 0
    by_block = batch.positions.new_empty(len(block_indices) + 1)
    by_block.scatter_reduce_(0, block_indices, batch.positions, reduction, include_self=False)
    return torch.index_select(by_block, 0, block_indices, out=out)
