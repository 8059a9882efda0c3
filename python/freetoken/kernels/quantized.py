"""Quantized weights as they pass from a checkpoint's reader to a back end: taken apart, with a byte for each code."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freetoken.kernels.weight_formats import CODE_TABLES, WeightFormat


class Quantized(NamedTuple):
    """Some rows of a matrix. `weight_formats.py` says how the parts combine. Those that the format lacks are None."""

    format: WeightFormat
    codes: Tensor  # uint8 [num_outputs, num_inputs]
    scales: Tensor  # [num_outputs, num_blocks], in the format's `scale_dtype`
    offsets: Tensor | None = None  # [num_outputs, num_blocks], in `scale_dtype`, or uint8 if they are zero points
    group_scales: Tensor | None = None  # [num_outputs, num_groups], int8 or float8_e4m3fn
    group_offsets: Tensor | None = None  # int8 [num_outputs, num_groups]

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[1:]

    @classmethod
    def empty(cls, weight_format: WeightFormat, num_outputs: int, num_inputs: int) -> "Quantized":
        """On the CPU, for whole blocks of a format that `Kernels.quantize` makes."""

        def part(run_length: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(num_outputs, num_inputs // run_length, dtype=dtype)

        has_offsets, has_groups = weight_format.offsets is not None, weight_format.group_scales is not None
        return cls(
            weight_format,
            codes=part(1, torch.uint8),
            scales=part(weight_format.block_size, weight_format.scale_dtype),
            offsets=part(weight_format.block_size, weight_format.scale_dtype) if has_offsets else None,
            group_scales=part(weight_format.group_size, torch.int8) if has_groups else None,
            group_offsets=part(weight_format.group_size, torch.int8) if has_groups and has_offsets else None,
        )

    @classmethod
    def concatenate(cls, chunks: Sequence["Quantized"]) -> "Quantized":
        by_field = zip(*(chunk.tensors for chunk in chunks), strict=True)
        codes, scales, *others = (None if tensors[0] is None else torch.cat(tensors) for tensors in by_field)
        assert codes is not None and scales is not None
        return cls(chunks[0].format, codes, scales, *others)

    def select_outputs(self, outputs: Tensor | slice) -> "Quantized":
        return self._map(lambda tensor: tensor[outputs])

    def to(self, device: torch.device) -> "Quantized":
        return self._map(lambda tensor: tensor.to(device))

    def dequantize(self) -> Tensor:
        """Float32 `[num_outputs, num_inputs]`. This defines the weights, down to the order of the roundings."""
        weight_format = self.format
        num_inputs = self.codes.shape[1]
        padding = -num_inputs % weight_format.group_size
        weights = self._code_values(torch.nn.functional.pad(self.codes, (0, padding)) if padding else self.codes)
        weights = weights.reshape(len(weights), -1, weight_format.group_size)  # [num_outputs, num_groups, group_size]

        def for_each_group(of_blocks: Tensor) -> Tensor:
            repeated = of_blocks.float().repeat_interleave(weight_format.block_size // weight_format.group_size, 1)
            return repeated[:, : weights.shape[1], None]

        scales = for_each_group(self.scales)
        if self.group_scales is not None:
            group_scales = self.group_scales.float()[..., None]
            scales = group_scales / scales if weight_format.scale_divides else group_scales * scales
        if self.offsets is None:
            weights.sub_(weight_format.zero_point).mul_(scales)
        elif weight_format.offsets == "zero_point":
            weights.sub_(for_each_group(self.offsets)).mul_(scales)
        else:
            offsets = for_each_group(self.offsets)
            if self.group_offsets is not None:
                offsets = offsets * self.group_offsets[..., None]
            weights.mul_(scales).add_(offsets)
        return weights.flatten(1)[:, :num_inputs]

    def is_finite(self) -> bool:
        floats = [tensor for tensor in self.tensors if tensor is not None and tensor.is_floating_point()]
        has_nan_code = self.format.codes == "e4m3" and bool((self.codes | 0x80).max() == 0xFF)
        return not has_nan_code and all(tensor.float().sum().isfinite() for tensor in floats)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        others = (None if tensor is None else function(tensor) for tensor in self.tensors[2:])
        return Quantized(self.format, function(self.codes), function(self.scales), *others)

    def _code_values(self, codes: Tensor) -> Tensor:
        if self.format.codes == "integer":
            return codes.float()
        if self.format.codes == "e4m3":
            return codes.view(torch.float8_e4m3fn).float()
        return torch.tensor(CODE_TABLES[self.format.codes], dtype=torch.float32, device=codes.device)[codes.int()]
