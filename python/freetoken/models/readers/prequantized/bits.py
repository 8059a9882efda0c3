"""Unpacking codes of fewer than 8 bits."""

import torch
from torch import Tensor


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Uint8 `[num_rows, count]`. Each row is one little-endian stream of codes, which may straddle its words."""
    data = packed.flatten().view(torch.uint8).view(len(packed), packed.shape[1] * packed.itemsize)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs = data.short()
        return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)[:, :count]
    # Eight codes fill `bits` bytes, which fit an int64.
    data = torch.nn.functional.pad(data, (0, -data.shape[1] % bits)).unflatten(1, (-1, bits))
    words = torch.nn.functional.pad(data, (0, 8 - bits)).view(torch.int64)
    codes = (words >> torch.arange(0, 8 * bits, bits, device=data.device)).to(torch.uint8)
    return codes.bitwise_and_((1 << bits) - 1).flatten(1)[:, :count]
