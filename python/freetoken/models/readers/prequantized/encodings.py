"""Matrices of codes and scales, whichever method stored them."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.errors import StartupError
from freetoken.kernels import weight_formats
from freetoken.kernels.lazy_matrix import LazyMatrix, Rows
from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import BLOCK_SIZES, MAX_BLOCK_SIZE, MXFP4, WeightFormat
from freetoken.models.readers.prequantized.bits import unpack
from freetoken.models.readers.prequantized.parts import Part, PartReader, row_indices
from freetoken.models.readers.stored import StoredTensor

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # of scales that are powers of two


class Tile(NamedTuple):
    """The weights that share a scale. -1 stands for all, as it does in the configs."""

    num_outputs: int
    num_inputs: int

    def within(self, weight_shape: tuple[int, ...]) -> "Tile":
        return Tile(*(min(own, size) if own > 0 else size for own, size in zip(self, weight_shape[-2:], strict=True)))


PER_TENSOR = Tile(-1, -1)
PER_CHANNEL = Tile(1, -1)


class Codes(NamedTuple):
    shape: tuple[int, ...]  # [outputs, inputs] or [experts, outputs, inputs]
    bits: int
    open: Callable[[], PartReader]  # whose rows have a byte for each code

    @classmethod
    def packed_along_inputs(cls, part: Part, bits: int, num_inputs: int | None = None) -> "Codes":
        count = num_inputs or part.shape[-1] * 8 * part.dtype.itemsize // bits

        def open_codes() -> PartReader:
            read_packed = part.open()
            return lambda rows, device: unpack(read_packed(rows, device), bits, count)

        return cls((*part.shape[:-1], count), bits, open_codes)


@dataclass(frozen=True)
class Grid:
    """A scale or a zero point for each tile of a weight."""

    values: Part  # [rows of tiles, columns of tiles], after any experts
    tile: Tile  # no larger than the weight
    weight_shape: tuple[int, ...]

    @classmethod
    def fit(
        cls, values: Part, weight_shape: tuple[int, ...], tiles: Collection[Tile], is_transposed: bool = False
    ) -> "Grid":
        """Finds which of the tiles that the config names gives the values their shape."""
        *stack, num_outputs, num_inputs = weight_shape
        shapes = {}
        for tile in sorted({tile.within(weight_shape) for tile in tiles}):
            counts = (math.ceil(num_outputs / tile.num_outputs), math.ceil(num_inputs / tile.num_inputs))
            shapes[tile] = (*stack, *(reversed(counts) if is_transposed else counts))

        # Tools leave out trailing dimensions of size 1, and may store one value for all experts.
        is_scalar = math.prod(values.shape) == 1
        num_missing_dims = len(weight_shape) - len(values.shape)
        shape = (*stack, 1, 1) if is_scalar else values.shape + (1,) * num_missing_dims
        matches = [tile for tile in shapes if shapes[tile] == shape]
        if not matches:
            raise values.shape_error(" or ".join(str(list(each)) for each in shapes.values()) or "no such tensor")
        if len(matches) > 1:
            raise StartupError(f"the shape of {values.name} fits several of the config's group sizes")
        if is_scalar:
            values = values.map(lambda value: value.reshape(()).expand(shape), shape, values.dtype)
        values = values.reshape(*shape)
        return cls(values.transpose() if is_transposed else values, matches[0], weight_shape)

    @property
    def block_size(self) -> int:
        """The longest block of a kernel that lies within a tile, or else the tile's own length."""
        if self.tile.num_inputs == self.weight_shape[-1]:
            return MAX_BLOCK_SIZE
        return max((size for size in BLOCK_SIZES if self.tile.num_inputs % size == 0), default=self.tile.num_inputs)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.values.dtype.itemsize / math.prod(self.tile)

    def open(self, block_size: int) -> PartReader:
        """Its rows have a value for each block of an output."""
        read_tiles = self.values.open()
        *stack, num_outputs, num_inputs = self.weight_shape

        def read_rows(rows: Rows, device: torch.device) -> Tensor:
            if self.tile.num_outputs > 1:
                indices = row_indices(rows, math.prod(stack) * num_outputs)
                rows = indices // num_outputs * self.values.shape[-2] + indices % num_outputs // self.tile.num_outputs
            values = read_tiles(rows, device)
            if block_size == self.tile.num_inputs:
                return values
            return values[:, torch.arange(0, num_inputs, block_size, device=device) // self.tile.num_inputs]

        return read_rows


def fp8_weight(weight: Part, scales: Part, tiles: Collection[Tile]) -> StoredTensor:
    if scales.dtype in EXPONENT_DTYPES:  # which bfloat16 holds exactly
        scales = scales.view(torch.float8_e8m0fnu).map(Tensor.bfloat16, scales.shape, torch.bfloat16)
    codes = Codes.packed_along_inputs(weight.expect_dims(2, 3).view(torch.uint8), 8)
    grid = Grid.fit(scales, codes.shape, tiles)
    return _Weight(weight_formats.fp8(grid.block_size, scales.dtype), codes, grid).stored()


def mxfp4_weight(pairs: Part, exponents: Part) -> StoredTensor:
    codes = Codes.packed_along_inputs(pairs.expect_dims(2, 3), 4)
    scales = Grid.fit(exponents.view(MXFP4.scale_dtype), codes.shape, [Tile(1, MXFP4.block_size)])
    return _Weight(MXFP4, codes, scales).stored()


def nvfp4_weight(pairs: Part, group_scales: Part, global_scale: Part, scale_divides: bool) -> StoredTensor:
    weight_format = weight_formats.nvfp4(scale_divides)
    codes = Codes.packed_along_inputs(pairs.expect_dims(2, 3), 4)
    scales = Grid.fit(global_scale, codes.shape, [PER_TENSOR])
    groups = Grid.fit(group_scales, codes.shape, [Tile(1, weight_format.group_size)])
    return _Weight(weight_format, codes, scales, group_scales=groups).stored()


def integer_weight(
    name: str, codes: Codes, scales: Grid, zero_points: Part | None, group_indices: Part | None = None
) -> StoredTensor:
    """Codes and zero points are unsigned. With no zero points, the middle code stands for zero.

    `group_indices` gives each input's group, where groups are not runs of consecutive inputs.
    """
    bits = 4 if codes.bits <= 4 else 8
    weight_format = weight_formats.integers(name, bits, scales.block_size, scales.values.dtype, bool(zero_points))
    offsets = Grid.fit(zero_points, codes.shape, [scales.tile]) if zero_points else None
    if group_indices:
        group_indices.expect(codes.shape[-1])
    return _Weight(weight_format, codes, scales, offsets, group_indices=group_indices).stored()


@dataclass(frozen=True)
class _Weight:
    format: WeightFormat
    codes: Codes
    scales: Grid
    zero_points: Grid | None = None
    group_scales: Grid | None = None
    group_indices: Part | None = None

    def stored(self) -> StoredTensor:
        stored_bits = self.codes.bits + self.scales.bits_per_weight
        if self.format.block_size not in BLOCK_SIZES:
            stored_type = f"{self.format} in groups of {self.format.block_size}"
            return StoredTensor(self.codes.shape, self._open_as_floats, (stored_type, stored_bits))
        if self.codes.bits < self.format.bits:
            return StoredTensor(self.codes.shape, self._open, (f"{self.format} at {self.codes.bits} bits", stored_bits))
        return StoredTensor(self.codes.shape, self._open)

    def _open(self) -> LazyMatrix:
        weight_format = self.format
        read_codes = self.codes.open()
        read_scales = self.scales.open(weight_format.block_size)
        read_zero_points = self.zero_points.open(weight_format.block_size) if self.zero_points else None
        read_group_scales = self.group_scales.open(weight_format.group_size) if self.group_scales else None
        input_order = self._input_order()
        # Narrow codes move to the middle of a wider format's range, where its zero is.
        shift = weight_format.zero_point and weight_format.zero_point - (1 << (self.codes.bits - 1))

        def read_rows(rows: Rows, device: torch.device) -> Quantized:
            codes = read_codes(rows, device)
            if input_order is not None:
                codes = codes.gather(1, input_order.to(device, torch.int64).expand_as(codes))
            return Quantized(
                weight_format,
                (codes + shift if shift else codes).contiguous(),
                read_scales(rows, device),
                read_zero_points(rows, device) if read_zero_points else None,
                read_group_scales(rows, device) if read_group_scales else None,
            )

        *outputs, num_inputs = self.codes.shape
        rows = range(math.prod(outputs))
        return LazyMatrix("", weight_format, torch.float32, num_inputs, rows, read_rows, input_order)

    def _open_as_floats(self) -> LazyMatrix:
        matrix = replace(self, format=replace(self.format, group_size=self.format.block_size))._open()
        return replace(matrix, format=None, reader=lambda rows, to: matrix[rows].dense().to(to), input_order=None)

    def _input_order(self) -> Tensor | None:
        """The order that makes each group a run of inputs, or None if they are in it."""
        if self.group_indices is None:
            return None
        indices = self.group_indices.load()
        in_order = torch.arange(len(indices), dtype=indices.dtype) // self.scales.tile.num_inputs
        if indices.equal(in_order) or bool((indices == -1).all()):  # compressed-tensors writes -1 for no order
            return None
        sorted_indices, order = indices.sort(stable=True)
        if not sorted_indices.equal(in_order):
            raise StartupError(f"{self.group_indices.name} makes groups of unequal sizes, which is not supported")
        return order.int()
