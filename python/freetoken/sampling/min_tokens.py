"""`min_tokens`."""

from collections.abc import Collection

import torch

from freetoken.sampling.processor import Processor


def min_tokens(count: int, stop_ids: Collection[int], device: torch.device) -> Processor:
    stops = torch.tensor(list(stop_ids), dtype=torch.int64, device=device)
    return lambda logits, reply: logits.index_fill(0, stops, -torch.inf) if len(reply) < count else logits
