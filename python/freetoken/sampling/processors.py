"""Logits processors for one row at a time. `Sampler` chooses among them and sets their order."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from freetoken.grammar.state import GrammarState
from freetoken.kernels.interface import LOWEST_FINITE_LOGIT, RowSamplingParams, SyncKernels

# (logits [vocab_size], the output so far, a draft model's tokens after that) -> new logits.
#
# A processor modifies no argument, and its result depends on nothing else. It then makes no difference how many tokens
# a step yields, or whether it is also called for draft tokens that are later rejected. The output only grows from call
# to call, so a processor may keep running totals of it. It also leaves every NaN a NaN, so that the sampler notices a
# broken model.
LogitsProcessor: TypeAlias = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]


def logit_bias(bias_by_token: dict[int, float], device: torch.device) -> LogitsProcessor:
    token_ids = torch.tensor(list(bias_by_token), device=device)
    biases = torch.tensor(list(bias_by_token.values()), dtype=torch.float32, device=device)
    return lambda logits, output_ids, draft_ids: logits.index_add(0, token_ids, biases)


def min_tokens(num_tokens: int, stop_ids: Collection[int], device: torch.device) -> LogitsProcessor:
    ban_stop_tokens = logit_bias(dict.fromkeys(stop_ids, -torch.inf), device) if stop_ids else None

    def process(logits: Tensor, output_ids: Sequence[int], draft_ids: Sequence[int]) -> Tensor:
        if ban_stop_tokens is None or len(output_ids) + len(draft_ids) >= num_tokens:
            return logits
        return ban_stop_tokens(logits, output_ids, draft_ids)

    return process


def grammar_mask(grammar: GrammarState) -> LogitsProcessor:
    """The one processor with state: its mask is for the token after the output, whatever the drafts are."""

    def process(logits: Tensor, output_ids: Sequence[int], draft_ids: Sequence[int]) -> Tensor:
        banned = torch.from_numpy(grammar.banned_tokens()).to(logits.device, non_blocking=True)
        # The clamp undoes earlier bans, so that `min_tokens` gives way when the grammar allows nothing but EOS.
        logits = logits.clamp(min=LOWEST_FINITE_LOGIT)
        return logits.masked_fill_(banned & ~logits.isnan(), -torch.inf)

    return process


def temperature_and_truncation(params: RowSamplingParams, kernels: SyncKernels) -> LogitsProcessor:
    """`temperature`, `top_k`, `top_p` and `min_p`, for when a processor must follow them.

    Otherwise the sampling kernel applies them itself.
    """
    return lambda logits, output_ids, draft_ids: params.apply(logits, kernels.truncate)


def apply_guidance(logits: Tensor, unconditional: Tensor, scale: float, kernels: SyncKernels) -> Tensor:
    """Classifier-free guidance, as transformers defines it. `unconditional` follows the negative prompt."""
    baseline = kernels.log_softmax(unconditional)
    return scale * (kernels.log_softmax(logits) - baseline) + baseline
