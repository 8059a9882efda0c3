"""`repetition_penalty`, `presence_penalty` and `frequency_penalty`."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from freetoken.sampling.processor import Processor


def repetition(penalty: float, prompt: Sequence[int], device: torch.device) -> Processor:
    """transformers' rule, over the prompt and the reply."""
    in_prompt = torch.tensor(list(set(prompt)), device=device)

    def process(logits: Tensor, reply: Sequence[int]) -> Tensor:
        seen = torch.cat([in_prompt, torch.tensor(list(set(reply)), dtype=torch.int64, device=device)])
        scores = logits[seen]
        return logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def occurrence(presence: float, frequency: float, device: torch.device) -> Processor:
    """OpenAI's rule, over the reply alone."""

    def process(logits: Tensor, reply: Sequence[int]) -> Tensor:
        counts = Counter(reply)
        tokens = torch.tensor(list(counts), dtype=torch.int64, device=device)
        amounts = [-presence - frequency * count for count in counts.values()]
        return logits.index_add(0, tokens, torch.tensor(amounts, dtype=torch.float32, device=device))

    return process
