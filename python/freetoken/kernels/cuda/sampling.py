"""Reductions over the vocabulary. One program takes a whole row, in blocks, and none of them sorts it.

A row may start at any address. The kernels are compiled for that, as alignment would change the order of their sums.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from freetoken.kernels.interface import RowSamplingParams, RowToSample, SampledToken

_BLOCK, _WARPS = tl.constexpr(4096), 16
_NEVER, _ALWAYS = tl.constexpr(-math.inf), tl.constexpr(math.inf)
_FIELDS = tl.constexpr(7)  # in a row of `_describe`


@triton.jit
def _scores(logits: tl.tensor, size: tl.tensor, start: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    token = start + tl.arange(0, _BLOCK)
    return token, tl.load(logits + token, token < size, other=_NEVER) * factor


@triton.jit
def _nan_to_inf(scores: tl.tensor) -> tl.tensor:
    """A GPU's max skips NaN, which would hide it. As +inf it becomes the row max, and that fails the whole row."""
    return tl.where(scores != scores, _ALWAYS, scores)


@triton.jit
def _highest(logits: tl.tensor, size: tl.tensor, factor: tl.tensor) -> tl.tensor:
    top = tl.full([_BLOCK], _NEVER, tl.float32)
    for start in range(0, size, _BLOCK):
        top = tl.maximum(top, _nan_to_inf(_scores(logits, size, start, factor)[1]))
    return tl.max(top)


@triton.jit
def _weigh(
    logits: tl.tensor, size: tl.tensor, factor: tl.tensor, top: tl.tensor, floor: tl.tensor, BY_CHANCE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """What the finite scores from `floor` up weigh together, the lowest of them, and the highest of the others."""
    weight = tl.zeros([_BLOCK], tl.float32)
    above, below = tl.full([_BLOCK], _ALWAYS, tl.float32), tl.full([_BLOCK], _NEVER, tl.float32)
    for start in range(0, size, _BLOCK):
        score = _scores(logits, size, start, factor)[1]
        kept = (score >= floor) & (score > _NEVER)
        weight += tl.where(kept, tl.exp(score - top) if BY_CHANCE else 1.0, 0.0)
        above, below = (
            tl.minimum(above, tl.where(kept, score, _ALWAYS)),
            tl.maximum(below, tl.where(kept, _NEVER, score)),
        )
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    size: tl.tensor,
    factor: tl.tensor,
    top: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    BY_CHANCE: tl.constexpr,
) -> tl.tensor:
    """The highest score from which the tokens weigh `target`. Both bounds of the search are always some token's."""
    high = top
    while low < high:
        middle = low / 2 + high / 2
        weight, above, below = _weigh(logits, size, factor, top, tl.where(middle > low, middle, high), BY_CHANCE)
        low, high = tl.where(weight >= target, above, low), tl.where(weight >= target, high, below)
    return low


@triton.jit
def _floor(logits: tl.tensor, size: tl.tensor, factor: tl.tensor, fields: tl.tensor) -> tl.tensor:
    """The lowest score that survives truncation."""
    top_k, top_p = tl.load(fields + 1).to(tl.float32), tl.load(fields + 2).to(tl.float32)
    log_min_p = tl.load(fields + 3).to(tl.float32)
    floor = tl.full([], _NEVER, tl.float32)
    if (top_k > 0) | (top_p < 1) | (log_min_p > _NEVER):
        top = _highest(logits, size, factor)
        if top_k > 0:
            floor = _cutoff(logits, size, factor, top, _weigh(logits, size, factor, top, floor, False)[1], top_k, False)
        if top_p < 1:
            total, lowest, _ = _weigh(logits, size, factor, top, floor, True)
            floor = _cutoff(logits, size, factor, top, lowest, top_p * total, True)
        floor = tl.maximum(floor, top + log_min_p)
    return floor


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def gumbel_noise(token: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """That of reference.py, in float32. Each end of (0, 1) is measured from itself, so no uniform rounds onto it."""
    bits = _scramble(_scramble(token.to(tl.uint32) ^ low) + high)
    u, rest = (bits.to(tl.float32) + 0.5) * 2.0**-32, ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    return -tl.log(tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(rest)))


@triton.jit(do_not_specialize_on_alignment=["logits"])
def _choose(logits: tl.tensor, table: tl.tensor, out: tl.tensor, size: tl.tensor) -> None:
    """Writes each row's token, or -1, and its lead."""
    row = tl.program_id(0)
    logits, fields = logits + row.to(tl.int64) * size, table + row * _FIELDS
    factor = tl.load(fields).to(tl.float32)
    floor = _floor(logits, size, factor, fields)
    noisy, high, low = tl.load(fields + 4) != 0, tl.load(fields + 5).to(tl.uint32), tl.load(fields + 6).to(tl.uint32)

    best, second = tl.full([_BLOCK], _NEVER, tl.float32), tl.full([_BLOCK], _NEVER, tl.float32)
    holder = tl.zeros([_BLOCK], tl.int32)
    for start in range(0, size, _BLOCK):
        token, score = _scores(logits, size, start, factor)
        score = _nan_to_inf(score)
        score = tl.where(score >= floor, score, _NEVER)
        if noisy:
            score += gumbel_noise(token, low, high)
        second, holder = tl.maximum(second, tl.minimum(best, score)), tl.where(score > best, token, holder)
        best = tl.maximum(best, score)
    top = tl.max(best)
    winner = tl.min(tl.where(best == top, holder, size))
    found, rival = tl.abs(top) < _ALWAYS, tl.max(tl.where(holder == winner, second, best))
    tl.store(out + 2 * row, tl.where(found, winner, -1))
    tl.store(out + 2 * row + 1, tl.where(found, top - rival, 0.0))


def _describe(choices: Sequence[RowToSample]) -> Tensor:
    """A row for each, on the device. It is float64, which holds each half of a key exactly."""
    table = []
    for logits, key, (temperature, top_k, top_p, min_p), _ in choices:
        truncation = (top_k if top_k < len(logits) else 0, top_p, math.log(min_p) if min_p else -math.inf)
        table.append((1 / temperature, *truncation, key is not None, *divmod(key or 0, 2**32)))
    return torch.from_numpy(np.array(table, np.float64)).to(choices[0].logits.device, non_blocking=True)


def sample(choices: Sequence[RowToSample]) -> list[SampledToken]:
    logits = torch.stack([choice.logits for choice in choices])
    out = torch.empty(len(choices), 2, dtype=torch.float64, device=logits.device)
    _choose[(len(choices),)](logits, _describe(choices), out, logits.shape[1], num_warps=_WARPS)
    results = zip(out.tolist(), choices, strict=True)
    return [SampledToken(int(token), min(lead, choice.max_margin)) for (token, lead), choice in results]


@triton.jit(do_not_specialize_on_alignment=["logits"])
def _truncate(logits: tl.tensor, fields: tl.tensor, out: tl.tensor, size: tl.tensor) -> None:
    floor = _floor(logits, size, 1.0, fields)
    for start in range(0, size, _BLOCK):
        token, score = _scores(logits, size, start, 1.0)
        tl.store(out + token, tl.where(score < floor, _NEVER, score), token < size)


def truncate(logits: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    out, fields = (
        torch.empty_like(logits),
        _describe([RowToSample(logits, params=RowSamplingParams(1.0, top_k, top_p, min_p))]),
    )
    _truncate[(1,)](logits, fields, out, len(logits), num_warps=_WARPS)
    return out


@triton.jit(do_not_specialize_on_alignment=["logits"])
def _log_softmax(logits: tl.tensor, out: tl.tensor, size: tl.tensor) -> None:
    top = _highest(logits, size, 1.0)
    log_total = tl.log(_weigh(logits, size, 1.0, top, _NEVER, True)[0])
    for start in range(0, size, _BLOCK):
        token, score = _scores(logits, size, start, 1.0)
        tl.store(out + token, score - top - log_total, token < size)


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    _log_softmax[(1,)](logits, out, len(logits), num_warps=_WARPS)
    return out


@triton.jit(do_not_specialize=["rounds"])
def _tournament(chances: tl.tensor, bits: tl.tensor, size: tl.tensor, rounds: tl.tensor) -> None:
    for _ in range(rounds):
        sums = tl.zeros([_BLOCK], tl.float32)
        for start in range(0, size, _BLOCK):
            token = start + tl.arange(0, _BLOCK)
            sums += tl.load(chances + token, token < size, other=0.0) * tl.load(bits + token, token < size, other=0)
        winning = tl.sum(sums)
        for start in range(0, size, _BLOCK):
            token = start + tl.arange(0, _BLOCK)
            factor = 1 + tl.load(bits + token, token < size).to(tl.float32) - winning
            tl.store(chances + token, tl.load(chances + token, token < size) * factor, token < size)
        tl.debug_barrier()  # the next round may read what another thread wrote
        bits += size


def tournament(logits: Tensor, bits: Tensor) -> Tensor:
    chances = log_softmax(logits).exp_()
    _tournament[(1,)](chances, bits.contiguous(), len(logits), len(bits), num_warps=_WARPS)
    return chances.clamp_(min=0).log_()
