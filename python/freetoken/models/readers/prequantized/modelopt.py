"""The FP8, NVFP4, MXFP8 and MXFP4 checkpoints of NVIDIA's Model Optimizer."""

import msgspec
import torch

from freetoken.models.readers.prequantized.encodings import (
    EXPONENT_DTYPES,
    PER_CHANNEL,
    PER_TENSOR,
    SCALE_DTYPES,
    Tile,
    fp8_weight,
    mxfp4_weight,
    nvfp4_weight,
)
from freetoken.models.readers.prequantized.method import Method, unsupported
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor

# By `quant_algo`.
_FP8_TILES = {
    "FP8": PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL,
    "FP8_PB_WO": Tile(128, 128),
    "MXFP8": Tile(1, 32),
}
_NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4")
_MXFP4_ALGORITHMS = ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8")
_ALGORITHMS = (*_FP8_TILES, *_NVFP4_ALGORITHMS, *_MXFP4_ALGORITHMS)


class _Layer(msgspec.Struct):
    quant_algo: str | None = None


class ModelOpt(Method, dict=True):
    quant_algo: str | None = None  # None if only the KV cache is quantized
    quantized_layers: dict[str, _Layer] | None = None  # for MIXED_PRECISION
    quantization: "ModelOpt | None" = None  # hf_quant_config.json has the same keys under this one

    def __post_init__(self) -> None:
        config = self.quantization or self
        names = [config.quant_algo, *(layer.quant_algo for layer in (config.quantized_layers or {}).values())]
        self._algorithms = {name.upper() for name in names if name} - {"MIXED_PRECISION"}
        if others := self._algorithms.difference(_ALGORITHMS):
            raise unsupported(f"ModelOpt's {min(others)}", ", ".join(_ALGORITHMS))

    def join(self, module: Module) -> StoredTensor:
        weight = module.take("weight", torch.float8_e4m3fn, torch.uint8)
        if weight.dtype == torch.float8_e4m3fn:
            scales = module.take("weight_scale", *SCALE_DTYPES, *EXPONENT_DTYPES)
            if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # FP8_PB_WO keeps a block's own dimensions
                scales = scales.reshape(*scales.shape[::2])
            return fp8_weight(weight, scales, [tile for name, tile in _FP8_TILES.items() if name in self._algorithms])
        if module.dtype_of("weight_scale") in EXPONENT_DTYPES and self._algorithms.intersection(_MXFP4_ALGORITHMS):
            return mxfp4_weight(weight, module.take("weight_scale", *EXPONENT_DTYPES))
        group_scales = module.take("weight_scale", torch.float8_e4m3fn)
        return nvfp4_weight(weight, group_scales, module.take("weight_scale_2", torch.float32), scale_divides=False)
