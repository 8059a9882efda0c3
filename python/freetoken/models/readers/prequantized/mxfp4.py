"""MXFP4, as gpt-oss's experts are published."""

from typing import ClassVar

import torch

from freetoken.kernels.weight_formats import MXFP4
from freetoken.models.readers.prequantized.encodings import EXPONENT_DTYPES, mxfp4_weight
from freetoken.models.readers.prequantized.method import Method
from freetoken.models.readers.prequantized.parts import Module
from freetoken.models.readers.stored import StoredTensor

_BLOCK_BYTES = MXFP4.block_size // 2


class Mxfp4(Method):
    default_dtype: ClassVar[str | None] = "bfloat16"

    def join(self, module: Module) -> StoredTensor:
        blocks = module.take("blocks", torch.uint8).expect_dims(4)
        num_experts, num_outputs, num_blocks, _ = blocks.shape
        blocks.expect(num_experts, num_outputs, num_blocks, _BLOCK_BYTES)
        pairs = blocks.reshape(num_experts, num_outputs, num_blocks * _BLOCK_BYTES)
        return mxfp4_weight(pairs, module.take("scales", *EXPONENT_DTYPES))
