"""Reads MXFP4 weights, as gpt-oss's experts are published, and widens them to bfloat16, which holds them exactly."""

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.models.checkpoint import Checkpoint

_BLOCK_SIZE = 32  # consecutive inputs that share a scale
_NAN_SCALE = 255
_SCALE_BIAS = 127
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of a 4-bit float's low three bits; the fourth is its sign


def read_mxfp4(checkpoint: Checkpoint, name: str, num_experts: int, output_size: int, input_size: int) -> Tensor:
    """From `{name}_blocks`, with two weights to a byte and the low nibble first, and `{name}_scales`, of exponents."""
    if input_size % _BLOCK_SIZE:
        raise StartupError(f"{name} is in MXFP4, but its {input_size} inputs are not a multiple of {_BLOCK_SIZE}")
    shape = (num_experts, output_size, input_size // _BLOCK_SIZE)
    blocks = checkpoint.read(f"{name}_blocks", *shape, _BLOCK_SIZE // 2)
    exponents = checkpoint.read(f"{name}_scales", *shape)
    if exponents.max() == _NAN_SCALE:
        raise StartupError(f"{name}_scales holds a NaN, so the checkpoint is damaged")

    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)], dtype=torch.bfloat16)
    pair_by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    weights = torch.empty(*shape, _BLOCK_SIZE, dtype=torch.bfloat16)
    for expert in range(num_experts):  # one at a time, since the indices take four times the memory of the bytes
        scales = torch.exp2(exponents[expert].float() - _SCALE_BIAS).bfloat16()
        torch.mul(pair_by_byte[blocks[expert].int()].flatten(2), scales[..., None], out=weights[expert])
    return weights.flatten(2)
