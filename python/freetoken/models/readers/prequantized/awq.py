"""AWQ's GEMM layout: 4-bit codes and zero points, with eight outputs to a word.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales         [groups, outputs]
"""

import functools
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
    num_inputs, num_words = words.shape
    shape = (8 * num_words, num_inputs)
    scales = module.take("scales", *SCALE_DTYPES).expect_dims(2)
    num_groups = scales.shape[0]
    grid = Grid.fit(scales, shape, tiles, is_transposed=True)
    zero_words = module.take("qzeros", torch.int32).expect(num_groups, num_words)
    zero_points = zero_words.map(_unpack_all, (shape[0], num_groups), torch.uint8)
    return integer_weight("AWQ", Codes(shape, 4, functools.partial(_open_codes, words)), grid, zero_points)


def _open_codes(words: Part) -> PartReader:
    load_once = functools.cache(words.load)
    return lambda rows, device: _unpack_outputs(load_once(), rows, device)


def _unpack_all(words: Tensor) -> Tensor:
    return _unpack_outputs(words, slice(None), words.device)


def _unpack_outputs(words: Tensor, rows: Rows, device: torch.device) -> Tensor:
    """Words `[n, outputs / 8]` -> uint8 `[len(rows), n]`. It transposes whole words, which are few."""
    outputs = row_indices(rows, 8 * words.shape[1])
    columns, column_of_output = (outputs // 8).unique(return_inverse=True)
    selected = words.index_select(1, columns).to(device).T.contiguous().index_select(0, column_of_output.to(device))
    shifts = torch.tensor(_SHIFTS, dtype=torch.int32)[outputs % 8, None].to(device)
    return selected.bitwise_right_shift_(shifts).to(torch.uint8).bitwise_and_(15)
