"""A weight matrix that is read a few rows at a time, so that loading never holds a second copy of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from freetoken.kernels.quantized import Quantized
from freetoken.kernels.weight_formats import WeightFormat

Rows: TypeAlias = slice | Tensor  # a tensor holds int64 indices, on the CPU
# Returns some rows, on a device. Several threads may call it at once.
RowReader: TypeAlias = Callable[[Rows, torch.device], Tensor | Quantized]


@dataclass(frozen=True, eq=False)
class LazyMatrix:
    """`[num_outputs, num_inputs]` weights. Indexing selects outputs, as with a tensor, and reads nothing."""

    name: str  # of the tensor that it comes from
    format: WeightFormat | None  # None if `reader` gives plain floats
    dtype: torch.dtype  # that plain floats are packed in, and that a GPU multiplies quantized weights in
    num_inputs: int
    rows: range | Tensor  # the reader's row for each output
    reader: RowReader
    # Int32 [num_inputs]: the input that each stored column is multiplied by. The columns of a quantized matrix cannot
    # be put back in order, because neighbours share their scales.
    input_order: Tensor | None = None

    @classmethod
    def of(cls, weights: "Weights") -> "LazyMatrix":
        if isinstance(weights, LazyMatrix):
            return weights
        num_outputs, num_inputs = weights.shape
        return cls("", None, weights.dtype, num_inputs, range(num_outputs), lambda rows, to: weights[rows].to(to))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, outputs: Rows) -> "LazyMatrix":
        rows = self.rows
        if isinstance(outputs, slice):
            return replace(self, rows=rows[outputs])
        return replace(self, rows=rows.start + outputs * rows.step if isinstance(rows, range) else rows[outputs])

    @property
    def bits_per_weight(self) -> float:
        return self.format.bits_per_weight if self.format else 8 * self.dtype.itemsize

    def read(self, device: torch.device) -> Tensor | Quantized:
        """All its rows, with their columns as stored."""
        rows = self.rows
        weights = self.reader(slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows, device)
        return weights if isinstance(weights, Quantized) else weights.to(self.dtype)

    def read_floats(self, device: torch.device) -> Tensor:
        """Likewise, dequantized."""
        weights = self.read(device)
        return weights.dequantize() if isinstance(weights, Quantized) else weights

    def dense(self) -> Tensor:
        """The weights that it stands for, on the CPU, with their columns in order."""
        weights = self.read_floats(torch.device("cpu"))
        return weights if self.input_order is None else weights[:, self.input_order.argsort()]


Weights: TypeAlias = Tensor | LazyMatrix


def split_into_chunks(parts: Sequence[Weights], max_weights: int) -> Iterator[tuple[int, LazyMatrix]]:
    """Pieces of the parts, each with the index of its first output among all of theirs."""
    first_output = 0
    for part in map(LazyMatrix.of, parts):
        step = 1 << (max(max_weights // part.num_inputs, 1).bit_length() - 1)  # a power of two suits every layout
        for start in range(0, len(part), step):
            yield first_output + start, part[start : start + step]
        first_output += len(part)
