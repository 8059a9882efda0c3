"""The transform that keys go through before they are rounded to int8.

A few channels of a key are often far larger than the rest, and would take the whole range of the codes. A Hadamard
matrix H spreads each channel evenly over all of them. Queries go through it too, which restores the scores:

    (H q) . (H k) = size * (q . k)
"""

import torch
from torch import Tensor


def hadamard_size(head_dim: int) -> int:
    """The largest power of two that divides `head_dim`. Each block of that many channels is transformed on its own."""
    return head_dim & -head_dim


def hadamard_transform(heads: Tensor) -> Tensor:
    """Along the last dimension, and not normalized. Every back end adds in this order."""
    for level in range(hadamard_size(heads.shape[-1]).bit_length() - 1):
        x1, x2 = heads.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        heads = torch.stack([x1 + x2, x1 - x2], dim=-2).flatten(-3)
    return heads
