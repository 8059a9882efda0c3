"""AWQ's GEMM layout: 4-bit codes and zero points, with eight outputs to a word.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales         [groups, outputs]
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from freetoken.kernels.lazy_matrix import Rows
from freetoken.models.readers.prequantized.encodings import SCALE_DTYPES, Codes, Grid, Tile, integer_weight
from freetoken.models.readers.prequantized.gptq import GroupedIntegers
from freetoken.models.readers.prequantized.method import unsupported
from freetoken.models.readers.prequantized.parts import Module, Part, PartReader, row_indices
from freetoken.models.readers.stored import StoredTensor

_CPU = torch.device("cpu")
# Where each of a word's outputs lies. The even ones fill its low half.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


class Awq(GroupedIntegers):
    w_bit: int | None = None  # these two are AutoAWQ's first spellings
    q_group_size: int | None = None
    version: str | None = None
    backend: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bits = self.w_bit or self.bits
        self.group_size = self.q_group_size or self.group_size
        for layout in (self.version, self.format, self.checkpoint_format):
            if layout and layout.lower() != "gemm":
                raise unsupported(f"AWQ's {layout} layout", "gemm")
        if self.backend == "llm-awq":
            raise unsupported("AWQ's llm-awq layout", "gemm")
        if self.bits != 4:
            raise unsupported(f"AWQ at {self.bits} bits")

    def join(self, module: Module) -> StoredTensor:
        return awq_weight(module, self.tiles)


def awq_weight(module: Module, tiles: Collection[Tile]) -> StoredTensor:
    words = module.take("qweight", torch.int32).expect_dims(2)
    scales = module.take("scales", *SCALE_DTYPES).expect_dims(2)
    codes = _unpacked(words)
    grid = Grid.fit(scales, codes.shape, tiles, is_transposed=True)
    zero_words = module.take("qzeros", torch.int32).expect(scales.shape[0], words.shape[1])
    zeros = _unpacked(zero_words)
    zero_points = Part(zero_words.name, zeros.shape, torch.uint8, lambda: zeros.open()(slice(None), _CPU))
    return integer_weight("AWQ", codes, grid, zero_points)


def _unpacked(words: Part) -> Codes:
    """Words `[n, outputs / 8]` as codes `[outputs, n]`."""
    width, num_words = words.shape

    def open_codes() -> PartReader:
        read_words = words.transpose().open()

        def read_rows(rows: Rows, device: torch.device) -> Tensor:
            outputs = row_indices(rows, 8 * num_words)
            first, last = (int(each) // 8 for each in outputs.aminmax())
            run = read_words(slice(first, last + 1), device)
            codes = torch.empty((len(run), 8, width), dtype=torch.uint8, device=device)
            for index, shift in enumerate(_SHIFTS):
                codes[:, index] = run >> shift
            return codes.flatten(0, 1).index_select(0, (outputs - 8 * first).to(device)).bitwise_and_(15)

        return read_rows

    return Codes((8 * num_words, width), 4, open_codes)
