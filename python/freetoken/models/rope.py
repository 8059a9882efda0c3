"""Rotary position embeddings: the ways of scaling them, and their table."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from freetoken.errors import NotNative

_BLOCK = 256
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """transformers' `rope_parameters`."""

    rope_type: str
    rope_theta: _Positive
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    factor: _Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    attention_factor: float | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: tuple[_Positive, ...] = ()
    long_factor: tuple[_Positive, ...] = ()

    @property
    def reach(self) -> int:
        """YaRN is turned on by adding it to a config, whose max_position_embeddings stays as it was."""
        return int(self.original_max_position_embeddings * self.factor) if self.rope_type == "yarn" else 0

    def pairs(self, head_dim: int) -> int:
        return math.ceil(int(head_dim * self.partial_rotary_factor) / 2)


def read_rope(given: dict[str, Any], context: int) -> Rope:
    given = {name: value for name, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    if kind in ("su", "yarn") and "long_factor" in given:  # Phi-3's older names for it
        kind = "longrope"
    if kind not in _SCALINGS:
        raise NotNative(f"its RoPE scaling is {kind!r}")
    if unknown := given.keys() - {"type", "finetuned", *Rope.__struct_fields__}:
        raise NotNative(f"its RoPE has {min(unknown)}")
    trained = given.setdefault("original_max_position_embeddings", context)
    return msgspec.convert({"factor": context / trained} | given | {"rope_type": kind}, Rope)


# Each takes the plain frequencies and the context served. It gives new ones, and a gain for queries and keys.


def _llama3(rope: Rope, plain: Tensor, context: int) -> tuple[Tensor, float]:
    """Pairs that turned often within the trained context are kept, and slow ones are stretched."""
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1)), 1.0


def _yarn(rope: Rope, plain: Tensor, context: int) -> tuple[Tensor, float]:
    """Likewise, but with a ramp that is linear in a pair's index."""

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(rope.original_max_position_embeddings / (2 * math.pi * times), rope.rope_theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope.factor, 1))

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    stretched = ((torch.arange(len(plain), dtype=plain.dtype) - first) / (last - first or 0.001)).clamp(0, 1)
    usual = gain(rope.mscale) / gain(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else gain(1)
    return torch.lerp(plain, plain / rope.factor, stretched), rope.attention_factor or usual


def _longrope(rope: Rope, plain: Tensor, context: int) -> tuple[Tensor, float]:
    """transformers picks the factors by a sequence's length. A cached key cannot, so the server's context decides."""
    trained = rope.original_max_position_embeddings
    factors = rope.long_factor if context > trained else rope.short_factor
    usual = math.sqrt(1 + math.log(max(rope.factor, 1), trained))
    return plain / plain.new_tensor(factors), rope.attention_factor or usual


_SCALINGS: dict[str, Callable[[Rope, Tensor, int], tuple[Tensor, float]]] = {
    "default": lambda rope, plain, context: (plain, 1.0),
    "dynamic": lambda rope, plain, context: (plain, 1.0),  # it begins only past the longest context that we serve
    "linear": lambda rope, plain, context: (plain / rope.factor, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_table(rope: Rope | None, head_dim: int, context: int) -> Tensor:
    """A row of cosines and then sines for each position, in float32 as the models were trained.

    Pairs that are not rotated come last, and turn by nothing.
    """
    table = torch.zeros(context + -context % _BLOCK, 2, head_dim // 2, dtype=torch.float32)
    table[:, 0] = 1
    if rope:
        rotated = int(head_dim * rope.partial_rotary_factor)
        plain = 1.0 / rope.rope_theta ** (torch.arange(0, rotated, 2).float() / rotated)
        frequencies, gain = _SCALINGS[rope.rope_type](rope, plain, context)
        # torch may round the tail of a tensor differently. Blocks of one size make a position's row the same
        # whatever the length of the table.
        for first in range(0, context, _BLOCK):
            angles = torch.arange(first, first + _BLOCK)[:, None] * frequencies
            table[first : first + _BLOCK, :, : len(plain)] = torch.stack([angles.cos(), angles.sin()], 1) * gain
    return table.flatten(1)


def pair_up(weights: Tensor, rope: Rope | None, head_dim: int) -> Tensor:
    """Reorder a projection's outputs so that each rotated pair lies half a head apart, as the kernels have it.

    That matters only if part of a head is rotated. Queries and keys move alike, so their products stay the same.
    """
    if not rope or 2 * (pairs := rope.pairs(head_dim)) == head_dim:
        return weights
    still = head_dim // 2 - pairs
    first, second, third, fourth = weights.unflatten(0, (-1, head_dim)).split([pairs, pairs, still, still], 1)
    return torch.cat([first, third, second, fourth], 1).flatten(0, 1)
