"""`logit_bias`."""

import torch

from freetoken.sampling.processor import Processor


def bias(by_token: dict[int, float], device: torch.device) -> Processor:
    tokens = torch.tensor(list(by_token), device=device)
    amounts = torch.tensor(list(by_token.values()), dtype=torch.float32, device=device)
    return lambda logits, reply: logits.index_add(0, tokens, amounts)
