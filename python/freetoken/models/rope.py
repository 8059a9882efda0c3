"""Rotary position embeddings (RoPE): the scaling methods, and the table of cosines and sines that the kernels read."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from freetoken.errors import NeedsTransformers

_TABLE_BLOCK = 256  # positions that are computed at a time
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class RopeConfig(msgspec.Struct, frozen=True, kw_only=True):
    """One layer's `rope_parameters`, under transformers' names. The defaults are those of its RoPE functions."""

    rope_type: str
    rope_theta: _Positive
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    factor: _Positive
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    attention_factor: _Positive | None = None  # YaRN and LongRoPE

    # Llama 3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    # YaRN
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    # LongRoPE
    short_factor: tuple[_Positive, ...] = ()
    long_factor: tuple[_Positive, ...] = ()
    use_long_factor: bool = False  # not a config key: see for_max_len

    @property
    def extended_max_len(self) -> int:
        """The context that YaRN gives, or 0. Users add YaRN to a config and leave max_position_embeddings as it is."""
        if self.rope_type != "yarn":
            return 0
        return int(self.original_max_position_embeddings * self.factor)

    def rotary_dim(self, head_dim: int) -> int:
        """Gemma 4's proportional RoPE pairs elements across the whole head, and gives most pairs the angle zero."""
        return head_dim if self.rope_type == "proportional" else int(head_dim * self.partial_rotary_factor)

    def num_rotary_pairs(self, head_dim: int) -> int:
        return math.ceil(self.rotary_dim(head_dim) / 2)

    def check_head_dim(self, head_dim: int) -> None:
        num_pairs = self.num_rotary_pairs(head_dim)
        if self.rope_type == "longrope" and not len(self.short_factor) == len(self.long_factor) == num_pairs:
            raise ValueError(f"short_factor and long_factor must each have {num_pairs} numbers")

    def for_max_len(self, max_len: int) -> "RopeConfig":
        """Chooses LongRoPE's factors for all sequences of up to `max_len` tokens.

        transformers switches factors when a sequence outgrows the original context. Cached keys cannot follow such a
        switch, so one set serves every request.
        """
        use_long_factor = self.rope_type == "longrope" and max_len > self.original_max_position_embeddings
        return msgspec.structs.replace(self, use_long_factor=use_long_factor)


def read_rope(
    parameters: dict[str, Any],
    max_position_embeddings: int,
    allow_partial: bool = False,
    allow_proportional: bool = False,
) -> RopeConfig:
    """The flags say in which ways the family can rotate only part of a head. Unknown keys are ignored."""
    parameters = {key: value for key, value in parameters.items() if value is not None}
    rope_type = parameters["rope_type"]
    if rope_type not in _SCALINGS or (rope_type == "proportional" and not allow_proportional):
        raise NeedsTransformers(f"its RoPE scaling is {rope_type!r}")
    if rope_type == "proportional":
        parameters.setdefault("factor", 1.0)
    elif not allow_partial:
        # In such a family transformers' unscaled RoPE ignores the key, and its scaled ones fail on it.
        partial_rotary_factor = parameters.pop("partial_rotary_factor", 1)
        if partial_rotary_factor != 1 and rope_type != "default":
            raise ValueError(f"this model_type cannot combine partial_rotary_factor with {rope_type!r} RoPE scaling")
    original_max_len = parameters.setdefault("original_max_position_embeddings", max_position_embeddings)
    parameters.setdefault("factor", max_position_embeddings / max(original_max_len, 1))
    return msgspec.convert(parameters, RopeConfig)


# A scaling method takes the unscaled inverse frequencies, [num_rotary_pairs]. It returns the scaled ones, and the
# attention factor that multiplies both queries and keys. It is given no sequence length, so that the size of the KV
# cache cannot reach the logits.


def _no_scaling(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    return inv_freq, 1.0


def _linear(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    return inv_freq / rope.factor, 1.0


def _proportional(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    """Keeps the highest frequencies alone."""
    return inv_freq[: int(rope.partial_rotary_factor * len(inv_freq))] / rope.factor, 1.0


def _llama3(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    """Keeps the high frequencies, divides the low ones by `factor`, and blends those in between."""
    num_rotations = rope.original_max_position_embeddings * inv_freq / (2 * math.pi)  # within the original context
    smooth = (num_rotations - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(inv_freq / rope.factor, inv_freq, smooth.clamp(0, 1)), 1.0


def _yarn(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    """Like Llama 3's method, but the blend is linear in a pair's index."""
    num_pairs = len(inv_freq)

    def correction_index(num_rotations: float) -> float:
        """The pair that rotates this many times within the original context."""
        wavelength_ratio = rope.original_max_position_embeddings / (2 * math.pi * num_rotations)
        return num_pairs * math.log(wavelength_ratio, rope.rope_theta)

    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(rope.factor, 1))

    low = correction_index(rope.beta_fast)
    high = correction_index(rope.beta_slow)
    if rope.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * num_pairs - 1)
    ramp_width = high - low if high != low else 0.001
    ramp = ((torch.arange(num_pairs, dtype=inv_freq.dtype) - low) / ramp_width).clamp(0, 1)

    if rope.attention_factor is not None:
        attention_factor = rope.attention_factor
    elif rope.mscale and rope.mscale_all_dim:
        attention_factor = magnitude(rope.mscale) / magnitude(rope.mscale_all_dim)
    else:
        attention_factor = magnitude(1)
    return torch.lerp(inv_freq, inv_freq / rope.factor, ramp), attention_factor


def _longrope(rope: RopeConfig, inv_freq: Tensor) -> tuple[Tensor, float]:
    """Divides each frequency by a factor of its own."""
    factors = rope.long_factor if rope.use_long_factor else rope.short_factor
    attention_factor = rope.attention_factor
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_position_embeddings))
    return inv_freq / inv_freq.new_tensor(factors), attention_factor


_SCALINGS: dict[str, Callable[[RopeConfig, Tensor], tuple[Tensor, float]]] = {
    "default": _no_scaling,
    "dynamic": _no_scaling,  # dynamic NTK scaling starts only past max_position_embeddings, where no request goes
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def build_cos_sin_cache(rope: RopeConfig | None, head_dim: int, num_positions: int) -> Tensor:
    """Returns float32 [at least num_positions, head_dim]: each position's cosines, and then its sines.

    Pairs that are not rotated come last and get the angle zero. Without `rope` that is every pair.
    """
    padded_positions = math.ceil(num_positions / _TABLE_BLOCK) * _TABLE_BLOCK
    cache = torch.zeros(padded_positions, 2, head_dim // 2, dtype=torch.float32)
    cache[:, 0] = 1
    if rope is None:
        return cache.flatten(1)

    rotary_dim = rope.rotary_dim(head_dim)
    inv_freq = 1.0 / rope.rope_theta ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    inv_freq, attention_factor = _SCALINGS[rope.rope_type](rope, inv_freq)
    # torch may round the tail of a tensor differently from its vectorized body. With blocks of a fixed size, a
    # position gets the same bits whatever the length of the table.
    for start in range(0, num_positions, _TABLE_BLOCK):
        end = start + _TABLE_BLOCK
        angles = torch.arange(start, end)[:, None] * inv_freq  # [_TABLE_BLOCK, num_rotary_pairs]
        cache[start:end, :, : len(inv_freq)] = torch.stack([angles.cos(), angles.sin()], dim=1) * attention_factor
    return cache.flatten(1)


def partial_rope_order(num_outputs: int, rope: RopeConfig | None, head_dim: int) -> Tensor | slice:
    """The index that reorders the outputs of a query or key projection for partial RoPE.

    The kernels pair element i of a head with element i + head_dim / 2. Partial RoPE pairs elements within the rotated
    part only, so each head goes from the first layout to the second:

        [rotated first halves | rotated second halves | unrotated A | unrotated B]
        [rotated first halves | unrotated A | rotated second halves | unrotated B]

    Queries and keys are permuted alike, so their dot products stay the same.
    """
    if rope is None:
        return slice(None)
    num_pairs = rope.num_rotary_pairs(head_dim)
    num_unrotated_pairs = head_dim // 2 - num_pairs
    if num_unrotated_pairs == 0:
        return slice(None)
    heads = torch.arange(num_outputs).view(-1, head_dim)
    sizes = [num_pairs, num_pairs, num_unrotated_pairs, num_unrotated_pairs]
    first_halves, second_halves, unrotated_a, unrotated_b = heads.split(sizes, dim=1)
    return torch.cat([first_halves, unrotated_a, second_halves, unrotated_b], dim=1).flatten()
