"""8-bit floats with a scale for each block, output channel or tensor, as transformers, vLLM and FBGEMM store them."""

import torch

from freetoken.models.readers.prequantized.encodings import (
    EXPONENT_DTYPES,
    PER_CHANNEL,
    PER_TENSOR,
    SCALE_DTYPES,
    Tile,
    fp8_weight,
)
from freetoken.models.readers.prequantized.method import Method, unsupported
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor

# Each of these multiplies the codes. "Inverse" refers to the factor that made them.
_SCALE_KEYS = ("weight_scale_inv", "weight_scale", "scale_inv")


class Fp8(Method):
    weight_block_size: Tile | None = None
    weight_scale_semantics: str | None = None

    def __post_init__(self) -> None:
        if self.weight_scale_semantics:  # it uses the same names for scales that divide
            raise unsupported("GPTQModel's FP8")

    def join(self, module: Module) -> StoredTensor:
        weight = module.take("weight", torch.float8_e4m3fn)
        usual_key = "scale_inv" if module.is_stack else "weight_scale_inv"
        scale_key = next((key for key in _SCALE_KEYS if key in module), usual_key)
        scales = module.take(scale_key, *SCALE_DTYPES, *EXPONENT_DTYPES)
        tiles = [self.weight_block_size] if self.weight_block_size else [PER_TENSOR, PER_CHANNEL]
        return fp8_weight(weight, scales, tiles)
