"""GPTQ's layout, as AutoGPTQ and GPTQModel write it.

qweight  int32 [inputs * bits / 32, outputs]
qzeros   int32 [groups, outputs * bits / 32]
scales         [groups, outputs]
g_idx    int32 [inputs]: each input's group
"""

import functools
import math
from collections.abc import Collection
from typing import Any

import msgspec
import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.models.readers.prequantized.bits import unpack
from freetoken.models.readers.prequantized.encodings import SCALE_DTYPES, Codes, Grid, Tile, integer_weight
from freetoken.models.readers.prequantized.method import Method, unsupported
from freetoken.models.readers.prequantized.parts import Module, Part, PartReader
from freetoken.models.readers.stored import StoredTensor

_BITS = (2, 3, 4, 8)  # the tools disagree on how to pack the others
_ONE_IN_EACH_CODE = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Override(msgspec.Struct):
    """The settings of some layers, where they differ."""

    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None


class GroupedIntegers(Method):
    """The keys that GPTQ, AWQ and AutoRound share."""

    bits: int = 4
    group_size: int = 128
    sym: bool = True
    dynamic: dict[str, Override | bool] | None = None  # by a pattern of module names
    format: str | None = None
    checkpoint_format: str | None = None
    rotation: Any = None
    rotation_config: Any = None
    spinquant_config: Any = None
    adapter: Any = None

    def __post_init__(self) -> None:
        if self.rotation or self.rotation_config or self.spinquant_config:
            raise unsupported("quantization with rotated activations")
        if self.adapter:
            raise unsupported("quantization with an adapter")

    @property
    def overrides(self) -> list[Override]:
        return [each for each in (self.dynamic or {}).values() if isinstance(each, Override)]

    @property
    def tiles(self) -> set[Tile]:
        return {Tile(1, each.group_size or self.group_size) for each in (Override(), *self.overrides)}


class Gptq(GroupedIntegers):
    is_marlin_format: bool = False
    desc_act: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        layout = "marlin" if self.is_marlin_format else self._layout
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ's {layout} layout", "gptq, gptq_v2")

    def join(self, module: Module) -> StoredTensor:
        needs_order = self.desc_act and not self.dynamic
        return gptq_weight(module, self, is_v1=self._layout == "gptq", needs_order=needs_order)

    @property
    def _layout(self) -> str:
        return (self.checkpoint_format or self.format or "gptq").lower()


def gptq_weight(module: Module, config: GroupedIntegers, is_v1: bool, needs_order: bool = False) -> StoredTensor:
    """Version 1 stores each zero point less one."""
    words = module.take("qweight", torch.int32).expect_dims(2)
    zero_words = module.take("qzeros", torch.int32).expect_dims(2)
    scales = module.take("scales", *SCALE_DTYPES).expect_dims(2)
    group_indices = module.take("g_idx", torch.int32, torch.int64) if needs_order or "g_idx" in module else None

    num_outputs, num_groups = words.shape[1], scales.shape[0]
    bits = _find_bits(zero_words, num_outputs, {config.bits, *(each.bits or config.bits for each in config.overrides)})
    codes = Codes.packed_along_inputs(words.transpose(), bits)
    grid = Grid.fit(scales, codes.shape, config.tiles, is_transposed=True)
    zero_words.expect(num_groups, zero_words.shape[1])

    def unpack_zero_points(packed: Tensor) -> Tensor:
        if is_v1 and bits in _ONE_IN_EACH_CODE:
            # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            return unpack(packed + _ONE_IN_EACH_CODE[bits], bits, num_outputs).T
        return ((unpack(packed, bits, num_outputs) + int(is_v1)) & ((1 << bits) - 1)).T

    zero_points = zero_words.map(unpack_zero_points, (num_outputs, num_groups), torch.uint8)
    if config.sym and all(each.sym is not False for each in config.overrides):
        return integer_weight("GPTQ", _checking_symmetry(codes, zero_points), grid, None, group_indices)
    return integer_weight("GPTQ", codes, grid, zero_points, group_indices)


def _find_bits(zero_words: Part, num_outputs: int, candidates: Collection[int]) -> int:
    widths = {math.ceil(num_outputs * bits / 32): bits for bits in sorted(candidates)}
    bits = widths.get(zero_words.shape[1])
    if bits is None:
        raise zero_words.shape_error(f"{' or '.join(map(str, widths))} columns")
    if bits not in _BITS:
        raise unsupported(f"GPTQ at {bits} bits", "2, 3, 4 and 8 bits")
    return bits


def _checking_symmetry(codes: Codes, zero_points: Part) -> Codes:
    """A symmetric layer runs without its zero points. They would be off by one if the config had the wrong version."""

    @functools.cache
    def is_symmetric() -> bool:
        return bool((zero_points.load() == 1 << (codes.bits - 1)).all())

    def open_codes() -> PartReader:
        if not is_symmetric():
            raise StartupError(f"{zero_points.name} does not fit the config's `sym` and `checkpoint_format`")
        return codes.open()

    return codes._replace(open=open_codes)
