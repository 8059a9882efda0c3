"""The table of rotary position embeddings."""

import math
from typing import Any

import torch
from torch import Tensor

from freetoken.errors import StartupError

_BLOCK = 256


def rope_frequencies(rope: dict[str, Any], head_dim: int) -> Tensor:
    """Radians per position for each pair of dimensions, in float32 as the models were trained."""
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    match rope:
        case {"rope_type": "default"}:
            return frequencies
        case {"rope_type": "linear", "factor": float(factor) | int(factor)}:
            return frequencies / factor
        case {
            "rope_type": "llama3",
            "factor": float(factor) | int(factor),
            "low_freq_factor": low,
            "high_freq_factor": high,
            "original_max_position_embeddings": trained_context,
        }:
            # Pairs that turned often within the trained context are kept, and slow ones are stretched.
            turns = trained_context * frequencies / (2 * math.pi)
            return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
    raise StartupError(f"RoPE scaling {rope} is not supported: only default, linear and llama3 are")


def rope_table(frequencies: Tensor, positions: int) -> Tensor:
    """A row of cosines and then sines for each position."""
    # torch may round the tail of a tensor differently. Blocks of one size make a position's row the same
    # whatever the length of the table.
    blocks = (torch.arange(first, first + _BLOCK)[:, None] * frequencies for first in range(0, positions, _BLOCK))
    return torch.cat([torch.cat([angles.cos(), angles.sin()], dim=1) for angles in blocks])
