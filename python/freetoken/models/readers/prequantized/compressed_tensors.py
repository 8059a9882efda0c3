"""The compressed-tensors checkpoints of llm-compressor: integers, FP8, NVFP4 and MXFP4, in any mixture."""

import math
from typing import Literal

import msgspec
import torch

from freetoken.models.readers.prequantized.bits import unpack
from freetoken.models.readers.prequantized.encodings import (
    EXPONENT_DTYPES,
    SCALE_DTYPES,
    Codes,
    Grid,
    Tile,
    fp8_weight,
    integer_weight,
    mxfp4_weight,
    nvfp4_weight,
)
from freetoken.models.readers.prequantized.method import Method, unsupported
from freetoken.models.readers.prequantized.parts import Module, Part, PartReader
from freetoken.models.readers.stored import StoredTensor

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
# A transform anywhere else runs on activations. These were multiplied into the weights before they were rounded.
_FUSED_LOCATIONS = ("weight_input", "weight_output")


class _Weights(msgspec.Struct):
    type: Literal["int", "float"] = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: Tile | None = None
    actorder: str | bool | None = None

    @property
    def tile(self) -> Tile:
        if self.block_structure:
            return self.block_structure
        return Tile(1 if self.group_size or self.strategy == "channel" else -1, self.group_size or -1)


class _Scheme(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _TransformUse(msgspec.Struct):
    location: str


class _Transform(msgspec.Struct):
    apply: list[_TransformUse] = []


class _Transforms(msgspec.Struct):
    config_groups: dict[str, _Transform] = {}


class CompressedTensors(Method):
    format: str | None = None
    config_groups: dict[str, _Scheme] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None

    def __post_init__(self) -> None:
        if self.sparsity_config and self.sparsity_config.format != "dense":
            raise unsupported(f"the sparse format {self.sparsity_config.format!r}")
        for name, transform in (self.transform_config or _Transforms()).config_groups.items():
            if any(use.location not in _FUSED_LOCATIONS for use in transform.apply):
                raise unsupported(f"the transform {name!r}, which rotates activations,")
        for scheme in (self.config_groups or {}).values():
            format_name = scheme.format or self.format
            if scheme.weights and format_name not in _FORMATS:
                raise unsupported(f"the compressed-tensors format {format_name!r}", ", ".join(_FORMATS))

    def join(self, module: Module) -> StoredTensor:
        if "weight" in module:
            weight = module.take("weight", torch.float8_e4m3fn, torch.int8).expect_dims(2, 3)
            if weight.dtype == torch.int8:
                return _integers(module, _signed_bytes(weight), self._schemes("int"))
            scales = module.take("weight_scale", *SCALE_DTYPES, *EXPONENT_DTYPES)
            return fp8_weight(weight, scales, [each.tile for each in self._schemes("float") if each.num_bits == 8])
        packed = module.take("weight_packed", torch.int32, torch.uint8).expect_dims(2)
        if packed.dtype == torch.int32:
            codes = self._packed_codes(module, packed)
            return _integers(module, codes, [each for each in self._schemes("int") if each.num_bits == codes.bits])
        scales = module.take("weight_scale", torch.float8_e4m3fn, *EXPONENT_DTYPES)
        if scales.dtype in EXPONENT_DTYPES:
            return mxfp4_weight(packed, scales)
        return nvfp4_weight(packed, scales, module.take("weight_global_scale", torch.float32), scale_divides=True)

    def _schemes(self, type_name: str) -> list[_Weights]:
        all_weights = (scheme.weights for scheme in (self.config_groups or {}).values())
        return [weights for weights in all_weights if weights and weights.type == type_name]

    def _packed_codes(self, module: Module, packed: Part) -> Codes:
        num_outputs, num_inputs = module.take("weight_shape", torch.int64, torch.int32).expect(2).load().tolist()
        all_bits = sorted({each.num_bits for each in self._schemes("int") if 1 <= each.num_bits <= 8})
        shapes = {(num_outputs, math.ceil(num_inputs * bits / 32)): bits for bits in all_bits}
        if packed.shape not in shapes:
            raise packed.shape_error(" or ".join(str(list(shape)) for shape in shapes) or "no such tensor")
        return Codes.packed_along_inputs(packed, shapes[packed.shape], num_inputs)


def _integers(module: Module, codes: Codes, schemes: list[_Weights]) -> StoredTensor:
    """Of the `schemes`, those whose groups fit the scales say which other tensors must be there."""
    scales = Grid.fit(module.take("weight_scale", *SCALE_DTYPES), codes.shape, [each.tile for each in schemes])
    schemes = [each for each in schemes if each.tile.within(codes.shape) == scales.tile]
    zero_points = group_indices = None
    if "weight_zero_point" in module or not any(each.symmetric for each in schemes):
        zero_points = _zero_points(module.take("weight_zero_point", torch.int32, torch.int8), scales, codes.bits)
    if "weight_g_idx" in module or all(each.actorder in ("group", "dynamic", True) for each in schemes):
        group_indices = module.take("weight_g_idx", torch.int32, torch.int64)
    return integer_weight(f"W{4 if codes.bits <= 4 else 8}A16", codes, scales, zero_points, group_indices)


def _signed_bytes(weight: Part) -> Codes:
    def open_codes() -> PartReader:
        read_bytes = weight.view(torch.uint8).open()
        return lambda rows, device: read_bytes(rows, device) ^ 0x80

    return Codes(weight.shape, 8, open_codes)


def _zero_points(stored: Part, scales: Grid, bits: int) -> Part:
    """They are either signed bytes, or packed along the outputs as the codes are along the inputs."""
    if stored.dtype == torch.int8:
        return stored.map(lambda values: (values.short() + (1 << (bits - 1))).byte(), stored.shape, torch.uint8)
    num_rows, num_groups = scales.values.shape[-2:]
    stored.expect(math.ceil(num_rows * bits / 32), num_groups)
    return stored.map(lambda words: unpack(words.T, bits, num_rows).T, (num_rows, num_groups), torch.uint8)
