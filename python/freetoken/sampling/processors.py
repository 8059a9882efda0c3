"""`repetition_penalty`, `presence_penalty` and `frequency_penalty`."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from freetoken.sampling.processor import Processor


def _send(values: Iterable[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return torch.tensor(list(values), dtype=dtype).to(device, non_blocking=True)


def repetition(penalty: float, prompt: Sequence[int], device: torch.device) -> Processor:
    """transformers' rule, over the prompt and the reply."""
    in_prompt = _send(set(prompt), torch.int64, device)

    def process(logits: Tensor, reply: Sequence[int]) -> Tensor:
        seen = torch.cat([in_prompt, _send(set(reply), torch.int64, device)])
        scores = logits[seen]
        return logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    return process


def occurrence(presence: float, frequency: float, device: torch.device) -> Processor:
    """OpenAI's rule, over the reply alone."""

    def process(logits: Tensor, reply: Sequence[int]) -> Tensor:
        counts = Counter(reply)
        amounts = _send((-presence - frequency * count for count in counts.values()), torch.float32, device)
        return logits.index_add(0, _send(counts, torch.int64, device), amounts)

    return process
