"""Logits processors. `Sampler` chooses among them and sets their order."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from freetoken.grammar.state import GrammarState
from freetoken.kernels.interface import Kernels, RowSamplingParams

# (logits [vocab_size], the output so far) -> new logits.
#
# A processor modifies neither argument and keeps no state. It then makes no difference how many tokens a step yields,
# or whether it is also called for draft tokens that are later rejected. It also leaves every NaN a NaN, so that the
# sampler notices a broken model.
LogitsProcessor: TypeAlias = Callable[[Tensor, Sequence[int]], Tensor]

_LOWEST_FINITE_LOGIT = -1e30


def logit_bias(bias_by_token: dict[int, float], device: torch.device) -> LogitsProcessor:
    token_ids = torch.tensor(list(bias_by_token), device=device)
    biases = torch.tensor(list(bias_by_token.values()), dtype=torch.float32, device=device)
    return lambda logits, output_ids: logits.index_add(0, token_ids, biases)


def repetition_penalty(penalty: float, prompt_ids: Sequence[int], device: torch.device) -> LogitsProcessor:
    """transformers' rule, over the prompt and the output."""
    in_prompt = _upload(set(prompt_ids), torch.int64, device)

    def process(logits: Tensor, output_ids: Sequence[int]) -> Tensor:
        seen = torch.cat([in_prompt, _upload(set(output_ids), torch.int64, device)])
        scores = logits[seen]
        return logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def presence_and_frequency_penalty(presence: float, frequency: float, device: torch.device) -> LogitsProcessor:
    """OpenAI's rule, over the output alone."""

    def process(logits: Tensor, output_ids: Sequence[int]) -> Tensor:
        counts = Counter(output_ids)
        penalties = _upload((-presence - frequency * count for count in counts.values()), torch.float32, device)
        return logits.index_add(0, _upload(counts.keys(), torch.int64, device), penalties)

    return process


def min_tokens(num_tokens: int, stop_ids: Collection[int], device: torch.device) -> LogitsProcessor:
    ban_stop_tokens = logit_bias(dict.fromkeys(stop_ids, -torch.inf), device) if stop_ids else None

    def process(logits: Tensor, output_ids: Sequence[int]) -> Tensor:
        if ban_stop_tokens is None or len(output_ids) >= num_tokens:
            return logits
        return ban_stop_tokens(logits, output_ids)

    return process


def grammar_mask(grammar: GrammarState) -> LogitsProcessor:
    """The one processor with state: its mask is for the token after the committed ones, whatever `output_ids` is."""

    def process(logits: Tensor, output_ids: Sequence[int]) -> Tensor:
        banned = torch.from_numpy(grammar.banned_tokens()).to(logits.device, non_blocking=True)
        # The clamp undoes earlier bans, so that `min_tokens` gives way when the grammar allows nothing but EOS.
        logits = logits.clamp(min=_LOWEST_FINITE_LOGIT)
        return logits.masked_fill_(banned & ~logits.isnan(), -torch.inf)

    return process


def temperature_and_truncation(params: RowSamplingParams, kernels: Kernels) -> LogitsProcessor:
    """`temperature`, `top_k`, `top_p` and `min_p`, for when a processor must follow them.

    Otherwise the sampling kernel applies them itself.
    """
    return lambda logits, output_ids: params.apply(logits, kernels.truncate)


def apply_guidance(logits: Tensor, unconditional: Tensor, scale: float, kernels: Kernels) -> Tensor:
    """Classifier-free guidance, as transformers defines it. `unconditional` follows the negative prompt."""
    baseline = kernels.log_softmax(unconditional)
    return scale * (kernels.log_softmax(logits) - baseline) + baseline


def _upload(values: Iterable[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy values to the device without waiting for the work that it has queued."""
    return torch.tensor(list(values), dtype=dtype).to(device, non_blocking=True)
